"""Tells a JPEG that lacks only its end marker from one that lacks pixels."""

import io
import re

from PIL import Image

from ifr_jax.data.metadata import JPEG_SCAN

_END = b"\xff\xd9"
_FILLERS = (b"\x00" * 16, b"\xaa" * 16, b"\xff\x00" * 16)  # The decoder reads up to 8 bytes ahead.
_SCAN = re.compile(JPEG_SCAN + rb"\0[\x08\x0a\x0c\x0e](?=(.{6,12}))", re.DOTALL)
_COEFFICIENTS = 64


def with_ending(data: bytes) -> bytes:
    """Returns a JPEG without metadata so that it decodes, or raises an `OSError` if part of its picture is missing.

    The decoder would make up what is missing from the bytes that follow. So nothing is, if those make no difference.
    """
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        # A progressive JPEG is shown only at its end marker. Any other would then be filled with grey.
        end = _END if image.info.get("progressive") else b""
        has_all_scans = _num_finished(data) >= _COEFFICIENTS * len(image.getbands())
    ended = [data.removesuffix(_END[:1]) + filler + end for filler in _FILLERS]
    if not has_all_scans or len({_pixels(candidate) for candidate in ended}) > 1:
        raise OSError("it is truncated")
    return ended[0]


def _pixels(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        return image.tobytes()


def _num_finished(data: bytes) -> int:
    """Counts the coefficients, over all components, whose last bit some scan holds."""
    count = 0
    for header in _SCAN.findall(data):
        num_components = header[0]
        first, last, bits = header[1 + 2 * num_components :][:3].ljust(3, b"\xff")
        if bits & 0x0F == 0:
            count += num_components * (last - first + 1)
    return count
