"""`python -m benchmarks.peers`: its tasks, its figures, and the ResNet-18 that it gives PyTorch."""

import collections

import huggingface_hub
import numpy as np
import pytest
import scipy.stats

from benchmarks import peers
from ifr_jax.backbones.hub import SHORT_NAMES
from tests.samples import write_classes


def test_a_task_has_every_class_and_keeps_its_queries_apart(tmp_path):
    write_classes(tmp_path, dict.fromkeys("abcdefg", 9))
    first, second = peers.draw_tasks(tmp_path, count=2, queries=3, seed=0)
    assert set(first.support) != set(second.support) and not set(first.support) & set(first.query)
    assert collections.Counter(first.query_labels) == dict.fromkeys(range(7), 3)
    paths, labels = first.support + first.query, first.support_labels + first.query_labels
    pairs = collections.Counter((path.split("/")[-2], label) for path, label in zip(paths, labels, strict=True))
    assert list(pairs.values()) == [5 + 3] * 7


def test_the_interval_is_students_and_leaves_out_differences_between_domains():
    shares = np.array([0.5, 0.6, 0.8])
    low, high = scipy.stats.ttest_1samp(100 * shares, 0).confidence_interval()
    assert peers.with_interval(shares[None]) == f"63.3 ± {(high - low) / 2:.1f}"
    assert peers.with_interval(np.array([[0.1, 0.1], [0.9, 0.9]]), "+") == "+50.0 ± 0.0"


def test_first_tasks_are_timed_apart_from_the_rest():
    fits, predictions = np.array([[9, 1], [4, 2], [6, 3]]), np.array([[7, 1], [7, 1], [7, 3]])
    outcome = peers.Outcome(np.ones((3, 2)), np.full((3, 2), 10), fits, predictions)
    assert peers.speeds(outcome) == ["9.0", "5.0", "2.0", "6.0"]


@pytest.mark.slow
def test_the_resnet_of_transformers_computes_what_timms_does():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from safetensors.torch import load_file

    from benchmarks import peer_baseline
    from benchmarks.pytorch import methods

    weights = load_file(huggingface_hub.hf_hub_download(SHORT_NAMES["fast"], "model.safetensors"))
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = methods.resnet18(weights, images).mean(dim=(2, 3))
    torch.testing.assert_close(peer_baseline.resnet18_from_timm(weights)(images), expected, rtol=1e-3, atol=1e-4)
