"""Copies among the labelled images, and familiarity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.classifier_speed import fixed_camera, varied
from ifr_jax.classifier import similarity
from ifr_jax.classifier.similarity import Familiarity, first_copies
from ifr_jax.features.signatures import sketch_of, thumbnail_of


def sketches_of(drawing, count):
    """A fifth are noisy copies of others."""
    rng = np.random.default_rng(0)
    thumbnails = np.stack([thumbnail_of(drawing(index % 10, rng)) for index in range(count)])
    copied = thumbnails[rng.integers(count, size=count // 5)]
    thumbnails[rng.permutation(count)[: len(copied)]] = (copied + rng.integers(-1, 2, copied.shape)).clip(0, 255)
    return np.array(list(map(sketch_of, thumbnails)))


def test_parts_under_a_fixed_camera_are_not_copies():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 4)
    parts = 100 * (np.hypot(*np.ogrid[-32:32, -32:32]) < 25)[..., None] + rng.integers(50, 53, (8, 64, 64, 3))
    for image in range(4, 8):
        parts[image, 4 * image, 28:36] -= 30
    parts[3], parts[7] = parts[1] + 1, parts[6] + 1
    assert first_copies(np.array(list(map(sketch_of, parts))), labels).tolist() == [0, 1, 2, 3, 4, 5, 6, 6]


@pytest.mark.parametrize("drawing", [varied, fixed_camera])
def test_it_finds_the_copies_that_comparing_every_pair_would(drawing):
    sketches, expected = sketches_of(drawing, 300), []
    for image, sketch in enumerate(sketches):
        alike = (other for other in sorted(set(expected)) if similarity._look_alike(sketch, sketches[other]))
        expected.append(next(alike, image))
    assert 225 < len(set(expected)) < 275
    assert first_copies(sketches, np.arange(300) % 10).tolist() == expected


@pytest.mark.parametrize("size", [8, 40])
def test_about_the_asked_share_of_known_images_is_refused(size):
    rng, shares = np.random.default_rng(0), []
    for _ in range(60):
        labelled, known = np.split(rng.normal(1, 1, (size + 100, 32)), [size])
        shares.append(
            np.mean(
                Familiarity.fit(labelled, np.arange(size), np.zeros(0), 0)(jnp.asarray(known), jnp.zeros((100, 2)))
                < 0.05
            )
        )
    assert 0.025 < np.mean(shares) < 0.09


def test_familiarity_falls_with_distance_and_copies_do_not_narrow_it():
    labelled = np.random.default_rng(0).normal(1, 1, (10, 32))
    once, twice = (
        Familiarity.fit(np.tile(labelled, (n, 1)), np.tile(np.arange(10), n), np.zeros(0), 0) for n in (1, 2)
    )
    values = once.at(jnp.linspace(0, 1, 50))
    assert values[0] == pytest.approx(1) and np.all(np.diff(values) < 0) and 0 < values[-1] < 1e-3
    assert abs(twice.distances[-1] - once.distances[-1]) < 1e-4


def test_an_image_that_no_class_leads_on_is_less_familiar():
    rng = np.random.default_rng(0)
    familiarity = Familiarity.fit(rng.normal(1, 1, (30, 32)), np.arange(30), rng.normal(4, 0.5, 30), 1.5)
    usual, torn = familiarity(jnp.tile(rng.normal(1, 1, 32), (2, 1)), jnp.array([[6.0, 0, 0], [3, 3, 2]]))
    assert usual > 0.2 and torn < 0.01


def test_padding_changes_no_familiarity(classifier):
    model, rng = classifier.model_, np.random.default_rng(0)
    pooled = np.float32(model.vectors + np.linspace(0, 0.3, 10)[:, None] * rng.normal(size=model.vectors.shape))
    logits, (padded, factor) = np.float32(rng.normal(size=(10, 2))), model.familiarity.padded()
    pooled = jax.device_put(pooled)
    np.testing.assert_allclose(factor * padded(pooled, logits), model.familiarity(pooled, logits), atol=1e-5)
