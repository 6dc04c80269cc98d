"""From an image file's bytes to RGB pixels.

Images may be JPEG, PNG, AVIF, BMP, GIF, PPM, TIFF or WebP, and HEIC with the `heic` extra. They are turned upright by
their EXIF tag and converted to 8-bit RGB. Colour profiles are ignored. Of several frames or pages the first is used,
with a warning. A transparent image is laid on white, or on black if it would then be blank.

Damaged metadata never stops an image, and nor does a JPEG's missing end marker. A file that lacks some of its pixels is
refused. So is one of over 80 million pixels, and a TIFF with more than four channels. Every image that an episode uses
is checked first; in a dataset of up to 20,000 images, so are the headers of the rest.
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
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from ifr_jax.data.levels import WHITE, WHITE_16_BIT, Levels, Numbers, to_8_bits
from ifr_jax.data.metadata import JPEG_START, with_end_marker, without_metadata
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage import files

Pixels = Image.Image | np.ndarray
"""An image in 8-bit RGB; or a "deep" one, of more than 8 bits, as an array [H, W, channels] that is not yet scaled."""

IMAGE_EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_RAW_EXTENSIONS = (".arw", ".cr2", ".dng", ".nef", ".pef", ".srw")  # These start as TIFF does.
_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_REREAD_FORMATS = ("JPEG", "PNG", "PPM", "TIFF")  # `decode` gets more from their bytes than Pillow's `load` does.

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_START = rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)"
# Stricter than Pillow's own tests, which take any text that starts with "BM" or "P1" for an image.
_IMAGE_START = rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*|....ftypavif|" + _HEIF_START
_START_LENGTH = 16

_MAX_PIXELS = 80_000_000
_MIN_DRAFT_PIXELS = 2_000_000
_MASK_COLOURS, _MASK_SHARE = 32, 0.9
_BLANK_LEVEL = 224  # An image with no value darker than this looks blank on white.

# For each EXIF orientation: whether rows and columns are swapped, and then the step along each.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # TIFF's photometric interpretations.
_SIGNED = 2  # TIFF's sample format.
_OPACITIES = (1, 2)  # TIFF's kinds of extra sample that are not data.
_MAX_CHANNELS = 4
_BYTE_BITS, _DEEP_BITS = 8, 16
_PNG_BITS_AT = 24

# A user's image may be listed twice, and Pillow's lazy loading is not safe in threads.
_LOADING_LOCK = threading.Lock()

_log = logging.getLogger(__name__)


def decode(
    content: bytes | Pixels | Numbers, location: str, levels: Sequence[Levels] = (), min_side: int | None = None
) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, on a plain background if transparent.

    `location` names it in messages. `levels` and `min_side` are the fields of a `Decoding`.
    """
    pixels = read_pixels(content, location, min_side) if isinstance(content, bytes) else content
    if isinstance(pixels, Image.Image):
        return pixels
    values = pixels.to_8_bits(levels, location) if isinstance(pixels, Numbers) else to_8_bits(pixels, levels, location)
    with _explaining_failure(location):
        return _as_image(values)


def read_pixels(data: bytes, location: str, min_side: int | None = None) -> Pixels:
    """Returns a file's pixels, upright. If that fails, it tries again without the metadata, and then with repairs."""
    with _explaining_failure(location):
        with contextlib.suppress(Exception):  # Pillow raises whatever it trips on, in metadata too.
            return _read(data, location, min_side)
        bare, exif = without_metadata(data)
        try:
            return _read(bare, location, min_side, exif)
        except Image.DecompressionBombError:
            raise
        except Exception:
            if data.startswith(_TIFF_STARTS):
                return _read_tiff(data)
            if not data.startswith(JPEG_START):
                raise
        return _read(with_end_marker(bare), location, min_side, exif)


def from_pil(image: Any, location: str) -> bytes | Pixels | Numbers:
    """Returns a copy of a PIL image's pixels, upright; or its file's bytes, if it was opened but not yet loaded."""
    if image.mode in ("I", "F") and image.format is None:  # Made from an array, so no file says what white is.
        return from_array(image, location)
    with _explaining_failure(location), _LOADING_LOCK:
        _check_size(image)
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise ValueError("its file was closed before it was loaded")
        is_unloaded = image.format in _REREAD_FORMATS and image.tile and not image.decoderconfig
        if is_unloaded and not getattr(image, "is_animated", False):
            image.fp.seek(0)
            return image.fp.read()
        image.load()
        return _upright(_grey_samples(image) if _is_deep_grey(image) else in_rgb(image.copy()), image)


