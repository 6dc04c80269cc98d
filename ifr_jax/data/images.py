"""From an image file's bytes, a PIL image or an array to RGB pixels."""

import contextlib
import io
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ifr_jax.errors import InputError, first_line

_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")
HEIF_START = rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)"

MAX_PIXELS = 80_000_000

_WHITE_8_BIT, _WHITE_16_BIT = 255, 65535
_WHITE_TOLERANCE = 1.001  # Resizing can leave floats just above white.
_BLANK_LEVEL = 224  # An image with no value darker than this looks blank on white.

# A user's image may be listed twice, and Pillow's lazy loading is not safe in threads.
_LOADING_LOCK = threading.Lock()


def check_header(data: bytes, location: str) -> None:
    """Refuses what is not an image, or is too large, without decoding it."""
    with open_image(data, location):
        pass


def decode(data: bytes, location: str) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, on a plain background if transparent."""
    with open_image(data, location) as stored:
        ImageOps.exif_transpose(stored, in_place=True)  # Nobody else holds it, so it need not be copied.
        return _to_rgb(stored)


def from_pil(image: Image.Image, location: str) -> Image.Image:
    """Does the same for an image that the user opened."""
    if image.mode in ("I", "F") and image.format is None:  # Made from an array, so no file says what white is.
        return from_array(image, location)
    with _explain_failure(location), _LOADING_LOCK:
        _check_pixels(image)
        return _to_rgb(ImageOps.exif_transpose(image))


def from_array(array: Any, location: str) -> Image.Image:
    """Does the same for pixels [H, W] or [H, W, channels]: booleans, 8 or 16-bit integers, or floats from 0 to 1."""
    pixels = np.asarray(array)
    if (
        pixels.dtype.kind not in "buif"
        or not pixels.size
        or pixels.shape[2:] not in ((), (1,), (3,), (4,))
        or pixels.ndim < 2
    ):
        raise InputError(
            f"Image {location} has shape {pixels.shape} and type {pixels.dtype}; give a list of images, each a path, "
            "a PIL image, or numbers [H, W] or [H, W, channels] with 1, 3 or 4 channels."
        )
    white = _white_level(pixels.dtype)
    if not (pixels.min() >= 0 and pixels.max() <= white * _WHITE_TOLERANCE):
        raise InputError(
            f"Image {location} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}; "
            f"scale them to run from 0 to {white}."
        )
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels * np.float32(_WHITE_8_BIT / white)).astype(np.uint8)
    return from_pil(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), location)


def _white_level(dtype: np.dtype) -> int:
    if dtype.kind in "bf":
        return 1
    return _WHITE_16_BIT if dtype == np.uint16 else _WHITE_8_BIT


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip at 255.
        levels = np.rint(np.asarray(image) / (_WHITE_16_BIT // _WHITE_8_BIT))
        image = Image.fromarray(np.clip(levels, 0, _WHITE_8_BIT).astype(np.uint8))
    if image.has_transparency_data:
        return _add_background(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _add_background(image: Image.Image) -> Image.Image:
    """Lays an image on white; or on black, if it would then be blank."""
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.min(flat.getextrema()) < _BLANK_LEVEL:
        return flat
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


@contextlib.contextmanager
def open_image(data: bytes, location: str) -> Iterator[Image.Image]:
    """Opens the image as it is stored. Whatever then fails is an `InputError` that names it."""
    with _explain_failure(location), Image.open(io.BytesIO(data), formats=_formats(data)) as image:
        _check_pixels(image)
        yield image


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("signed, 32-bit and floating-point pixels have no fixed range")


@contextlib.contextmanager
def _explain_failure(location: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise InputError(f"Image {location} has more than {MAX_PIXELS:,} pixels; shrink it.") from None
    except Exception as error:  # A damaged file raises whatever the decoder trips on.
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = f"it is none of {', '.join(_FORMATS)}" if is_unknown else first_line(error)
        raise InputError(f"Cannot read image {location} ({cause}); replace it or remove it.") from error


def _formats(data: bytes) -> tuple[str, ...]:
    if not re.match(HEIF_START, data, re.DOTALL) or b"avif" in data[:32]:
        return _FORMATS
    try:
        import pi_heif
    except ImportError:
        raise ValueError("HEIC needs `pip install 'ifr_jax[heic]'`") from None
    pi_heif.register_heif_opener()
    return ("HEIF",)
