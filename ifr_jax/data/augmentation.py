"""Augmentations of one image [H, W, 3] with values from 0 to 1. The defaults are IFR's."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.core.method import AUGMENTATIONS

SYMMETRIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "quarter turn": np.rot90,
    "mirror": np.fliplr,
    "half turn": lambda image: image[::-1, ::-1],
}
"""Fixed views of a square image. They keep its pixels' values, so the host makes them."""

_CROP_ATTEMPTS = 10
_PRIMARY_SIXTHS = np.array([0, 2, 4], np.float32)  # The hues of red, green and blue, in sixths of a turn.


def augment(key: jax.Array, image: jax.Array, names: tuple[str, ...]) -> jax.Array:
    """Applies the named augmentations in the paper's order. Each has its own key, whichever others are applied."""
    functions: dict[str, Any] = {"crop": crop, "color_jitter": color_jitter, "grayscale": grayscale, "flip": flip}
    for name, own_key in zip(AUGMENTATIONS, jax.random.split(key, len(AUGMENTATIONS)), strict=True):
        if name in names:
            image = functions[name](own_key, image)
    return image


def crop(
    key: jax.Array, image: jax.Array, shares: tuple[float, float] = (0.75, 1.0), size: int | None = None
) -> jax.Array:
    """Cuts out a random box and resizes it to `size`, or else to the image's own size.

    The box's share of the area lies within `shares`, and its aspect ratio between 3/4 and 4/3.
    """
    area_key, ratio_key, corner_key = jax.random.split(key, 3)
    shape = jnp.array(image.shape[:2], jnp.float32)
    area = shape.prod() * _uniform(area_key, (_CROP_ATTEMPTS,), *shares)
    ratio = jnp.exp(_uniform(ratio_key, (_CROP_ATTEMPTS,), math.log(3 / 4), math.log(4 / 3)))
    # As in torchvision, the box is the first attempt that fits, or else the whole image.
    boxes = jnp.vstack([jnp.sqrt(jnp.stack([area / ratio, area * ratio], axis=1)), shape])
    box = boxes[jnp.argmax((boxes <= shape).all(axis=1))]
    corner = (shape - box) * _uniform(corner_key, (2,), 0.0, 1.0)
    result = image.shape if size is None else (size, size, 3)
    scale = jnp.array(result[:2], jnp.float32) / box
    return jax.image.scale_and_translate(image, result, (0, 1), scale, -corner * scale, "linear")


def shift(key: jax.Array, image: jax.Array, most: int) -> jax.Array:
    """Moves the image by up to so many pixels along each axis, and fills the gap by reflection."""
    import dm_pix

    return jnp.asarray(
        dm_pix.random_crop(key, jnp.pad(image, ((most,) * 2, (most,) * 2, (0, 0)), "reflect"), image.shape)
    )


def color_jitter(
    key: jax.Array, image: jax.Array, limits: tuple[float, ...] = (0.05,) * 4, probability: float = 0.3
) -> jax.Array:
    """Sometimes changes brightness, contrast, saturation and hue, each by up to its limit."""
    apply_key, amount_key = jax.random.split(key)
    brightness, contrast, saturation, hue = _uniform(amount_key, (4,), -np.array(limits), np.array(limits))

    def away_from(origin: jax.Array | float, x: jax.Array, amount: jax.Array) -> jax.Array:
        return jnp.clip(x + amount * (x - origin), 0, 1)

    # dm_pix defines the first three differently from torchvision, which the paper used.
    x = away_from(0.0, image, brightness)
    x = away_from(_gray(x).mean(), x, contrast)
    x = away_from(_gray(x), x, saturation)
    return sometimes(apply_key, probability, turn_hue(x, hue), image)


def turn_hue(image: jax.Array, turns: jax.Array) -> jax.Array:
    """Adds `turns`, a fraction of the colour wheel, to each pixel's HSV hue.

    `dm_pix.adjust_hue` tests which channel equals the maximum. Under `jit` none may, through rounding, and the colour
    then comes out wrong. This form is continuous where channels tie.
    """
    red, green, blue = jnp.split(image, 3, axis=-1)
    value = image.max(axis=-1, keepdims=True)
    chroma = value - image.min(axis=-1, keepdims=True)
    divisor = jnp.where(chroma > 0, chroma, 1)
    sixths = jnp.select(
        [(red >= green) & (red >= blue), green >= blue],
        [(green - blue) / divisor, 2 + (blue - red) / divisor],
        4 + (red - green) / divisor,
    )
    around = (sixths + 6 * turns - _PRIMARY_SIXTHS) % 6
    distance = jnp.minimum(around, 6 - around)
    return value - chroma * jnp.clip(distance - 1, 0, 1)


def grayscale(key: jax.Array, image: jax.Array) -> jax.Array:
    return sometimes(key, 0.2, _gray(image), image)


def flip(key: jax.Array, image: jax.Array) -> jax.Array:
    return sometimes(key, 0.5, image[:, ::-1], image)


def sometimes(key: jax.Array, probability: float, changed: jax.typing.ArrayLike, image: jax.Array) -> jax.Array:
    """Returns `changed` with this probability, and otherwise `image`."""
    return jnp.where(_uniform(key, (), 0.0, 1.0) < probability, changed, image)


def _gray(image: jax.Array) -> jax.Array:
    import dm_pix

    return jnp.asarray(dm_pix.rgb_to_grayscale(image, keep_dims=True, luma_standard="rec601"))


def _uniform(key: jax.Array, shape: tuple[int, ...], low: Any, high: Any) -> jax.Array:
    """Draws in float32, so that a view is the same with JAX's 64-bit mode on."""
    return jax.random.uniform(key, shape, jnp.float32, low, high)
