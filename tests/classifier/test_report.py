"""What `fit` reports."""

import shutil

import numpy as np
import pytest
import scipy.special
import scipy.stats
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.classifier.predicting import Answer
from ifr_jax.classifier.report import Outcomes, Outlook, Report, wilson_interval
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
    assert fitted.report_.accuracy is None and fitted.estimate_ is None
    assert "accuracy is unknown. To learn it, label other examples" in str(fitted.report_)


@pytest.mark.parametrize(("right", "size"), [(0, 1), (20, 30), (500, 500)])
def test_the_interval_is_wilsons(right, size):
    expected = scipy.stats.binomtest(right, size).proportion_ci(method="wilson")
    assert wilson_interval(right / size, size) == pytest.approx(tuple(expected))


def report_of(accuracy, **facts):
    sizes = dict.fromkeys("abcd", 10)
    return Report(sizes, 40, accuracy, recalls=dict.fromkeys(sizes, accuracy), **{"num_folds": 5} | facts)


def test_the_smoothed_accuracy_is_nearer_the_truth_than_a_count_is():
    truth, errors = scipy.stats.norm.cdf(0.8), []
    for margins in np.random.default_rng(0).normal(0.8, 1, (300, 30)):
        probabilities = scipy.special.softmax(np.stack([margins, 0 * margins], axis=1), axis=1)
        outcomes = Outcomes("ab", [], np.zeros(30, int), probabilities, None)
        errors.append([outcomes.smoothed_accuracy - truth, outcomes.is_right.mean() - truth])
    smoothed, counted = np.abs(errors).mean(axis=0)
    assert smoothed < 0.9 * counted and abs(np.mean(errors, axis=0)[0]) < 0.01
    assert report_of(0.8, smoothed_accuracy=0.7).estimate.accuracy < report_of(0.8).estimate.accuracy


def test_the_estimate_allows_for_more_images_for_fewer_sittings_and_for_a_new_one():
    plain, clustered, exposed = (
        report_of(0.8, **facts).estimate for facts in ({}, {"num_sittings": 12}, {"exposure": 1.0})
    )
    assert plain.accuracy == pytest.approx(0.822, abs=1e-3) and plain.low == wilson_interval(0.8, 40)[0]
    assert clustered.low < plain.low - 0.1 and clustered.high > plain.high
    assert exposed.accuracy < 0.75 and 0.25 < exposed.low < 0.35
    assert report_of(0.25).estimate.accuracy == 0.25
    assert report_of(0.8).advice is None and "--group-by" in report_of(0.8, exposure=1.0).advice


def test_a_useless_classifier_is_called_so_in_the_first_line():
    first = str(report_of(0.3)).splitlines()[0]
    assert "useless" in first and "chance is 25%" in first and "--backbone best" in first
    assert "useless" not in str(report_of(0.4))


@pytest.mark.parametrize(("num_strange", "is_told"), [(3, False), (15, True)])
def test_the_outlook_gives_the_mean_confidence_and_tells_of_many_strangers(classifier, num_strange, is_told):
    outlook = Outlook()
    for image in range(40):
        outlook = outlook.after(Answer(np.log([0.9, 0.1] if image % 2 else [0.3, 0.7]), None, image >= num_strange))
    implied, *rest = outlook.sentences(classifier.model_)
    assert "about 80%" in implied
    assert [sentence.startswith("15 of 40 images are unlike") for sentence in rest] == [True] * is_told
