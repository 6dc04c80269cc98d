"""The work of a fit grows no faster than its images and classes."""

import numpy as np
import pytest

from benchmarks.classifier_speed import fixed_camera, varied
from benchmarks.timing import Compilations
from ifr_jax import Classifier
from ifr_jax.classifier import similarity
from ifr_jax.classifier.examples import padded_size
from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import MAPS, POOLED
from ifr_jax.features.store import _thumbnail
from tests.drawings import bar


def thumbnails_of(drawing, count):
    """A fifth are noisy copies of others."""
    rng = np.random.default_rng(0)
    thumbnails = np.stack([_thumbnail(drawing(index % 10, rng)) for index in range(count)])
    copied = thumbnails[rng.integers(count, size=count // 5)]
    thumbnails[rng.permutation(count)[: len(copied)]] = (copied + rng.integers(-1, 2, copied.shape)).clip(0, 255)
    return thumbnails


@pytest.mark.parametrize("drawing", [varied, fixed_camera])
def test_it_finds_the_copies_that_comparing_every_pair_would(drawing):
    thumbnails, expected = thumbnails_of(drawing, 120), []
    for image, thumbnail in enumerate(thumbnails):
        alike = (other for other in sorted(set(expected)) if similarity._look_alike(thumbnail, thumbnails[other]))
        expected.append(next(alike, image))
    assert 90 < len(set(expected)) < 110
    assert similarity.first_copies(thumbnails, np.arange(120) % 10).tolist() == expected


def test_under_a_fixed_camera_few_pairs_are_compared(monkeypatch):
    calls, look_alike = [], similarity._look_alike
    monkeypatch.setattr(similarity, "_look_alike", lambda *pair: calls.append(1) or look_alike(*pair))
    similarity.first_copies(thumbnails_of(fixed_camera, 400), np.arange(400) % 10)
    assert 0 < len(calls) < 2 * 400


@pytest.mark.parametrize("representation", [POOLED, MAPS], ids=["pooled", "maps"])
def test_supports_have_few_sizes_and_little_padding(representation):
    counts, needs = np.arange(1, 50_001), Needs(representation)
    sizes = np.array([padded_size(count, needs) for count in counts.tolist()])
    assert len(set(sizes)) < 50
    assert np.all((counts <= sizes) & (sizes <= np.maximum(counts + 127, 1.25 * counts)))


def test_another_number_of_images_compiles_nothing(vit):
    def fit(count):
        kinds = np.resize(["flat", "upright"], count)
        return Classifier(backbone=vit).fit([bar(kind, seed) for seed, kind in enumerate(kinds)], kinds)

    fit(10)
    with Compilations().during(on_any_thread=True) as compiled:
        reports = [fit(count).report_ for count in (13, 37)]
    assert ([report.num_held_out for report in reports], compiled) == ([13, 37], [])


@pytest.mark.slow
def test_a_thousand_classes_of_two_images_fit(vit, full_compilation):
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 250, (1000, 1, 4, 4, 3))
    images = (patterns + rng.integers(0, 6, (1000, 3, 4, 4, 3))).astype(np.uint8)
    fitted = Classifier(backbone=vit).fit(images[:, :2].reshape(-1, 4, 4, 3), np.repeat(np.arange(1000), 2))
    assert fitted.score(images[:, 2], np.arange(1000)) > 0.95
