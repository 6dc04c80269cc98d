"""From an image file's bytes to RGB pixels.

Images may be JPEG, PNG, AVIF, BMP, GIF, PPM, TIFF or WebP, and HEIC with the `heic` extra. They are turned upright by
their EXIF tag and converted to 8-bit RGB. Colour profiles are ignored. Of several frames or pages the first is used,
with a warning. A transparent image is laid on white, or on black if it would then be blank.

Damaged metadata never stops an image, and nor does a JPEG's missing end marker. A file that lacks some of its pixels is
refused. So is one of over 80 million pixels, and a TIFF with more than four channels. Every image that an episode uses
is checked first; in a dataset of up to 20,000 images, so are the headers of the rest.

Images that a user holds in memory: arrays and PIL images.

Tells image files from the others in a folder or a list.
"""

import contextlib
import io
import logging
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ifr_jax.data import levels as samples
from ifr_jax.data.levels import MAX_PIXELS, WHITE, Levels, Numbers, grey_samples, is_deep_grey, to_bytes
from ifr_jax.data.metadata import JPEG_START, with_ending, without_metadata
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage import files

_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")
HEIF_START = rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)"

_BLANK_LEVEL = 224  # An image with no value darker than this looks blank on white.
_MIN_DRAFT_PIXELS = 2_000_000

# For each EXIF orientation: whether rows and columns are swapped, and then the step along each.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}

Pixels = Image.Image | np.ndarray
"""An image in 8-bit RGB; or deeper samples [H, W, channels], which `Levels` have yet to map."""

_log = logging.getLogger(__name__)


def check_header(data: bytes, location: str) -> None:
    """Refuses what is not an image, or is too large. Only a file with an unusual header is decoded."""
    try:
        with open_image(data, location):
            pass
    except InputError:
        read_pixels(data, location)


def may_be_deep(data: bytes) -> bool:
    """Tells from the header whether levels could matter."""
    if data.startswith(JPEG_START):
        return False
    with contextlib.suppress(InputError), open_image(data, "") as image:
        return samples.is_deep(image, data)
    return True


def may_be_drafted(data: bytes) -> bool:
    """Tells from the header whether `min_side` could matter."""
    if not data.startswith(JPEG_START):
        return False
    with contextlib.suppress(InputError), open_image(data, "") as image:
        return image.width * image.height > _MIN_DRAFT_PIXELS
    return True


def decode(
    content: bytes | Pixels | Numbers, location: str, levels: Sequence[Levels] = (), min_side: int | None = None
) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, on a plain background if transparent."""
    pixels = read_pixels(content, location, min_side) if isinstance(content, bytes) else content
    if isinstance(pixels, Image.Image):
        return pixels
    values = pixels.to_bytes(levels, location) if isinstance(pixels, Numbers) else to_bytes(pixels, levels, location)
    with explain_failure(location):
        return as_image(values)


def read_pixels(data: bytes, location: str, min_side: int | None = None) -> Pixels:
    """Returns a file's pixels, upright. If that fails, it tries again without whatever is not pixels."""
    with explain_failure(location):
        with contextlib.suppress(Exception):  # Pillow raises whatever it trips on, in metadata too.
            return _read(data, location, min_side)
        bare, exif = without_metadata(data)
        try:
            return _read(bare, location, min_side, exif)
        except Image.DecompressionBombError:
            raise
        except Exception:
            if data.startswith(samples.TIFF_STARTS):
                return _read_tiff(data)
            if not data.startswith(JPEG_START):
                raise
        return _read(with_ending(bare), location, min_side, exif)


def _read(data: bytes, location: str, min_side: int | None, exif: bytes = b"") -> Pixels:
    with _open(data) as image:
        with contextlib.suppress(Exception):  # A later frame may be damaged. A camera's JPEG often holds a preview.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                _log.warning("Image %s has several frames or pages, and only the first is read.", location)
        if exif:
            image.info["exif"] = exif
        if min_side and image.width * image.height > _MIN_DRAFT_PIXELS:
            image.draft(None, (min_side, min_side))

        is_grey, is_deep = samples.is_deep_grey(image), samples.is_deep(image, data)
        if is_deep and image.format == "TIFF":
            return _read_tiff(data)
        if is_deep:
            return upright(samples.grey_samples(image) if is_grey else samples.colour_samples(image, data), image)
        image.load()
        return upright(in_rgb(image), image)


def _read_tiff(data: bytes) -> Pixels:
    values, orientation = samples.tiff_samples(data)
    return _turn(as_image(values) if values.dtype == np.uint8 else values, orientation)


def upright(pixels: Pixels, stored: Image.Image) -> Pixels:
    """Turns pixels as the stored image's EXIF says, if that can be read."""
    try:
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Cameras and editors write all sorts of things there.
        return pixels
    return _turn(pixels, orientation)


def _turn(pixels: Pixels, orientation: object) -> Pixels:
    turn = next((turn for code, turn in _TURNS.items() if code == orientation), None)
    if turn is None:
        return pixels
    (is_swapped, row_step, column_step), values = turn, np.asarray(pixels)
    turned = (values.swapaxes(0, 1) if is_swapped else values)[::row_step, ::column_step]
    return Image.fromarray(turned) if isinstance(pixels, Image.Image) else turned


