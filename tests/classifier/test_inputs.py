"""The images that a classifier takes. Each is answered from its own pixels, or refused."""

import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageSequence

from ifr_jax import Classifier
from ifr_jax.data import images
from tests.drawings import bar
from tests.samples import ROOT, encoded

KINDS = ["flat", "upright", "upright", "flat", "upright", "flat"]


def frames():
    first, *rest = (Image.fromarray(bar(kind, seed)) for seed, kind in enumerate(KINDS))
    return ImageSequence.Iterator(Image.open(io.BytesIO(encoded(first, "TIFF", save_all=True, append_images=rest))))


def camera():
    buffer = np.empty_like(bar("flat"))
    for seed, kind in enumerate(KINDS):
        buffer[:] = bar(kind, seed)
        yield buffer


FLAT, UPRIGHT = bar("flat"), bar("upright")


def forms_of(pixels):
    clean, exif = Image.fromarray(pixels).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    return {
        "rotated.jpg": encoded(clean.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif),
        "gray.png": encoded(clean.convert("L")),
        "palette.png": encoded(clean.quantize(2)),
        "1-bit.png": encoded(clean.convert("1")),
        "cmyk.jpg": encoded(clean.convert("CMYK"), "JPEG"),
        "16-bit.png": encoded(Image.fromarray(pixels.astype(np.uint16) * 257)),
        "transparent.png": encoded(Image.fromarray(np.dstack([0 * pixels] * 3 + [255 - pixels]))),
        **{f"UPPER.{kind}": encoded(clean, kind) for kind in ("WEBP", "TIFF", "BMP", "GIF")},
        "wrong.jpg": encoded(clean),
        "wrong.dat": encoded(clean, "JPEG"),
        "no extension, é 猫": encoded(clean),
    }


def test_an_iterator_may_reuse_its_object(classifier, vit):
    for stream in (frames, camera):
        assert classifier.predict(stream()).tolist() == KINDS
        assert Classifier("ncc", vit).fit(stream(), KINDS).predict([bar("flat"), bar("upright")]).tolist() == KINDS[:2]


def test_a_list_that_holds_one_film_again_and_again_is_refused(classifier):
    with pytest.raises(ValueError, match="number 1 is the same object as the one before"):
        classifier.predict(list(frames()))


def test_an_image_whose_file_was_closed_is_named(classifier, bars):
    with Image.open(bars / "flat/0.png") as image:
        pass
    with pytest.raises(ValueError, match=r"number 0 .its file was closed"):
        classifier.predict([image])


def test_a_large_jpeg_is_decoded_once_and_small(vit, tmp_path, monkeypatch):
    sizes, in_rgb = [], images.in_rgb
    monkeypatch.setattr(images, "in_rgb", lambda image: sizes.append(image.size) or in_rgb(image))
    for kind in KINDS[:2]:
        Image.fromarray(bar(kind)).resize((2400, 1600), 0).save(tmp_path / f"{kind}.jpg")
    fitted = Classifier("ncc", vit).fit(sorted(tmp_path.glob("*.jpg")), KINDS[:2])
    assert fitted.predict(tmp_path / "upright.jpg").tolist() == ["upright"]
    assert sizes == [(300, 200)] * 3


def test_arrays_and_pil_images_of_every_kind_agree(classifier):
    colour = np.dstack([FLAT] * 3)
    forms = [FLAT[..., None], colour, colour / 255, FLAT > 0, FLAT.astype(np.uint16) * 257, FLAT.astype(int)]
    forms += [Image.fromarray(FLAT.astype(np.int32))]
    forms += [np.dstack([0 * colour, 255 - FLAT]), Image.fromarray(FLAT), Image.fromarray(colour).convert("CMYK")]
    np.testing.assert_allclose(
        classifier.predict_proba(forms), classifier.predict_proba([FLAT] * len(forms)), atol=1e-6
    )


@pytest.mark.parametrize("kind", ["flat", "upright"])
def test_each_form_of_file_gets_its_clean_copys_label(classifier, tmp_path, kind):
    files = forms_of(bar(kind))
    if kind == "flat":
        files["rotated.HEIC"] = (ROOT / "tests/stored/bar.heic").read_bytes()
        files["50 megapixels.jpg"] = encoded(Image.fromarray(FLAT).resize((8700, 5800), 0), "JPEG")
    junk = [".DS_Store", "Thumbs.db", "._a.png", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", "BMW notes.txt"]
    for name, data in (files | dict.fromkeys(junk, b"BMW, not an image")).items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "in" / name).write_bytes(data)
    (tmp_path / "in/link.png").symlink_to("gray.png")
    (tmp_path / "in/loop").symlink_to(".")
    found = classifier.predict_proba(tmp_path / "in")
    np.testing.assert_allclose(found, classifier.predict_proba([bar(kind)] * (len(files) + 1)), atol=0.02)
    assert set(classifier.classes_[found.argmax(axis=1)]) == {kind}


def test_a_white_drawing_on_nothing_does_not_vanish():
    drawing = Image.fromarray(np.dstack([np.full_like(FLAT, 255)] * 3 + [255 - FLAT]))
    np.testing.assert_array_equal(np.asarray(images.decode(encoded(drawing), ""))[..., 0], 255 - FLAT)


def test_heic_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(ValueError, match=r"a.heic .*ifr_jax\[heic\]"):
        images.decode((ROOT / "tests/stored/bar.heic").read_bytes(), "a.heic")
