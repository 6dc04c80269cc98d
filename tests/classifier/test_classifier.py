"""The classifier in Python: what it takes, what it returns and what it reports."""

import pickle
import shutil
import sys

import numpy as np
import pandas
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from ifr_jax import Classifier
from ifr_jax.classifier.calibration import calibrating_scale, folds
from ifr_jax.classifier.explaining import evidence
from ifr_jax.classifier.similarity import first_copies
from ifr_jax.data import images
from tests.drawings import bar, write_bars
from tests.samples import ROOT, encoded

FLAT, UPRIGHT = bar("flat"), bar("upright")
FOUR = [bar(kind, seed) for seed in (1, 2) for kind in ("flat", "upright")]


def test_two_classes_of_five_and_one_loose_file_give_a_class_name(classifier, tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "loose.jpg")
    assert classifier.predict(tmp_path / "loose.jpg").tolist() == ["upright"]
    assert classifier.classes_.tolist() == ["flat", "upright"]


@pytest.mark.parametrize(
    "pair", [(7, 42), ("b", "a"), (1, "1"), ((0, 1), None), (True, False), (0.5, -1.0), (b"a", "a")]
)
def test_labels_come_back_as_given(vit, pair, tmp_path):
    fitted = Classifier("ncc", vit).fit(FOUR, [*pair, *pair])
    assert repr(fitted.predict([FLAT, UPRIGHT]).tolist()) == repr(list(pair))
    fitted.save(tmp_path / "model")
    assert repr(Classifier.load(tmp_path / "model").classes_) == repr(fitted.classes_)


def test_one_query_alone_or_among_50_gets_the_same_probabilities(classifier):
    crowd = np.random.default_rng(0).integers(0, 256, (50, 64, 96), np.uint8)
    crowd[37] = FLAT
    np.testing.assert_allclose(classifier.predict_proba(crowd)[37], classifier.predict_proba([FLAT])[0], atol=1e-6)
    assert classifier.predict_proba([]).shape == (0, 2)


def test_arrays_and_pil_images_of_every_kind_agree(classifier):
    colour = np.dstack([FLAT] * 3)
    forms = [FLAT[..., None], colour, colour / 255, FLAT > 0, FLAT.astype(np.uint16) * 257, FLAT.astype(int)]
    forms += [Image.fromarray(FLAT.astype(np.int32))]
    forms += [np.dstack([0 * colour, 255 - FLAT]), Image.fromarray(FLAT), Image.fromarray(colour).convert("CMYK")]
    np.testing.assert_allclose(
        classifier.predict_proba(forms), classifier.predict_proba([FLAT] * len(forms)), atol=1e-6
    )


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


def test_it_works_with_scikit_learn(classifier, bars):
    paths = sorted(bars.glob("*/*"))
    assert cross_val_score(classifier, paths, [path.parent.name for path in paths], cv=2).tolist() == [1, 1]
    assert classifier.score(bars) == 1
    assert classifier.score([FLAT, FLAT], ["flat", "upright"], sample_weight=[3, 1]) == 0.75
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(classifier)).predict_proba([FLAT]), classifier.predict_proba([FLAT])
    )
    with pytest.raises(NotFittedError):
        clone(classifier).set_params(seed=1).predict([FLAT])


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (FOUR, None, "have no labels"),
        (FOUR, [0, 1, 0], "4 images and 3 labels"),
        ([FLAT, FLAT], [0, 0], "One class needs 2 images or more that differ"),
        ([], [], "needs images"),
        (FOUR, [0, 1, np.nan, 1], "NaN"),
        (FOUR, [[0, 1], [1, 0], [0, 1], [1, 0]], "one-hot rows"),
        (FOUR, np.eye(2)[[0, 1, 0, 1]], "one-hot rows"),
        (FOUR, [{0}, {1}, {0}, {1}], "hashable"),
        (FOUR, [0.31, 0.72, 0.5, 0.18], "Unknown label type: continuous"),
        (FOUR, "abab", "as a list"),
        (FOUR, dict.fromkeys("abcd"), "as a list"),
        (FOUR, pandas.Series(["a", "b", None, "b"], dtype=object), "missing"),
        (FOUR, [0, 1, pandas.NA, 1], "missing"),
        (np.zeros((8, 8, 3), np.uint8), [0, 1], "looks like one image"),
        (np.zeros((2, 3, 8, 8), np.uint8), [0, 1], "1, 3 or 4 channels"),
        (np.zeros((2, 64)), [0, 1], r"shape \(64,\)"),
        ([FLAT * 1.0, FLAT], [0, 1], "number 0 has float64 values from 0 to 255"),
        ([FLAT, "missing.png"], [0, 1], "Cannot read missing.png"),
    ],
)
def test_bad_input_is_refused(vit, images, labels, message):
    with pytest.raises(ValueError, match=message):
        Classifier(backbone=vit).fit(images, labels)


