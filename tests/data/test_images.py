import numpy as np
import pytest
from PIL import Image

from ifr_jax.data.images import decode
from tests.samples import encoded

STROKES = np.random.default_rng(0).random((6, 9)) < 0.5
GRAY = np.where(STROKES, 0, 255).astype(np.uint8)
CLEAN = Image.fromarray(GRAY).convert("RGB")


def rotated_with_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


FORMS = {
    "1-bit": encoded(CLEAN.convert("1")),
    "gray": encoded(CLEAN.convert("L")),
    "palette": encoded(CLEAN.quantize(2)),
    "cmyk": encoded(CLEAN.convert("CMYK"), "TIFF"),
    "transparent": encoded(Image.fromarray(np.dstack([0 * GRAY] * 3 + [255 - GRAY]))),
    "exif": rotated_with_exif(),
    "webp": encoded(CLEAN, "WEBP", lossless=True),
    **{kind: encoded(CLEAN, kind) for kind in ("BMP", "GIF", "PPM", "TIFF")},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_pixels(form):
    np.testing.assert_array_equal(decode(FORMS[form], form), CLEAN)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_gray_is_scaled_not_clipped(kind):
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    np.testing.assert_array_equal(np.asarray(decode(encoded(Image.fromarray(levels * 257), kind), ""))[..., 0], levels)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is none of JPEG"),
        (b"<html>404</html>", "it is none of JPEG"),
        (encoded(Image.effect_noise((64, 64), 50), "JPEG")[:900], "truncated"),
        (b"P5 9000 9000 255 ", "more than 80,000,000 pixels"),
        (b"P5 10000 10000 255 ", "more than 80,000,000 pixels"),
        (b"P5 90000 90000 255 ", "more than 80,000,000 pixels"),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_file_is_refused_by_name(data, message):
    with pytest.raises(ValueError, match=f"cat/7.png .*{message}"):
        decode(data, "cat/7.png")