def from_array(array: Any, location: str) -> Pixels | Numbers:
    """Checks a user's array [H, W] or [H, W, channels], and returns a copy in a form that `decode` takes."""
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
    with _explaining_failure(location):
        return _as_image(pixels * np.uint8(WHITE) if pixels.dtype == bool else pixels)


def in_rgb(image: Image.Image) -> Image.Image:
    """Converts an image of up to 8 bits. A transparent one is laid on white; or on black, if it would then be blank."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.min(on_white.getextrema()) < _BLANK_LEVEL:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


def check_header(data: bytes, location: str) -> None:
    """Refuses what is not an image, or is too large. Only a file with an unusual header is decoded."""
    try:
        with open_image(data, location):
            pass
    except InputError:
        read_pixels(data, location)


def may_be_deep(data: bytes) -> bool:
    """Tells from the header whether the image may have more than 8 bits."""
    if data.startswith(JPEG_START):
        return False
    with contextlib.suppress(InputError), open_image(data, "") as image:
        return _is_deep(image, data)
    return True


def may_be_drafted(data: bytes) -> bool:
    """Tells from the header whether this may be a JPEG so large that `min_side` reduces it."""
    if not data.startswith(JPEG_START):
        return False
    with contextlib.suppress(InputError), open_image(data, "") as image:
        return image.width * image.height > _MIN_DRAFT_PIXELS
    return True


def has_image_extension(name: str) -> bool:
    """Tells whether a file's name ends as an image's does."""
    return os.path.splitext(name)[1].lower() in IMAGE_EXTENSIONS


def is_image_file(path: str) -> bool:
    """Tells whether a file is meant as an image: by its name, or else by its first bytes."""
    if has_image_extension(path):
        return True
    try:
        is_candidate = not path.lower().endswith(_RAW_EXTENSIONS) and files.is_file(path)
        return is_candidate and bool(re.match(_IMAGE_START, files.read(path, 0, _START_LENGTH), re.DOTALL))
    except OSError:
        return False


def is_mask(path: str) -> bool:
    """Tells whether an image is flat areas of a few colours, apart from their edges."""
    with contextlib.suppress(InputError), open_image(files.read_or_refuse(path), path) as image:
        counts = sorted(count for count, _ in image.getcolors() or [])
        return 0 < len(counts) <= _MASK_COLOURS or sum(counts[-2:]) > _MASK_SHARE * image.width * image.height
    return False


@contextlib.contextmanager
def open_image(data: bytes, location: str) -> Iterator[Image.Image]:
    """Opens the image as it is stored. Whatever then fails is an `InputError` that names it."""
    with _explaining_failure(location), _open(data) as image:
        yield image


def _open(data: bytes) -> Image.Image:
    is_heif = re.match(_HEIF_START, data, re.DOTALL) and b"avif" not in data[:32]
    if is_heif:
        try:
            import pi_heif
        except ImportError:
            raise ValueError("HEIC needs `pip install 'ifr_jax[heic]'`") from None
        pi_heif.register_heif_opener()
    image = Image.open(io.BytesIO(data), formats=("HEIF",) if is_heif else _FORMATS)
    _check_size(image)
    return image


def _read(data: bytes, location: str, min_side: int | None, exif: bytes = b"") -> Pixels:
    with _open(data) as image:
        with contextlib.suppress(Exception):  # A later frame may be damaged. A camera's JPEG often holds a preview.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                _log.warning("Image %s has several frames or pages, and only the first is read.", location)
        if exif:
            image.info["exif"] = exif
        if min_side and image.width * image.height > _MIN_DRAFT_PIXELS:
            image.draft(None, (min_side, min_side))

        if not _is_deep(image, data):
            image.load()
            return _upright(in_rgb(image), image)
        if image.format == "TIFF":
            return _read_tiff(data)
        return _upright(_grey_samples(image) if _is_deep_grey(image) else _colour_samples(image, data), image)


def _upright(pixels: Pixels, stored: Image.Image) -> Pixels:
    """Rotates and flips pixels by the EXIF orientation of the image that they came from, if that can be read."""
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


def _as_image(values: np.ndarray) -> Image.Image:
    """Converts uint8 values [H, W, channels] to an RGB image."""
    image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
    _check_size(image)
    return in_rgb(image)


def _check_size(image: Image.Image) -> None:
    """Raises an error that `_explaining_failure` describes, if the image has too many pixels."""
    if image.width * image.height > _MAX_PIXELS:
        raise Image.DecompressionBombError


@contextlib.contextmanager
def _explaining_failure(location: str) -> Iterator[None]:
    """Turns any failure into an `InputError` that names the image."""
    try:
        yield
    except Image.DecompressionBombError:
        raise InputError(f"Image {location} has more than {_MAX_PIXELS:,} pixels; shrink it.") from None
    except Exception as error:  # A damaged file raises whatever the decoder trips on.
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = f"its header is damaged, or it is none of {', '.join(_FORMATS)}" if is_unknown else first_line(error)
        raise InputError(f"Cannot read image {location} ({cause}); replace it or remove it.") from error


def _is_deep_grey(image: Image.Image) -> bool:
    """Tells whether Pillow holds more than 8 bits of each pixel."""
    return image.mode.startswith(("I", "F"))


def _is_deep(image: Image.Image, data: bytes) -> bool:
    """Tells from its header whether an image that is open, but not loaded, has more than 8 bits or signed values."""
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        is_wide = max(tags.get(BITSPERSAMPLE, (1,))) > _BYTE_BITS or _SIGNED in tags.get(SAMPLEFORMAT, ())
        return is_wide and image.mode != "CMYK"
    if image.format == "PNG":
        return data[_PNG_BITS_AT] > _BYTE_BITS
    return _is_deep_grey(image) or _ppm_white(image) > WHITE


def _grey_samples(image: Image.Image) -> np.ndarray:
    """Returns the values [H, W, 1] of a deep grey image, which Pillow reads at full depth."""
    samples, tags = np.asarray(image)[..., None], getattr(image, "tag_v2", {})
    bits = max(tags.get(BITSPERSAMPLE, (_DEEP_BITS,)))
    return _as_header_says(samples, bits, tags.get(PHOTOMETRIC_INTERPRETATION))


def _colour_samples(image: Image.Image, data: bytes) -> np.ndarray:
    """Returns the values [H, W, channels] of a deep colour PNG or PPM, of which Pillow keeps only 8 bits."""
    if image.format == "PNG":
        import imagecodecs

        return imagecodecs.png_decode(without_metadata(data)[0])
    start = image.tile[0].offset  # type: ignore[attr-defined]
    samples = np.frombuffer(data, ">u2", image.width * image.height * 3, start).reshape(image.height, image.width, 3)
    return np.rint(samples * (WHITE_16_BIT / _ppm_white(image))).clip(max=WHITE_16_BIT).astype(np.uint16)


def _read_tiff(data: bytes) -> Pixels:
    """Returns a TIFF's first page, upright. Pillow ignores parts of a deep TIFF's header, so tifffile reads it."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        planes, depth, height, width, interleaved = page.shaped
        channels = planes * interleaved
        if depth * height * width > _MAX_PIXELS:
            raise Image.DecompressionBombError
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or channels > _MAX_CHANNELS or depth > 1:
            raise ValueError(f"it is a TIFF that is neither grey nor RGB, with {channels * depth} values to a pixel")
        if not all(page.dataoffsets) or max(np.add(page.dataoffsets, page.databytecounts)) > len(data):
            raise ValueError("it is truncated")
        samples = np.moveaxis(page.asarray(squeeze=False, maxworkers=1), 0, -1).reshape(height, width, channels)
        if samples.dtype.kind not in "buif":
            raise ValueError(f"its pixels are {samples.dtype}")
        if channels % 2 == 0 and not set(page.extrasamples) & set(_OPACITIES):
            samples = samples[..., :-1]
        orientation = page.tags.valueof(ExifTags.Base.Orientation)
        samples = _as_header_says(samples, page.bitspersample, page.photometric)
    return _turn(_as_image(samples) if samples.dtype == np.uint8 else samples, orientation)


def _as_header_says(samples: np.ndarray, bits: int, photometric: int | None) -> np.ndarray:
    """Scales values of an odd depth, such as 12 bits, to their type's range, and inverts them if 0 means white."""
    if samples.dtype.kind in "bu" and bits < _DEEP_BITS:
        dtype = np.uint16 if bits > _BYTE_BITS else np.uint8
        samples = np.rint(samples * (np.iinfo(dtype).max / (2**bits - 1))).astype(dtype)
    if photometric == _WHITE_IS_ZERO:
        samples = samples.copy()
        grey = samples[..., 0]
        samples[..., 0] = 1 - grey if samples.dtype.kind == "f" else ~grey
    return samples


def _ppm_white(image: Image.Image) -> int:
    """Returns the maximum value in a binary PPM's header, or 255 for any other image."""
    tile = image.tile[0] if image.format == "PPM" else None  # type: ignore[attr-defined]
    return tile.args[-1] if tile and tile.codec_name == "ppm" else WHITE
