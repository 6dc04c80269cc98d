"""How an image becomes a backbone's input: resizing, cropping and normalising."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from ifr_jax.errors import InputError
from ifr_jax.fields import check_limits, setting
from ifr_jax.storage.formats import complete

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 1024

Pixels = TypeVar("Pixels", jax.Array, np.ndarray)
Inputs: TypeAlias = Any
"""Pixels or normalised images: an array, or for a joint backbone a tuple of them. `jax.tree.map` handles both."""

_WHITE = 255
# Two parts of 1 / 255. The first has so few bits that its product with a byte is not rounded.
_COARSE_STEP = np.float32(257 / 2**16)
_FINE_STEP = np.float32(1 / _WHITE - float(_COARSE_STEP))
_MAX_RESIZED_PIXELS = 10_000_000
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resizes an image, keeps its central square, and normalises each channel.

    By default the whole image is squeezed into a square of 224, and given ImageNet's mean and deviation.

    Attributes:
        image_size: The square's side, from 16 to 1024.
        mean: What is subtracted from red, green and blue, on a scale from 0 to 1.
        std: What they are then divided by. A mean of 1 and a deviation of -1 invert the image.
        interpolation: "bilinear" and "bicubic" are Pillow's filters, which smooth as they shrink. "aligned" is
            Meta-Dataset's: bilinear between aligned corners, with no smoothing and no rounding.
        crop_fraction: The square's share of the resized side. At 0.875, a square of 224 is cut from 256.
        keep_aspect_ratio: Whether the shorter side sets the scale of both, so that the longer loses more to the crop.
        rounds_as_timm: Whether the resized side is rounded down, and the crop starts at the nearest pixel, as in timm
            and torchvision. Otherwise it is the other way round.

    Examples:
        >>> from PIL import Image
        >>> from ifr_jax import Preprocessing
        >>> preprocessing = Preprocessing(32, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        >>> pixels = preprocessing.resize(Image.new("RGB", (640, 480), "red"))
        >>> pixels.shape, preprocessing.normalise(pixels)[0, 0].tolist()
        ((32, 32, 3), [1.0, -1.0, -1.0])
    """

    image_size: int = setting(224, minimum=MIN_IMAGE_SIZE, maximum=MAX_IMAGE_SIZE)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = setting("bilinear", choices=(*_FILTERS, "aligned"))
    crop_fraction: float = 1.0
    keep_aspect_ratio: bool = False
    rounds_as_timm: bool = False

    def __post_init__(self) -> None:
        check_limits(self)
        if not (isinstance(self.crop_fraction, numbers.Real) and 0 < self.crop_fraction <= 1):
            raise InputError(f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction!r}.")
        mean, std = _floats(self.mean), _floats(self.std)
        if not (len(mean) == len(std) == 3 and all(map(math.isfinite, mean + std)) and all(std)):
            raise InputError(f"Preprocessing needs 3 means and 3 deviations but 0, not {self.mean}, {self.std}.")
        # A backbone's attributes must be hashable to pass through jit, which lists and arrays are not.
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    def resize(self, image: Image.Image) -> np.ndarray:
        """Turns an RGB image into float32 pixels [size, size, 3] from 0 to 1."""
        return as_fractions(self.resize_compactly(image))

    @property
    def resized_side(self) -> int:
        """The shorter side of an image once it is resized, and before it is cropped."""
        side = self.image_size / self.crop_fraction
        return math.floor(side) if self.rounds_as_timm else round(side)

    @property
    def compact_type(self) -> type:
        """The smallest type that holds a resized pixel exactly. Aligned ones are not rounded to bytes."""
        return np.float32 if self.interpolation == "aligned" else np.uint8

    def resize_compactly(self, image: Image.Image) -> np.ndarray:
        """Returns the same pixels in `compact_type`, for `as_fractions` to finish on the device."""
        size, side = self.image_size, self.resized_side
        width, height = (side * n // min(image.size) if self.keep_aspect_ratio else side for n in image.size)
        margins = (width - size) / 2, (height - size) / 2
        left, top = (round(margin) if self.rounds_as_timm else math.floor(margin) for margin in margins)
        if self.interpolation == "aligned":
            rows, columns = _taps(image.height, height, top, size), _taps(image.width, width, left, size)
            # Only the columns that are needed are blended, and each of those once.
            needed, places = np.unique(columns.neighbours, return_inverse=True)
            narrow = rows.blend(np.asarray(image).take(rows.neighbours, axis=0).take(needed, axis=1))
            pixels = columns.blend(narrow.swapaxes(0, 1).take(places, axis=0)).swapaxes(0, 1)
            return pixels.astype(np.float32) / _WHITE
        resample, square = _FILTERS[self.interpolation], (left, top, left + size, top + size)
        if width * height <= _MAX_RESIZED_PIXELS:
            return np.asarray(image.resize((width, height), resample).crop(square))
        # A long, thin image could take gigabytes once enlarged. Computing only the square differs by rounding.
        x0, y0, x1, y1 = np.multiply(square, 2 * image.size) / (2 * (width, height))
        return np.asarray(image.resize((size, size), resample, (x0, y0, x1, y1)))

    def normalise(self, pixels: Pixels) -> Pixels:
        """Turns resized pixels [..., 3], as bytes or from 0 to 1, into the backbone's input."""
        pixels = as_fractions(pixels)
        return (pixels - np.asarray(self.mean, pixels.dtype)) / np.asarray(self.std, pixels.dtype)


@dataclasses.dataclass(frozen=True)
class JointPreprocessing:
    """A joint backbone's preprocessing. It has the methods of `Preprocessing`, on tuples of arrays."""

    members: tuple[Preprocessing, ...]

    @property
    def image_size(self) -> int:
        """The largest of the members'."""
        return max(member.image_size for member in self.members)

    @property
    def resized_side(self) -> int:
        """The largest of the members'."""
        return max(member.resized_side for member in self.members)

    def resize(self, image: Image.Image) -> tuple[np.ndarray, ...]:
        """Turns an RGB image into each member's float32 pixels [size, size, 3] from 0 to 1."""
        return tuple(member.resize(image) for member in self.members)

    def resize_compactly(self, image: Image.Image) -> tuple[np.ndarray, ...]:
        """Returns the same pixels, each in its member's `compact_type`."""
        return tuple(member.resize_compactly(image) for member in self.members)

    def normalise(self, pixels: Inputs) -> Inputs:
        """Turns each member's resized pixels [..., 3] into its input."""
        self.check_one_for_each(pixels, "resized pixels")
        return tuple(member.normalise(own) for member, own in zip(self.members, pixels, strict=True))

    def check_one_for_each(self, inputs: Inputs, wanted: str) -> None:
        """Refuses anything but a tuple with an item for each member, since one array would be unpacked silently."""
        if not (isinstance(inputs, tuple) and len(inputs) == len(self.members)):
            raise InputError(
                f"A joint backbone takes a tuple with {wanted} for each of its {len(self.members)} members; "
                "start from what its `preprocessing.resize` returns."
            )


AnyPreprocessing: TypeAlias = Preprocessing | JointPreprocessing


def as_fractions(pixels: Pixels) -> Pixels:
    """Converts uint8 pixels to float32 from 0 to 1, with the same result on a device as on the host.

    Pixels of any other type are returned as they are.
    """
    if pixels.dtype != np.uint8:
        return pixels
    levels = pixels.astype(np.float32)
    if isinstance(levels, np.ndarray):
        return levels / _WHITE
    # XLA would divide by multiplying with a rounded reciprocal, which changes the last bit of half the levels.
    return levels * _COARSE_STEP + levels * _FINE_STEP


def per_input(preprocessing: AnyPreprocessing) -> Any:
    """Returns a joint backbone's tuple of `Preprocessing`, or the single one, to map over together with `Inputs`."""
    return preprocessing.members if isinstance(preprocessing, JointPreprocessing) else preprocessing


def input_shapes(preprocessing: AnyPreprocessing, count: int, dtype: DTypeLike | None = None) -> Inputs:
    """Returns the shapes of a batch of `count` inputs, by default in the types of `resize_compactly`."""

    def shape(own: Preprocessing) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, own.image_size, own.image_size, 3), dtype or own.compact_type)

    return jax.tree.map(shape, per_input(preprocessing))


