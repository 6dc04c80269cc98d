"""The samples [H, W, channels] of an image of more than 8 bits, as its header means them.

Pillow keeps only 8 bits of a colour image, and ignores part of a deep TIFF's header, so other libraries read those.
"""

import io
import logging

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from ifr_jax.data.levels import WHITE, WHITE_16_BIT
from ifr_jax.data.metadata import without_metadata

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

MAX_PIXELS = 80_000_000

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # TIFF's photometric interpretations.
_SIGNED = 2  # TIFF's sample format.
_OPACITIES = (1, 2)  # TIFF's kinds of extra sample that are not data.
_MAX_CHANNELS = 4
_BYTE_BITS, _DEEP_BITS = 8, 16
_PNG_BITS_AT = 24

_log = logging.getLogger(__name__)


def is_deep_grey(image: Image.Image) -> bool:
    """Tells whether Pillow holds more than 8 bits of each pixel."""
    return image.mode.startswith(("I", "F"))


def is_deep(image: Image.Image, data: bytes) -> bool:
    """Tells whether a file that is open, but not loaded, has more than a byte's range."""
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        is_wide = max(tags.get(BITSPERSAMPLE, (1,))) > _BYTE_BITS or _SIGNED in tags.get(SAMPLEFORMAT, ())
        return is_wide and image.mode != "CMYK"
    if image.format == "PNG":
        return data[_PNG_BITS_AT] > _BYTE_BITS
    return is_deep_grey(image) or _ppm_white(image) > WHITE


def grey_samples(image: Image.Image) -> np.ndarray:
    """Returns those of an image that Pillow holds whole."""
    samples, tags = np.asarray(image)[..., None], getattr(image, "tag_v2", {})
    bits = max(tags.get(BITSPERSAMPLE, (_DEEP_BITS,)))
    return _as_header_says(samples, bits, tags.get(PHOTOMETRIC_INTERPRETATION))


def raw_grey_samples(image: Image.Image, location: str) -> np.ndarray:
    """Returns the same without regard to the header, and warns if that differs."""
    samples = np.asarray(image)[..., None]
    if image.format == "TIFF" and not np.array_equal(samples, grey_samples(image)):
        _log.warning(
            "Image %s is read as a negative or too dark, as the earlier version that made this classifier or run read "
            "such TIFFs. Make it again to have them read as their headers say.",
            location,
        )
    return samples


def colour_samples(image: Image.Image, data: bytes) -> np.ndarray:
    """Returns those of a PNG or a PPM."""
    if image.format == "PNG":
        import imagecodecs

        return imagecodecs.png_decode(without_metadata(data).data)
    start = image.tile[0].offset  # type: ignore[attr-defined]
    samples = np.frombuffer(data, ">u2", image.width * image.height * 3, start).reshape(image.height, image.width, 3)
    return np.rint(samples * (WHITE_16_BIT / _ppm_white(image))).clip(max=WHITE_16_BIT).astype(np.uint16)


def tiff_samples(data: bytes) -> tuple[np.ndarray, object]:
    """Returns those of a TIFF's first page, of any depth, and its orientation."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        planes, depth, height, width, interleaved = page.shaped
        channels = planes * interleaved
        if depth * height * width > MAX_PIXELS:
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
        return _as_header_says(samples, page.bitspersample, page.photometric), orientation


def _as_header_says(samples: np.ndarray, bits: int, photometric: int | None) -> np.ndarray:
    """Widens samples that declare fewer bits than their type has, and undoes a negative."""
    if samples.dtype.kind in "bu" and bits < _DEEP_BITS:
        dtype = np.uint16 if bits > _BYTE_BITS else np.uint8
        samples = np.rint(samples * (np.iinfo(dtype).max / (2**bits - 1))).astype(dtype)
    if photometric == _WHITE_IS_ZERO:
        samples = samples.copy()
        grey = samples[..., 0]
        samples[..., 0] = 1 - grey if samples.dtype.kind == "f" else ~grey
    return samples


def _ppm_white(image: Image.Image) -> int:
    """Returns the largest value that a binary PPM declares. Pillow's own decoder for those keeps it."""
    tile = image.tile[0] if image.format == "PPM" else None  # type: ignore[attr-defined]
    return tile.args[-1] if tile and tile.codec_name == "ppm" else WHITE
