"""Copies among the labelled images, and familiarity."""

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.classifier_speed import fixed_camera, varied
from ifr_jax.classifier import similarity
from ifr_jax.classifier.similarity import Familiarity, first_copies
from ifr_jax.features.store import _thumbnail


def thumbnails_of(drawing, count):
    """A fifth are noisy copies of others."""
    rng = np.random.default_rng(0)
    thumbnails = np.stack([_thumbnail(drawing(index % 10, rng)) for index in range(count)])
    copied = thumbnails[rng.integers(count, size=count // 5)]
    thumbnails[rng.permutation(count)[: len(copied)]] = (copied + rng.integers(-1, 2, copied.shape)).clip(0, 255)
    return thumbnails


def test_parts_under_a_fixed_camera_are_not_copies():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 4)
    parts = 100 * (np.hypot(*np.ogrid[-32:32, -32:32]) < 25)[..., None] + rng.integers(50, 53, (8, 64, 64, 3))
    for image in range(4, 8):
        parts[image, 4 * image, 28:36] -= 30
    parts[3], parts[7] = parts[1], parts[6] + 1
    assert first_copies(parts.astype(np.uint8), labels).tolist() == [0, 1, 2, 1, 4, 5, 6, 6]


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


@pytest.mark.parametrize("size", [8, 40])
def test_about_the_asked_share_of_known_images_is_refused(size):
    rng, shares = np.random.default_rng(0), []
    for _ in range(60):
        labelled, known = np.split(rng.normal(1, 1, (size + 100, 32)), [size])
        shares.append(np.mean(Familiarity.fit(labelled, np.arange(size))(jnp.asarray(known)) < 0.05))
    assert 0.025 < np.mean(shares) < 0.09


def test_familiarity_falls_with_distance_and_copies_do_not_narrow_it():
    labelled = np.random.default_rng(0).normal(1, 1, (10, 32))
    once, twice = (Familiarity.fit(np.tile(labelled, (n, 1)), np.tile(np.arange(10), n)) for n in (1, 2))
    values = once.at(jnp.linspace(0, 1, 50))
    assert values[0] == pytest.approx(1) and np.all(np.diff(values) < 0) and 0 < values[-1] < 1e-3
    assert abs(twice.distances[-1] - once.distances[-1]) < 1e-4