def stack_inputs(images: Sequence[Inputs]) -> Inputs:
    """Stacks single images' inputs into a batch, unless they are one array already."""
    return images if isinstance(images, np.ndarray) else jax.tree.map(lambda *arrays: np.stack(arrays), *images)


def shown_input(pixels: Inputs) -> np.ndarray:
    """Returns the array that pictures and thumbnails show, which is the first member's."""
    return jax.tree.leaves(pixels)[0]


def complete_preprocessing(description: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the default of each field that a stored description, joint or not, lacks."""
    if "members" in description:
        return {"members": [complete(Preprocessing, member) for member in description["members"]]}
    return complete(Preprocessing, description)


def _floats(values: tuple[float, ...]) -> tuple[float, ...]:
    try:
        return tuple(map(float, values))
    except (TypeError, ValueError):
        return ()


class _Taps(NamedTuple):
    """Linear interpolation along one axis.

    Attributes:
        neighbours: The source row before each output row, followed by the one after each.
        fractions: How far each output row lies between its two.
    """

    neighbours: np.ndarray
    fractions: np.ndarray

    def blend(self, neighbours: np.ndarray) -> np.ndarray:
        before, after = np.split(neighbours, 2)
        return (1 - self.fractions) * before + self.fractions * after


def _taps(old: int, new: int, start: int, count: int) -> _Taps:
    """Returns the interpolation for rows `start` to `start + count` of `old` rows that are resized to `new`."""
    positions = np.linspace(0, old - 1, new)[start : start + count]
    before = positions.astype(int)
    after = np.minimum(before + 1, old - 1)
    return _Taps(np.concatenate([before, after]), (positions - before)[:, None, None])
