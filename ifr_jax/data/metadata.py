"""Edits an image file's bytes so that it decodes: removes its metadata, or restores a JPEG's end marker."""

import io
import re
from collections.abc import Iterator
from typing import Literal

from PIL import Image

JPEG_START, _PNG_START = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
_JPEG_END = b"\xff\xd9"

_EXIF_MARKER, _EXIF_START = b"\xff\xe1", b"Exif\0\0"
_NOTE_MARKERS = {bytes([0xFF, code]) for code in (*range(0xE0, 0xF0), 0xFE)}  # Applications' segments, and comments.
_COLOUR_NOTES = (b"JFIF\0", b"Adobe")  # These tell RGB from YCbCr,
_COLOUR_NOTE_LENGTH = 16  # if they are whole.
_SEGMENT_HEAD = 4  # A marker, and a length that counts itself.
_FILLERS = (b"\x00" * 16, b"\xaa" * 16, b"\xff\x00" * 16)  # The decoder reads up to 8 bytes ahead.
_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e](?=(.{6,12}))", re.DOTALL)
_COEFFICIENTS = 64

_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_CHUNK_HEAD, _CHUNK_TAIL = 8, 4  # A length and a name; a checksum.

_TIFF_ORDERS: dict[bytes, Literal["little", "big"]] = {b"II*\0": "little", b"MM\0*": "big"}
_TIFF_ENTRY = 12  # A tag's number and type, of two bytes each; then a count, and a value or its place.
_TIFF_NOTES = {*range(269, 273), 282, 283, 285, 296, 297, 305, 306, 315, 316, 700, *range(33000, 2**16)}
"""The numbers of the tags that only describe an image: names, dates, resolution, XMP and private tags."""

_EXIF_ITEM = re.compile(rb"(?<=infe.{8})Exif", re.DOTALL)  # In AVIF and HEIC, whose orientation is not in EXIF.


def without_metadata(data: bytes) -> tuple[bytes, bytes]:
    """Returns a JPEG, PNG, TIFF, AVIF or HEIC file without its metadata, and any EXIF block that was removed."""
    if data.startswith(JPEG_START):
        segments = list(_jpeg_segments(data))
        exif = (part[_SEGMENT_HEAD:] for part in segments if part.startswith(_EXIF_START, _SEGMENT_HEAD))
        return b"".join(part for part in segments if _affects_pixels(part)), next(exif, b"")
    if data.startswith(_PNG_START):
        chunks = list(_png_chunks(data))
        exif = (chunk[_CHUNK_HEAD:-_CHUNK_TAIL] for name, chunk in chunks if name == b"eXIf")
        return _PNG_START + b"".join(chunk for name, chunk in chunks if name in _PIXEL_CHUNKS), next(exif, b"")
    if order := _TIFF_ORDERS.get(data[:4]):
        return _without_tiff_notes(data, order), b""
    return _EXIF_ITEM.sub(b"none", data) if data.startswith(b"ftyp", 4) else data, b""


def without_orientation(data: bytes) -> bytes:
    """Drops a JPEG's EXIF and XMP segments, so that it is not turned upright: the benchmark's decoder ignores them."""
    if not data.startswith(JPEG_START):
        return data
    return b"".join(segment for segment in _jpeg_segments(data) if not segment.startswith(_EXIF_MARKER))


def with_end_marker(data: bytes) -> bytes:
    """Repairs a JPEG that lacks only its end marker, and raises an `OSError` for one that lacks pixels.

    The file is decoded with different filler bytes appended. If the pixels differ, some came from the filler.
    """
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        # A progressive JPEG is shown only at its end marker. Any other would then be filled with grey.
        end = _JPEG_END if image.info.get("progressive") else b""
        has_all_scans = _num_complete_coefficients(data) >= _COEFFICIENTS * len(image.getbands())
    ended = [data.removesuffix(_JPEG_END[:1]) + filler + end for filler in _FILLERS]
    if not has_all_scans or len({_pixels(candidate) for candidate in ended}) > 1:
        raise OSError("it is truncated")
    return ended[0]


def _affects_pixels(segment: bytes) -> bool:
    is_colour_note = segment.startswith(_COLOUR_NOTES, _SEGMENT_HEAD) and len(segment) >= _COLOUR_NOTE_LENGTH
    return is_colour_note or segment[:2] not in _NOTE_MARKERS


def _without_tiff_notes(data: bytes, order: Literal["little", "big"]) -> bytes:
    """Sets the type of the first page's descriptive tags to 0, which makes readers skip them."""
    directory, bare = int.from_bytes(data[4:8], order), bytearray(data)
    first, count = directory + 2, int.from_bytes(data[directory : directory + 2], order)
    for entry in range(first, first + count * _TIFF_ENTRY, _TIFF_ENTRY):
        if int.from_bytes(data[entry : entry + 2], order) in _TIFF_NOTES:
            bare[entry + 2 : entry + 4] = bytes(2)
    return bytes(bare)


def _jpeg_segments(data: bytes) -> Iterator[bytes]:
    """Yields the start marker, each segment before the first scan, and then all the rest."""
    yield JPEG_START
    start = len(JPEG_START)
    while data[start : start + 1] == b"\xff" and data[start + 1 : start + 2] not in b"\xda\xff":
        stop = start + 2 + int.from_bytes(data[start + 2 : start + _SEGMENT_HEAD], "big")
        yield data[start:stop]
        start = stop
    yield data[start:]


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields each chunk's name, and all its bytes."""
    start = len(_PNG_START)
    while (name := data[start + 4 : start + _CHUNK_HEAD]).isalpha():
        stop = start + _CHUNK_HEAD + int.from_bytes(data[start : start + 4], "big") + _CHUNK_TAIL
        yield name, data[start:stop]
        start = stop


def _pixels(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        return image.tobytes()


def _num_complete_coefficients(data: bytes) -> int:
    """Counts the DCT coefficients, over all colour components, that the JPEG's scans give to the last bit."""
    count = 0
    for header in _SCAN.findall(data):
        num_components = header[0]
        first, last, bits = header[1 + 2 * num_components :][:3].ljust(3, b"\xff")
        if bits & 0x0F == 0:
            count += num_components * (last - first + 1)
    return count