def test_the_report_finds_a_wrong_label_and_a_copy(vit, tmp_path):
    root = write_bars(tmp_path / "bars", shots=12)
    shutil.move(root / "flat/3.png", root / "upright/stray.png")
    Image.open(root / "flat/0.png").resize((192, 128)).save(root / "flat/copy.jpg", quality=90)
    report = Classifier(backbone=vit).fit(root).report_
    assert (report.num_held_out, report.accuracy, report.confusions) == (25, 24 / 25, [("upright", "flat", 1)])
    assert [suspect[:3] for suspect in report.suspects] == [(str(root / "upright/stray.png"), "upright", "flat")]
    assert report.duplicates == [[str(root / "flat/0.png"), str(root / "flat/copy.jpg")]]
    assert "96.0% of 25 images" in str(report)


def test_parts_under_a_fixed_camera_are_not_copies():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 4)
    parts = 100 * (np.hypot(*np.ogrid[-32:32, -32:32]) < 25)[..., None] + rng.integers(50, 53, (8, 64, 64, 3))
    for image in range(4, 8):
        parts[image, 4 * image, 28:36] -= 30
    parts[3], parts[7] = parts[1], parts[6] + 1
    assert first_copies(parts.astype(np.uint8), labels).tolist() == [0, 1, 2, 1, 4, 5, 6, 6]


def test_the_report_names_the_classes_and_the_odd_ones(vit):
    report = str(Classifier("ncc", vit).fit([*FOUR, FLAT], ["flat", "upright"] * 2 + ["Flat"]).report_)
    assert "5 images of 3 classes: Flat (1), flat (2), upright (2)" in report
    assert "only one image:\n  Flat\n" in report and "spelled alike:\n  'Flat' and 'flat'" in report


def test_numbered_folders_score_against_integer_labels(vit, tmp_path):
    assert Classifier("ncc", vit).fit(FOUR, [0, 1, 0, 1]).score(write_bars(tmp_path / "bars", 1, names="01")) == 1


def test_one_shot_works_and_says_what_it_cannot_know(vit):
    fitted = Classifier("ncc", vit).fit(FOUR[:2], ["flat", "upright"])
    assert fitted.predict([UPRIGHT]).tolist() == ["upright"]
    assert fitted.report_.accuracy is None and "not calibrated" in str(fitted.report_)


def test_folds_keep_copies_together_and_never_empty_a_class():
    labels, copies = np.array([0, 0, 0, 1, 1, 2, 3, 3]), np.array([0, 0, 2, 3, 3, 5, 6, 7])
    assert [
        (fold[0] == fold[1] != fold[2], *fold[3:6], fold[6] != fold[7])
        for fold in [folds(labels, copies, np.eye(8), 0)]
    ] == [(True, -1, -1, -1, True)]


def test_calibration_recovers_the_true_scale_and_is_never_certain():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 5))
    assert calibrating_scale(logits, (3 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)) == pytest.approx(
        3, 0.1
    )
    assert 1 / (1 + np.exp(-calibrating_scale(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4)))) == pytest.approx(0.9, 1e-3)


def test_the_evidence_lies_on_what_tells_the_classes_apart(vit):
    def marked(left, seed):
        pixels = np.random.default_rng(seed).integers(230, 256, (32, 32), np.uint8)
        pixels[20:28, np.s_[4:12] if left else np.s_[20:28]] = 0
        return pixels

    model = Classifier(backbone=vit).fit([marked(k % 2, k) for k in range(6)], [0, 1] * 3).model_
    found = evidence(model, Image.fromarray(marked(True, 9)).convert("RGB"), label=1)
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert 20 <= row < 28 and 4 <= column < 12


def test_score_reads_the_test_split(classifier, tmp_path):
    write_bars(tmp_path / "data/train", shots=2)
    write_bars(tmp_path / "data/test", shots=2, names=("upright", "flat"))
    assert classifier.score(tmp_path / "data") == 0