def as_image(values: np.ndarray) -> Image.Image:
    """Returns bytes [H, W, channels] as an RGB image."""
    image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
    check_size(image)
    return in_rgb(image)


def in_rgb(image: Image.Image) -> Image.Image:
    """Converts an image of up to 8 bits. A transparent one is laid on white; or on black, if it would then be blank."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.min(on_white.getextrema()) < _BLANK_LEVEL:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


@contextlib.contextmanager
def open_image(data: bytes, location: str) -> Iterator[Image.Image]:
    """Opens the image as it is stored. Whatever then fails is an `InputError` that names it."""
    with explain_failure(location), _open(data) as image:
        yield image


def check_size(image: Image.Image) -> None:
    """Raises what `explain_failure` words, if the image is too large."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextlib.contextmanager
def explain_failure(location: str) -> Iterator[None]:
    """Turns any failure into an `InputError` that names the image."""
    try:
        yield
    except Image.DecompressionBombError:
        raise InputError(f"Image {location} has more than {MAX_PIXELS:,} pixels; shrink it.") from None
    except Exception as error:  # A damaged file raises whatever the decoder trips on.
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = f"its header is damaged, or it is none of {', '.join(_FORMATS)}" if is_unknown else first_line(error)
        raise InputError(f"Cannot read image {location} ({cause}); replace it or remove it.") from error


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_formats(data))
    check_size(image)
    return image


def _formats(data: bytes) -> tuple[str, ...]:
    if not re.match(HEIF_START, data, re.DOTALL) or b"avif" in data[:32]:
        return _FORMATS
    try:
        import pi_heif
    except ImportError:
        raise ValueError("HEIC needs `pip install 'ifr_jax[heic]'`") from None
    pi_heif.register_heif_opener()
    return ("HEIF",)


_READ_BETTER = ("JPEG", "PNG", "PPM", "TIFF")  # From their bytes than by Pillow alone.

# A user's image may be listed twice, and Pillow's lazy loading is not safe in threads.
_LOADING_LOCK = threading.Lock()


def from_pil(image: Image.Image, location: str) -> bytes | Pixels | Numbers:
    """Returns a copy of its pixels, upright; or its file's bytes, if it is as `Image.open` left it."""
    if image.mode in ("I", "F") and image.format is None:  # Made from an array, so no file says what white is.
        return from_array(image, location)
    with explain_failure(location), _LOADING_LOCK:
        check_size(image)
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise ValueError("its file was closed before it was loaded")
        if (file := _untouched_file(image)) is not None:
            file.seek(0)
            return file.read()
        image.load()
        return upright(grey_samples(image) if is_deep_grey(image) else in_rgb(image.copy()), image)


def from_array(array: Any, location: str) -> Pixels | Numbers:
    """Returns a copy of pixels [H, W] or [H, W, channels]."""
    pixels = np.array(np.asarray(array))
    has_shape = pixels.ndim >= 2 and pixels.size and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if not (has_shape and pixels.dtype.kind in "buif"):
        raise InputError(
            f"Image {location} has shape {pixels.shape} and type {pixels.dtype}; give a list of images, each a path, "
            "a PIL image, or numbers [H, W] or [H, W, channels] with 1, 3 or 4 channels."
        )
    pixels = np.atleast_3d(pixels)
    if pixels.dtype.newbyteorder("=") == np.uint16:
        return pixels
    if pixels.dtype not in (bool, np.uint8):
        return Numbers(pixels)
    with explain_failure(location):
        return as_image(pixels * np.uint8(WHITE) if pixels.dtype == bool else pixels)


def _untouched_file(image: Any) -> Any:
    is_unloaded = image.format in _READ_BETTER and image.tile and not image.decoderconfig
    return image.fp if is_unloaded and not getattr(image, "is_animated", False) else None


_EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
# Stricter than Pillow's own tests, which take any text that starts with "BM" or "P1" for an image.
_IMAGE_START = rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*|....ftypavif|" + HEIF_START
_RAW_EXTENSIONS = (".arw", ".cr2", ".dng", ".nef", ".pef", ".srw")  # These start as TIFF does.
_START_LENGTH = 16
_NAME_END = re.compile(rf"""[^\s,;|"]({"|".join(map(re.escape, _EXTENSIONS))})\s*([,;\t|"]|$)""", re.IGNORECASE)


def has_image_extension(name: str) -> bool:
    """Tells whether the name promises an image."""
    return os.path.splitext(name)[1].lower() in _EXTENSIONS


def mentions_image(text: str) -> bool:
    """Tells whether a cell in some lines of a table ends as an image's name does, whatever the delimiter."""
    return any(map(_NAME_END.search, text.split("\n")))


def is_image_file(path: str) -> bool:
    """Tells whether a file is meant as an image: by its name, or else by its first bytes."""
    if has_image_extension(path):
        return True
    try:
        is_candidate = not path.lower().endswith(_RAW_EXTENSIONS) and files.is_file(path)
        return is_candidate and bool(re.match(_IMAGE_START, files.read(path, 0, _START_LENGTH), re.DOTALL))
    except OSError:
        return False
