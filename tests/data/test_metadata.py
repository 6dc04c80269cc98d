"""Whatever is said about a sound image's pixels, they are read; and missing pixels are never made up."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from ifr_jax.data.images import check_header, decode
from ifr_jax.errors import InputError
from tests.samples import encoded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the metadata.

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)).resize((56, 40))
JPEG, PNG = encoded(PHOTO, "JPEG"), encoded(PHOTO)
ORIENTATION, SHORT, TEXT = 0x0112, 3, 2


def exif_of(*entries):
    """Each entry is a tag, a type, a count and four bytes."""
    return (
        b"II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(struct.pack("<HHI4s", *e) for e in entries) + bytes(4)
    )


def turned(code):
    return ORIENTATION, SHORT, 1, bytes([code, 0, 0, 0])


def segment(code, content):
    return bytes([0xFF, code]) + struct.pack(">H", len(content) + 2) + content


def jpeg_with(*segments, data=JPEG):
    return data[:2] + b"".join(segments) + data[2:]


def chunk(name, content, checksum=None):
    checksum = zlib.crc32(name + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum)


def png_with(extra, at=33):
    return PNG[:at] + extra + PNG[at:]


def assert_same(data, expected):
    check_header(data, "")
    np.testing.assert_array_equal(decode(data, ""), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("code", range(1, 9))
def test_each_orientation_is_as_pillow_shows_it(kind, code, tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION] = code
    PHOTO.save(path := tmp_path / "image", kind, exif=exif)
    with Image.open(path) as image:
        assert_same(path.read_bytes(), ImageOps.exif_transpose(image))


def test_a_mistyped_tag_leaves_the_image_upright():
    resolution_as_text = (0x011A, TEXT, 3, b"72\0\0")
    data = jpeg_with(segment(0xE1, b"Exif\0\0" + exif_of(turned(6), resolution_as_text)))
    assert_same(data, decode(JPEG, "").transpose(Image.Transpose.ROTATE_270))


ODD = {
    "EXIF is text": jpeg_with(segment(0xE1, b"Exif\0\0this is not a TIFF header")),
    "orientation is text": jpeg_with(segment(0xE1, b"Exif\0\0" + exif_of((ORIENTATION, TEXT, 3, b"up\0\0")))),
    "short JFIF": jpeg_with(segment(0xE0, b"JFIF\0")),
    "short Adobe": jpeg_with(segment(0xEE, b"Adobe")),
    "short profile": jpeg_with(segment(0xE2, b"ICC_PROFILE\0")),
    "short Photoshop": jpeg_with(segment(0xED, b"Photoshop 3.0\08BIM\4\4")),
    "several pictures": jpeg_with(segment(0xE2, b"MPF\0" + exif_of((0xB001, 4, 1, b"\2\0\0\0")))),
    "PNG's EXIF is text": png_with(chunk(b"eXIf", b"text")),
    "huge text": png_with(chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(3_000_000)))),
    "huge text at the end": png_with(chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(3_000_000))), at=-12),
    "huge profile": png_with(chunk(b"iCCP", b"key\0\0" + zlib.compress(bytes(3_000_000)))),
    "wrong checksum": png_with(chunk(b"tEXt", b"key\0value", checksum=1)),
    "short resolution": png_with(chunk(b"pHYs", b"\0")),
    "no last chunk": PNG[:-12],
}


@pytest.mark.parametrize("name", ODD)
def test_no_metadata_stops_an_image(name):
    assert_same(ODD[name], PHOTO if ODD[name].startswith(PNG[:4]) else decode(JPEG, ""))


@pytest.mark.parametrize("mode", ["RGB", "P", "CMYK", "YCbCr"])
def test_a_mistyped_note_does_not_stop_a_tiff(mode):
    data = encoded(PHOTO.convert(mode), "TIFF", tiffinfo={700: b"ab"})
    as_bytes, as_number = (struct.pack("<HHI", 700, kind, count) for kind, count in ((1, 2), (SHORT, 1)))
    assert as_bytes in data
    assert_same(data.replace(as_bytes, as_number), decode(data, ""))


def test_exif_that_is_text_does_not_stop_an_avif():
    data = encoded(PHOTO, "AVIF", exif=exif_of((0x010F, TEXT, 4, b"cam\0")))
    assert b"II*\0" in data
    assert_same(data.replace(b"II*\0", b"text"), decode(data, ""))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_at_most_turns_an_image(kind):
    rng, clean = np.random.default_rng(0), decode(encoded(PHOTO, kind), "")
    turns = {clean.tobytes(), *(clean.transpose(turn).tobytes() for turn in Image.Transpose)}
    sound = exif_of(turned(6), (0x011A, 5, 1, b"\x08\0\0\0"), (0x0128, SHORT, 1, b"\2\0\0\0"), (0x8769, 4, 1, b"\x08"))
    for _ in range(100):
        exif = np.frombuffer(sound, np.uint8).copy()
        exif[rng.integers(len(exif), size=3)] = rng.integers(0, 14, 3)
        assert decode(encoded(PHOTO, kind, exif=b"Exif\0\0" + exif.tobytes()), "").tobytes() in turns


def test_odd_metadata_does_not_let_a_huge_image_through():
    start = JPEG.index(b"\xff\xc0") + 5
    huge = JPEG[:start] + struct.pack(">HH", 9000, 9000) + JPEG[start + 4 :]
    with pytest.raises(InputError, match="more than 80,000,000 pixels"):
        decode(jpeg_with(segment(0xE0, b"JFIF\0"), data=huge), "")


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"subsampling": 0}], ids=str
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(mode, options):
    data = encoded(PHOTO.convert(mode), "JPEG", **options)
    whole = decode(data, "")
    for lost in (1, 2):
        assert_same(data[:-lost], whole)
    scans = [start for start in range(len(data)) if data.startswith(b"\xff\xda", start)]
    for length in (*range(0, len(data), 23), *scans, *range(len(data) - 12, len(data))):
        try:
            np.testing.assert_array_equal(decode(data[:length], ""), whole)
        except InputError:
            assert length < len(data) - 2


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM"])
def test_a_file_that_lacks_pixels_is_refused(kind):
    data = encoded(PHOTO, kind)
    with pytest.raises(InputError, match="Cannot read image cut"):
        decode(data[: len(data) * 9 // 10], "cut")


def test_only_a_large_jpeg_is_drafted_and_only_on_request():
    large, small = (encoded(PHOTO.resize(size, 0), "JPEG") for size in ((2000, 1200), (1600, 1200)))
    assert decode(large, "").size == (2000, 1200)
    assert decode(large, "", min_side=256).size == (500, 300)
    assert decode(small, "", min_side=256).size == (1600, 1200)
