"""From an image file's bytes to RGB pixels."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ifr_jax.core.errors import InputError, first_line

_SUFFIXES = ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
EXTENSIONS = frozenset(_SUFFIXES.split())
"""Files with these endings must be images. HEIC is listed so that it is refused by name, not passed over."""

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")


def check_header(data: bytes, location: str) -> None:
    """Refuses what is not an image, or is too large, without decoding it."""
    with opened(data, location):
        pass


def decode(data: bytes, location: str) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    with opened(data, location) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip at 255.
            image = Image.fromarray(np.clip(np.rint(np.asarray(image) / 257), 0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextlib.contextmanager
def opened(data: bytes, location: str) -> Iterator[Image.Image]:
    """Opens the image as it is stored. Whatever then fails is an `InputError` that names it."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
                raise ValueError("signed, 32-bit and floating-point pixels have no fixed range")
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"Image {location} has more than {MAX_PIXELS:,} pixels; shrink it.") from None
    except Exception as error:  # A damaged file raises whatever the decoder trips on.
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = f"it is none of {', '.join(_FORMATS)}" if is_unknown else first_line(error)
        raise InputError(f"Cannot read image {location} ({cause}); replace it or remove it.") from error
