"""What `fit` reports."""

import shutil

import pytest
import scipy.special
import scipy.stats
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.classifier.report import wilson_interval
from tests.drawings import bar, write_bars

FLAT, UPRIGHT = bar("flat"), bar("upright")
FOUR = [bar(kind, seed) for seed in (1, 2) for kind in ("flat", "upright")]


def test_the_report_finds_a_wrong_label_and_a_copy(vit, tmp_path):
    root = write_bars(tmp_path / "bars", shots=12)
    shutil.move(root / "flat/3.png", root / "upright/stray.png")
    Image.open(root / "flat/0.png").resize((192, 128)).save(root / "flat/copy.jpg", quality=90)
    report = Classifier(backbone=vit).fit(root).report_
    assert (report.num_held_out, report.accuracy, report.confusions) == (25, 24 / 25, [("upright", "flat", 1)])
    assert [suspect[:3] for suspect in report.suspects] == [(str(root / "upright/stray.png"), "upright", "flat")]
    assert report.duplicates == [[str(root / "flat/0.png"), str(root / "flat/copy.jpg")]]
    assert "96.0% of 25 images" in str(report)


def test_the_report_names_the_classes_and_the_odd_ones(vit):
    report = str(Classifier("ncc", vit).fit([*FOUR, FLAT], ["flat", "upright"] * 2 + ["flat."]).report_)
    assert "5 images of 3 classes: flat (2), flat. (1), upright (2)" in report
    assert "only one image:\n  flat.\n" in report and "spelled alike:\n  'flat' and 'flat.'" in report


def test_one_shot_works_and_says_what_it_cannot_know(vit):
    fitted = Classifier("ncc", vit).fit(FOUR[:2], ["flat", "upright"])
    assert fitted.predict([UPRIGHT]).tolist() == ["upright"]
    assert fitted.report_.accuracy is None and "not calibrated" in str(fitted.report_)


@pytest.mark.parametrize(("right", "size"), [(0, 1), (20, 30), (500, 500)])
def test_the_interval_is_wilsons(right, size):
    expected = scipy.stats.binomtest(right, size).proportion_ci(method="wilson")
    assert wilson_interval(right / size, size) == pytest.approx(tuple(expected))
