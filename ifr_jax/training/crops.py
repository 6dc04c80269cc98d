"""The random crops and masks of self-supervised training."""

import dm_pix
import jax
import jax.numpy as jnp

from ifr_jax.data import augmentation
from ifr_jax.runtime.precision import full_precision

_MAX_BLOCKS = 16


def random_crops(
    key: jax.Array, images: jax.Array, count: int, size: int, area: tuple[float, float], photographic: bool
) -> jax.Array:
    """Returns a crop of each image [B, H, W, 3], `count` times over: [count B, size, size, 3]."""

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        keys = iter(jax.random.split(key, 7))
        x = augmentation.crop(next(keys), image, area, size)
        if not photographic:
            return x
        x = augmentation.color_jitter(next(keys), augmentation.flip(next(keys), x), (0.4, 0.4, 0.2, 0.1), 0.8)
        x = augmentation.grayscale(next(keys), x)
        blurred = dm_pix.gaussian_blur(x, jax.random.uniform(next(keys), (), x.dtype, 0.1, 2.0), kernel_size=9)
        x = augmentation.sometimes(next(keys), 0.5, blurred, x)
        return augmentation.sometimes(next(keys), 0.1, dm_pix.solarize(x, 0.5), x)

    keys = jax.random.split(key, (count, len(images)))
    with full_precision():  # A run sees the same crops at any precision.
        crops = jax.vmap(jax.vmap(one), (0, None))(keys, images)
    return jax.lax.collapse(crops, 0, 2)


def block_masks(key: jax.Array, count: int, side: int) -> jax.Array:
    """Returns booleans [count, side, side]. Half are empty; in the rest, rectangles cover up to 10 to 50%."""

    def one(key: jax.Array) -> jax.Array:
        ratio_key, skip_key, shape_key, corner_key = jax.random.split(key, 4)
        ratio = jax.random.uniform(ratio_key, (), float, 0.1, 0.5) * jax.random.bernoulli(skip_key)
        shapes = jax.random.randint(shape_key, (_MAX_BLOCKS, 2, 1), 1, side // 3 + 2)
        offsets = jnp.arange(side) - jax.random.randint(corner_key, shapes.shape, 0, side - shapes + 1)
        rows, columns = jnp.unstack((offsets >= 0) & (offsets < shapes), axis=1)
        unions = jnp.cumsum(rows[:, :, None] & columns[:, None], axis=0) > 0
        return jnp.any(unions & (unions.mean(axis=(1, 2), keepdims=True) <= ratio), axis=0)

    return jax.vmap(one)(jax.random.split(key, count))
