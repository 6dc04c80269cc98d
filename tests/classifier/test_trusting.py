"""What tells whether to trust a classifier: its scores on other images, and familiarity."""

import csv
import io
import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.classifier.calibration import calibrating_scale
from ifr_jax.classifier.report import wilson_interval
from ifr_jax.classifier.similarity import Familiarity
from ifr_jax.cli.main import main
from tests.drawings import bar, write_bars

NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8) * np.uint8([1, 0, 0])


@pytest.mark.parametrize("size", [8, 40])
def test_about_the_asked_share_of_known_images_is_refused(size):
    rng, shares = np.random.default_rng(0), []
    for _ in range(60):
        labelled, known = np.split(rng.normal(1, 1, (size + 100, 32)), [size])
        shares.append(np.mean(Familiarity.fit(labelled, np.arange(size))(jnp.asarray(known)) < 0.05))
    assert 0.025 < np.mean(shares) < 0.09


def test_familiarity_falls_with_distance_and_copies_do_not_narrow_it():
    labelled = np.random.default_rng(0).normal(1, 1, (10, 32))
    once, twice = (Familiarity.fit(np.tile(labelled, (n, 1)), np.tile(np.arange(10), n)) for n in (1, 2))
    values = once.at(jnp.linspace(0, 1, 50))
    assert values[0] == pytest.approx(1) and np.all(np.diff(values) < 0) and 0 < values[-1] < 1e-3
    assert abs(twice.distances[-1] - once.distances[-1]) < 1e-4


def test_one_class_is_enough_to_refuse_strangers(vit, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts/good").mkdir(parents=True)
    for seed in range(8):
        Image.fromarray(bar("flat", seed)).save(f"parts/good/{seed}.png")
    Image.fromarray(NOISE).save("odd.png")
    fitted = Classifier(backbone=vit).fit("parts")
    assert fitted.report_.accuracy is None and "With one class" in str(fitted.report_)
    fitted.save("model")
    command = ["predict", "model", "parts/good/3.png", "odd.png", "--reject", "0.05"]
    assert main(command) == 0
    good, odd = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (good["label"], good["probability"], odd["label"]) == ("good", "1.0", "")
    assert float(odd["familiarity"]) == pytest.approx(fitted.score_samples(["odd.png"]).item(), rel=1e-2)
    assert main([*command, "--format=jsonl"]) == 0
    assert [json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()] == ["good", None]


def test_the_other_answers_agree_with_the_probabilities(classifier):
    images = [bar("flat", 77), bar("upright", 78)] * 3
    probabilities = classifier.predict_proba(images)
    np.testing.assert_allclose(scipy.special.expit(classifier.decision_function(images)), probabilities[:, 1])
    first = classifier.model_.paths[0]
    np.testing.assert_allclose(classifier.transform([first])[0], classifier.model_.gallery.vectors[0], atol=1e-5)
    assert classifier.score_samples([first]).item() == pytest.approx(1, abs=0.01)
    assert (classifier.score_samples([]).shape, classifier.transform([]).shape[0]) == ((0,), 0)


def test_score_names_what_went_wrong(saved, tmp_path, capsys):
    for label, kind, seeds in [("flat", "flat", range(50, 56)), ("upright", "flat", [60, 61]), ("odd", "flat", [62])]:
        (tmp_path / "new" / label).mkdir(parents=True)
        for seed in seeds:
            Image.fromarray(bar(kind, seed)).save(tmp_path / "new" / label / f"{seed}.png")
    assert main(["score", str(saved), str(tmp_path / "new"), "--report", str(tmp_path / "page.html")]) == 0
    out, err = capsys.readouterr()
    assert "Accuracy: 66.7% of 9 images" in out and "counts alike: 33.3%" in out
    assert "never predicted:\n  upright\n" in out and "upright: 0% of 2" in out and "flat: 100% of 6" in out
    assert all(name in out for name in ("upright/60.png", "upright/61.png", "odd/62.png"))
    assert "has no label 'odd'" in err and "61.png" in (tmp_path / "page.html").read_text()


def test_score_warns_of_images_that_were_fitted_to_and_keeps_a_users_file(saved, bars, tmp_path, capsys):
    assert main(["score", str(saved), str(bars)]) == 0
    assert "fitted to 10 of these 10 images" in capsys.readouterr().err
    (tmp_path / "mine.html").write_text("mine")
    assert main(["score", str(saved), str(bars), "--report", str(tmp_path / "mine.html")]) == 2
    assert (tmp_path / "mine.html").read_text() == "mine"


def test_add_writes_a_page_and_says_what_its_estimate_cannot_know(saved, tmp_path, capsys):
    more, page = write_bars(tmp_path / "more", 1), tmp_path / "page.html"
    assert main(["add", str(saved), str(more), "--output", str(tmp_path / "model"), "--report", str(page)]) == 0
    assert "cannot know" in capsys.readouterr().out and "cannot know" in page.read_text()


def test_a_large_class_does_not_decide_the_calibration():
    logits, labels = np.eye(2)[[0] * 100 + [0, 0, 1, 1]], np.repeat([0, 1], [100, 4])
    assert scipy.special.expit(calibrating_scale(logits, labels)) == pytest.approx(0.72, abs=0.02)


@pytest.mark.parametrize(("right", "size"), [(0, 1), (20, 30), (500, 500)])
def test_the_interval_is_wilsons(right, size):
    expected = scipy.stats.binomtest(right, size).proportion_ci(method="wilson")
    assert wilson_interval(right / size, size) == pytest.approx(tuple(expected))
