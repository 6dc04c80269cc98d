"""The patch scorer, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ifr_jax.core import anomaly
from ifr_jax.core.outputs import Outputs, Stage

RNG = np.random.default_rng(0)


def units(*shape):
    values = RNG.normal(size=shape).astype(np.float32)
    return jnp.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True))


def test_a_patch_is_as_far_as_the_nearest_good_one_that_is_allowed():
    patches, bank, mask = units(3, 5, 8), units(20, 8), np.arange(20) % 2 == 0
    found = jax.jit(jax.vmap(anomaly.patch_distances, (0, None, None)))(patches, bank.T, mask)
    expected = np.sum((patches[:, :, None] - bank[mask]) ** 2, axis=-1).min(axis=-1) / 2
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("distances", "expected"),
    [([1, 9, 3, 7, 0, 5], 6), ([2, 2, 2, 2, 2, 2], 2), ([8, 8, 1, 2, 2, 2], 5), ([1, 3], 2)],
)
def test_an_image_scores_the_mean_of_its_four_worst_patches(distances, expected):
    assert anomaly.image_score(jnp.float32(distances)) == pytest.approx(expected)


def test_the_middle_stages_are_summed_or_set_side_by_side():
    maps = [units(1, 2, 2, 4) for _ in range(12)]
    total = maps[5] + maps[7]
    found = anomaly.PATCHES.of(Outputs(maps[-1], stages=tuple(map(Stage, maps))))
    np.testing.assert_allclose(found, total / np.linalg.norm(total, axis=-1, keepdims=True), atol=1e-6)
    pyramid = [units(1, side, side, 32 // side) for side in (16, 8, 4, 2)]
    assert anomaly.PATCHES.of(Outputs(pyramid[-1], stages=tuple(map(Stage, pyramid)))).shape == (1, 4, 4, 4 + 8)


def test_each_patch_is_joined_with_the_overview_at_its_place():
    across, down = np.eye(2, dtype=np.float32)
    patches, overview = jnp.tile(across, (4, 6, 1)), jnp.float32([[3 * across, down]])
    found = anomaly.with_overview(patches, overview)
    np.testing.assert_allclose(found[:, 0], np.tile(across, (4, 1)), atol=1e-6)
    np.testing.assert_allclose(found[:, -1], np.tile([1, 0.7] / np.hypot(1, 0.7), (4, 1)), atol=1e-6)
    assert anomaly.with_overview(patches, units(2, 2, 5)).shape == (4, 6, 7)


def test_only_a_part_on_a_plain_background_has_one():
    blank = np.full((32, 32, 3), 0.8, np.float32)
    part, texture = blank.copy(), RNG.random((32, 32, 3), np.float32)
    part[8:16, 8:24], part[16:20, 8:24], part[24, 24] = 0.2, 0.71, 0.7  # With its shadow, and a speck of dust.
    contrasts = [anomaly.contrasts(jnp.asarray(pixels), 8, 8) for pixels in (part, blank, texture)]
    assert [bool(anomaly.has_plain_background(own)) for own in contrasts] == [True, False, False]
    expected = np.full((8, 8), anomaly.BACKGROUND_WEIGHT)
    expected[2:4, 2:6] = 1
    np.testing.assert_array_equal(anomaly.part_weights(contrasts[0]), expected)
