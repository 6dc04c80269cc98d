"""Which images are picked for labelling."""

from pathlib import Path

import numpy as np
import pytest

from ifr_jax.classifier import suggesting


def clusters(sizes):
    kinds = np.repeat(np.arange(len(sizes)), sizes)
    return kinds, np.eye(16)[kinds] + np.random.default_rng(0).normal(0, 0.05, (len(kinds), 16))


def test_the_picks_are_those_of_the_plain_greedy_rule():
    kernel = np.random.default_rng(0).uniform(size=(40, 30)) ** 8
    covered, expected = np.zeros(30), []
    for _ in range(8):
        expected.append(np.maximum(kernel, covered).sum(axis=1).argmax())
        covered = np.maximum(covered, kernel[expected[-1]])
    assert suggesting.herd(kernel.T, np.zeros(30), 8, rounds=0) == expected


def test_a_first_pick_between_two_groups_is_reconsidered():
    kernel = np.array([[0.6, 1, 0], [0.6, 0, 1]])
    assert ([suggesting.herd(kernel, np.zeros(2), 2, rounds) for rounds in (0, 1)]) == [[0, 1], [2, 1]]


@pytest.mark.parametrize("max_covered", [4096, 200], ids=["whole", "sampled"])
def test_every_cluster_is_picked_unless_it_is_labelled(monkeypatch, max_covered):
    monkeypatch.setattr(suggesting, "_MAX_COVERED", max_covered)
    kinds, vectors = clusters([900, 100, 100, 100])
    pool = np.arange(len(kinds))
    assert sorted(kinds[suggesting.pick(vectors.__getitem__, pool, 4)]) == [0, 1, 2, 3]
    assert sorted(kinds[suggesting.pick(vectors.__getitem__, pool, 2, vectors[[0, 1, 2, 900]])]) == [2, 3]


@pytest.mark.usefixtures("pool")
def test_nothing_is_suggested_twice_or_once_labelled(classifier):
    labelled = classifier.model_.examples[0].path
    assert sorted(classifier.suggest([labelled, "pool/flat/0.png", "pool/flat/0.png", "pool/upright/1.png"], 9)) == [
        1,
        3,
    ]
    assert classifier.suggest([labelled], 1) == []
    assert Path(classifier.suggest("pool", 1)[0]).is_file()


@pytest.mark.parametrize("rounding", [-1e-6, 1e-6])
def test_rounding_does_not_decide_between_two_images_that_cover_each_other(rounding):
    kernel = np.array([[1, 0.5], [0.5, 1 + rounding]])
    assert suggesting.herd(kernel, np.zeros(2), 1) == [0]
