import colorsys

import jax
import numpy as np
import pytest

from ifr_jax.core.method import AUGMENTATIONS
from ifr_jax.data.augmentation import augment, color_jitter, turn_hue

SIZE = 24
ROWS, COLUMNS = (np.mgrid[:SIZE, :SIZE].astype(np.float32) + 0.5) / SIZE
RAMPS = np.stack([ROWS, COLUMNS, np.full_like(ROWS, 0.5)], axis=-1)


def draws(names, image=RAMPS, count=1000):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: augment(key, image, names)))(keys))


def changed(views, image=RAMPS):
    return views[(views != image).any(axis=(1, 2, 3))]


def test_crops_have_the_published_area_and_shape():
    views = draws(("crop",))
    # Each ramp's slope gives the box's side, and its middle the box's centre.
    height = (views[:, 18, 12, 0] - views[:, 6, 12, 0]) * 2
    width = (views[:, 12, 18, 1] - views[:, 12, 6, 1]) * 2
    centre = views[:, 11:13, 11:13, :2].mean(axis=(1, 2))
    area, ratio = height * width, width / height
    assert 0.749 < area.min() < 0.76 and 0.97 < area.max() < 1.001
    assert 0.749 < ratio.min() < 0.8 and 1.25 < ratio.max() < 1.334
    assert (np.abs(centre - 0.5) <= (1 - np.stack([height, width], axis=1)) / 2 + 1e-4).all()
    assert centre.std(axis=0).min() > 0.02
    np.testing.assert_allclose(views[..., 2], 0.5, atol=1e-5)  # Nothing from outside the image leaks in.


@pytest.mark.parametrize(
    ("name", "probability", "result"),
    [("flip", 0.5, RAMPS[:, ::-1]), ("grayscale", 0.2, (RAMPS @ [0.299, 0.587, 0.114])[..., None])],
)
def test_switches_have_the_published_probability(name, probability, result):
    views = changed(draws((name,)))
    assert len(views) / 1000 == pytest.approx(probability, abs=0.05)
    assert np.abs(views - result).max() < 1e-3


def test_color_jitter_has_the_published_probability_and_strength():
    gray, orange = np.full((2, 2, 3), 0.5, np.float32), np.tile(np.float32([0.6, 0.4, 0.2]), (2, 2, 1))
    brightness = changed(draws(("color_jitter",), gray), gray)[:, 0, 0, 0] / 0.5
    assert len(brightness) / 1000 == pytest.approx(0.3, abs=0.05)
    assert (brightness.min(), brightness.max()) == pytest.approx((0.95, 1.05), abs=0.003)
    hues = [colorsys.rgb_to_hsv(*view[0, 0])[0] - 1 / 12 for view in changed(draws(("color_jitter",), orange), orange)]
    assert (min(hues), max(hues)) == pytest.approx((-0.05, 0.05), abs=0.003)


def test_views_stay_in_range_and_each_is_its_own():
    views = draws(AUGMENTATIONS, (RAMPS > 0.5).astype(np.float32), count=50)
    assert views.min() >= -1e-5 and views.max() <= 1 + 1e-5  # How a crop is rounded depends on the processor.
    assert len({view.tobytes() for view in views}) == 50


def test_no_augmentation_is_the_image():
    assert len(changed(draws((), count=3))) == 0


@pytest.mark.parametrize("turns", [-0.4, -0.03, 0.0, 0.05])
def test_hues_turn_as_in_the_standard_library(turns):
    colors = np.random.default_rng(0).integers(0, 5, (200, 3)) / 4  # With many ties and greys.
    hsv = [colorsys.rgb_to_hsv(*color) for color in colors]
    expected = [colorsys.hsv_to_rgb((hue + turns) % 1, saturation, value) for hue, saturation, value in hsv]
    np.testing.assert_allclose(turn_hue(colors[None], turns)[0], expected, atol=1e-5)


def test_compiling_changes_no_color():
    images = np.random.default_rng(0).random((8, 32, 32, 3), np.float32)
    keys = jax.random.split(jax.random.key(0), len(images))
    jitter = jax.vmap(lambda key, image: color_jitter(key, image, (0.125, 0.2, 0.2, 0.03), 1.0))
    np.testing.assert_allclose(jax.jit(jitter)(keys, images), jitter(keys, images), atol=1e-4)
