"""How an image becomes a backbone's input."""

import dataclasses
import math
import numbers
from typing import TypeVar

import jax
import numpy as np
from PIL import Image

from ifr_jax.errors import InputError
from ifr_jax.fields import check_limits, setting

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 1024

Pixels = TypeVar("Pixels", jax.Array, np.ndarray)

_MAX_RESIZED_PIXELS = 10_000_000
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resizes an image, keeps its central square, and normalises each channel.

    By default the whole image is squeezed into the square and given ImageNet's mean and deviation.

    Attributes:
        image_size: The square's side.
        mean, std: Of the red, green and blue values, on a scale from 0 to 1.
        interpolation: "bilinear" and "bicubic" are Pillow's filters, which smooth as they shrink. "aligned" is
            Meta-Dataset's: bilinear between aligned corners, with no smoothing and no rounding.
        crop_fraction: The square's share of the resized side. At 0.875, a square of 224 is cut from 256.
        keep_aspect_ratio: Whether the shorter side sets the scale of both, so that the longer loses more to the crop.
    """

    image_size: int = setting(224, minimum=MIN_IMAGE_SIZE, maximum=MAX_IMAGE_SIZE)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = setting("bilinear", choices=(*_FILTERS, "aligned"))
    crop_fraction: float = 1.0
    keep_aspect_ratio: bool = False

    def __post_init__(self) -> None:
        check_limits(self)
        if not (isinstance(self.crop_fraction, numbers.Real) and 0 < self.crop_fraction <= 1):
            raise InputError(f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction!r}.")
        mean, std = _floats(self.mean), _floats(self.std)
        if not (len(mean) == len(std) == 3 and all(map(math.isfinite, mean + std)) and min(std) > 0):
            raise InputError(f"Preprocessing needs 3 means and 3 positive deviations, not {self.mean}, {self.std}.")
        # A backbone's attributes must be hashable to pass through jit, which lists and arrays are not.
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    def resize(self, image: Image.Image) -> np.ndarray:
        """Turns an RGB image into float32 pixels [size, size, 3] from 0 to 1."""
        size, side = self.image_size, round(self.image_size / self.crop_fraction)
        width, height = (side * n // min(image.size) if self.keep_aspect_ratio else side for n in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        if self.interpolation == "aligned":
            rows = _resample_rows(np.asarray(image), height, top, size)
            pixels = _resample_rows(rows.swapaxes(0, 1), width, left, size).swapaxes(0, 1)
            return pixels.astype(np.float32) / 255
        resample, square = _FILTERS[self.interpolation], (left, top, left + size, top + size)
        if width * height <= _MAX_RESIZED_PIXELS:
            return np.asarray(image.resize((width, height), resample).crop(square), np.float32) / 255
        # A long, thin image could take gigabytes once enlarged. Computing only the square differs by rounding.
        x0, y0, x1, y1 = np.multiply(square, 2 * image.size) / (2 * (width, height))
        return np.asarray(image.resize((size, size), resample, (x0, y0, x1, y1)), np.float32) / 255

    def normalise(self, pixels: Pixels) -> Pixels:
        """Turns resized pixels [..., 3] into the backbone's input."""
        return (pixels - np.asarray(self.mean, pixels.dtype)) / np.asarray(self.std, pixels.dtype)


def _floats(values: tuple[float, ...]) -> tuple[float, ...]:
    try:
        return tuple(map(float, values))
    except (TypeError, ValueError):
        return ()


def _resample_rows(pixels: np.ndarray, length: int, start: int, count: int) -> np.ndarray:
    """Returns `count` rows, from `start`, of the image stretched to `length` rows."""
    positions = np.linspace(0, len(pixels) - 1, length)[start : start + count]
    before = positions.astype(int)
    after = np.minimum(before + 1, len(pixels) - 1)
    fraction = (positions - before)[:, None, None]
    return (1 - fraction) * pixels[before] + fraction * pixels[after]
