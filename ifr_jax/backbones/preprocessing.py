"""How an image becomes a backbone's input."""

import dataclasses

import jax
import numpy as np
from PIL import Image

from ifr_jax.core.errors import InputError, check_choice, check_integer

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 1024


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resizes the whole image to a square, then normalises each channel.

    Attributes:
        image_size: The square's side.
        mean, std: Of the red, green and blue values, on a scale from 0 to 1.
        interpolation: "pillow" is Pillow's bilinear filter, which smooths as it shrinks. "aligned" is
            Meta-Dataset's: bilinear between aligned corners, with no smoothing and no rounding.
    """

    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str

    def __post_init__(self) -> None:
        check_integer("image_size", self.image_size, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
        check_choice("interpolation", self.interpolation, ("pillow", "aligned"))
        if not (len(self.mean) == len(self.std) == 3 and min(self.std) > 0):
            raise InputError(f"Preprocessing needs 3 means and 3 positive deviations, not {self.mean}, {self.std}.")

    def resize(self, image: Image.Image) -> np.ndarray:
        """Turns an RGB image into float32 pixels [size, size, 3] from 0 to 1."""
        size = self.image_size
        if self.interpolation == "pillow":
            return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR), np.float32) / 255
        rows = _resample_rows(np.asarray(image), size)
        return _resample_rows(rows.swapaxes(0, 1), size).swapaxes(0, 1).astype(np.float32) / 255

    def normalise(self, pixels: jax.Array) -> jax.Array:
        """Turns resized pixels [..., 3] into the backbone's input."""
        return (pixels - np.asarray(self.mean, pixels.dtype)) / np.asarray(self.std, pixels.dtype)


def _resample_rows(pixels: np.ndarray, size: int) -> np.ndarray:
    positions = np.linspace(0, len(pixels) - 1, size)
    before = positions.astype(int)
    after = np.minimum(before + 1, len(pixels) - 1)
    fraction = (positions - before)[:, None, None]
    return (1 - fraction) * pixels[before] + fraction * pixels[after]
