"""The augmentation of normalised images that fine-tuning draws anew at each step (DiffAugment; Zhao et al., 2020)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ifr_jax.core.masking import keys_for
from ifr_jax.core.shapes import Images

_PROBABILITY = 0.9
_MAX_SHIFT = 0.125  # Of the image's side.


class Distortion(NamedTuple):
    """What happens to one image: an offset of its values, two factors, and the rows and columns that it moves by."""

    brightness: Float[Array, ""]
    saturation: Float[Array, ""]
    contrast: Float[Array, ""]
    shift: Int[Array, " 2"]

    @classmethod
    def draw(cls, key: PRNGKeyArray, side: int) -> "Distortion":
        colour_key, shift_key = jax.random.split(key)
        brightness, saturation, contrast = jax.random.uniform(colour_key, (3,), jnp.float32)
        shift = jax.random.randint(shift_key, (2,), -_max_shift(side), _max_shift(side) + 1, jnp.int32)
        return cls(brightness - 0.5, 2 * saturation, contrast + 0.5, shift)

    def __call__(self, image: Float[Array, "H W C"]) -> Float[Array, "H W C"]:
        x = image + self.brightness
        grey = x.mean(axis=2, keepdims=True)
        x = grey + self.saturation * (x - grey)
        x = x.mean() + self.contrast * (x - x.mean())
        border = _max_shift(len(image))
        framed = jnp.pad(x, ((border, border), (border, border), (0, 0)))
        return jax.lax.dynamic_slice(framed, jnp.pad(border + self.shift, (0, 1)), image.shape)


def distort(key: PRNGKeyArray, images: Images, mask: Bool[Array, " N"]) -> Images:
    """Nine times in ten, distorts each image in its own way, and half the time mirrors them all."""
    choice_key, images_key = jax.random.split(key)
    is_distorted, is_mirrored = jax.random.uniform(choice_key, (2,), jnp.float32) < jnp.array([_PROBABILITY, 0.5])
    distortions = jax.vmap(Distortion.draw, (0, None))(keys_for(images_key, mask), images.shape[1])
    mirrored = jnp.where(is_mirrored, images[:, :, ::-1], images)
    return jnp.where(is_distorted, jax.vmap(Distortion.__call__)(distortions, mirrored), images)


def _max_shift(side: int) -> int:
    return int(side * _MAX_SHIFT + 0.5)
