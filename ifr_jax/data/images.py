"""From an image file's bytes, a PIL image or an array to RGB pixels."""

import contextlib
import io
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ifr_jax.core.errors import InputError, first_line

_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")
HEIF_START = rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)"

MAX_PIXELS = 80_000_000

_SHARED = threading.Lock()  # A user's image may be listed twice, and Pillow's lazy loading is not safe in threads.


def check_header(data: bytes, location: str) -> None:
    """Refuses what is not an image, or is too large, without decoding it."""
    with opened(data, location):
        pass


def decode(data: bytes, location: str) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, on a plain background if transparent."""
    with opened(data, location) as stored:
        return _rgb(stored)


def viewed(image: Image.Image, location: str) -> Image.Image:
    """Does the same for an image that the user opened."""
    if image.mode in ("I", "F") and image.format is None:  # Made from an array, so no file says what white is.
        return from_array(image, location)
    with _refusing(location), _SHARED:
        _check(image)
        return _rgb(image)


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
    white = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255
    if not (pixels.min() >= 0 and pixels.max() <= white * 1.001):
        raise InputError(
            f"Image {location} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}; "
            f"scale them to run from 0 to {white}."
        )
    pixels = pixels if pixels.dtype == np.uint8 else np.rint(pixels * np.float32(255 / white)).astype(np.uint8)
    return viewed(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), location)


def _rgb(stored: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip at 255.
        image = Image.fromarray(np.clip(np.rint(np.asarray(image) / 257), 0, 255).astype(np.uint8))
    return _flattened(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")


def _flattened(image: Image.Image) -> Image.Image:
    """Lays an image on white; or on black, if it would then be blank."""
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.min(flat.getextrema()) < 224:
        return flat
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


@contextlib.contextmanager
def opened(data: bytes, location: str) -> Iterator[Image.Image]:
    """Opens the image as it is stored. Whatever then fails is an `InputError` that names it."""
    with _refusing(location), Image.open(io.BytesIO(data), formats=_formats(data)) as image:
        _check(image)
        yield image


def _check(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("signed, 32-bit and floating-point pixels have no fixed range")


@contextlib.contextmanager
def _refusing(location: str) -> Iterator[None]:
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
