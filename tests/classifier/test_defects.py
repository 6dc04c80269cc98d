"""A classifier with a normal class, on drawn cloth with a small stain."""

import copy
import csv
import io
import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from sklearn.metrics import roc_auc_score

from ifr_jax import Classifier
from ifr_jax.backbones.joint import join
from ifr_jax.classifier import defects, inspection
from ifr_jax.classifier.export import Trial
from ifr_jax.cli.main import main
from tests.classifier.test_export import run
from tests.drawings import bar

SIDE, STAIN = 48, 8


def cloth(seed, stain=None, width=SIDE):
    """Returns stripes with some noise. A stain is given by its top and its left."""
    rng = np.random.default_rng(seed)
    stripes = np.where(np.arange(width) % 8 < 4, 140, 210)[:, None] + rng.integers(-9, 9)
    pixels = (stripes + rng.normal(0, 8, (SIDE, width, 3))).astype(np.uint8)
    if stain:
        pixels[stain[0] : stain[0] + STAIN, stain[1] : stain[1] + STAIN] = (200, 20, 20)
    return pixels


GOOD = [cloth(seed) for seed in range(6)]
STAINED = [cloth(20 + seed, (8 * seed, 16)) for seed in range(4)]
QUERIES = [cloth(30), cloth(31, (32, 8))]
LABELS = ["good"] * len(GOOD) + ["stain"] * len(STAINED)


@pytest.fixture(scope="module")
def alone(vit):
    return Classifier(backbone=vit).fit(GOOD, LABELS[: len(GOOD)])


@pytest.fixture(scope="module")
def both(vit):
    return Classifier(backbone=vit, normal="good").fit(GOOD + STAINED, LABELS)


def peak(anomaly_map):
    return np.unravel_index(anomaly_map.argmax(), anomaly_map.shape)


def test_one_good_image_finds_a_stain_and_shows_where(vit):
    fitted = Classifier(backbone=vit).fit(GOOD[:1], ["cloth"])
    clean, stained = fitted.anomaly_score(QUERIES)
    assert stained > 3 * clean and "too few good images" in str(fitted.report_)
    (larger,) = fitted.anomaly_map([Image.fromarray(QUERIES[1]).resize((110, 96))])
    assert larger.shape == (96, 110) and peak(larger) == pytest.approx((72, 27), abs=5)


def test_assess_gives_every_output_and_the_labels_follow_the_threshold(both, alone, classifier):
    found = both.assess(GOOD[:1] + QUERIES[1:])
    assert found.labels.tolist() == ["good", "stain"] and (found.anomaly > 1).tolist() == [False, True]
    found = both.assess(QUERIES)
    np.testing.assert_allclose(found.probabilities, both.predict_proba(QUERIES))
    np.testing.assert_allclose(found.familiarity, both.score_samples(QUERIES))
    np.testing.assert_allclose(found.anomaly, both.anomaly_score(QUERIES))
    np.testing.assert_allclose(both.decision_function(QUERIES), both.model_.defects.slope * (found.anomaly - 1), 1e-4)
    np.testing.assert_allclose(alone.assess(QUERIES).anomaly, alone.anomaly_score(QUERIES))
    assert classifier.assess([bar("flat")]).anomaly is None and both.assess([]).anomaly.shape == (0,)


def test_no_patch_is_read_where_no_anomaly_is_wanted(alone, vit, monkeypatch):
    monkeypatch.delattr(defects, "_embed")
    assert alone.predict(QUERIES).tolist() == ["good"] * 2 and alone.score_samples(QUERIES).shape == (2,)
    plain = Classifier(backbone=vit).fit(GOOD + STAINED, LABELS)
    assert "`--normal good`" in str(plain.report_) and len(plain.predict(QUERIES)) == 2
    with pytest.raises(ValueError, match="no normal class"):
        plain.anomaly_score(QUERIES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"normal": "fine"}, "no class 'fine'"), ({"false_alarms": 5}, "at most 0.5"), ({"false_alarms": 0}, "above 0")],
)
def test_a_wrong_setting_is_refused(vit, settings, message):
    with pytest.raises(ValueError, match=message):
        Classifier(backbone=vit, **settings).fit(GOOD + STAINED, LABELS)


def test_a_long_image_is_scored_in_tiles(vit, alone):
    strips = Classifier(backbone=vit, normal=0).fit([cloth(seed, width=3 * SIDE) for seed in range(2)], [0, 0])
    assert (strips.model_.defects.scanner.rows, strips.model_.defects.scanner.columns) == (1, 3)
    for fitted in (strips, alone):
        assert peak(*fitted.anomaly_map([cloth(9, (8, 120), 3 * SIDE)])) == pytest.approx((12, 124), abs=2)


@pytest.mark.parametrize(
    ("size", "grid"), [((224, 224), (1, 1)), ((1024, 1024), (1, 1)), ((500, 1260), (3, 1)), ((2400, 1600), (2, 3))]
)
def test_the_grid_follows_the_good_images(vit, size, grid):
    scanner = defects.Scanner(vit.exact(336), vit).suited_to([Image.new("RGB", size)], is_tiled=True)
    assert (scanner.rows, scanner.columns) == grid and defects._grid(100, 100) == (4, 4)


def test_turned_views_are_used_only_for_parts_that_come_at_any_angle(vit):
    def uses_turns(angles):
        parts = [
            Image.fromarray(np.pad(bar("flat")[8:56, 24:72], 8, constant_values=255)).rotate(angle, fillcolor=255)
            for angle in angles
        ]
        parts = [np.asarray(part) // 8 * 7 + number for number, part in enumerate(parts)]
        fitted = Classifier(backbone=vit, normal=0).fit(parts, [0] * len(parts)).model_.defects
        assert fitted.scanner.is_plain and fitted.patches.views.max() == 15
        return fitted.uses_turns

    assert uses_turns([0, 50, 100]) and not uses_turns([0, 0, 0])


@pytest.mark.parametrize(("count", "share", "most"), [(20, 0.05, 0.06), (60, 0.1, 0.11), (8, 0.05, 0.11)])
def test_the_threshold_flags_about_the_share_that_is_asked_for(count, share, most):
    scores = np.random.default_rng(0).lognormal(0, 0.3, (1000, count + 100))
    flagged = np.mean([own[count:] > defects.threshold_of(own[:count], share) for own in scores])
    assert 0.8 * share < flagged < most


def test_the_method_counts_as_far_as_held_out_images_bear_it_out():
    is_good, noise = np.arange(40) < 20, np.random.default_rng(0).normal(size=(2, 40))
    telling, useless = noise[0] + 4 * ~is_good, noise[1]
    assert defects.worth_of(useless, telling, is_good) * useless.std() < 0.05 * telling.std()
    assert defects.worth_of(telling, useless, is_good) * telling.std() > 3 * useless.std()


def test_adding_and_editing_give_one_fit_without_the_old_images(alone, both, tmp_path):
    alone.save(tmp_path / "model")
    grown = Classifier.load(tmp_path / "model").partial_fit(STAINED, LABELS[len(GOOD) :])
    np.testing.assert_allclose(grown.anomaly_score(QUERIES), both.anomaly_score(QUERIES), rtol=1e-3)
    edited = pickle.loads(pickle.dumps(both)).edit(rename={"good": "zero defects"})
    assert edited.normal == "zero defects"
    np.testing.assert_allclose(edited.edit(remove_classes="stain").anomaly_score(QUERIES), alone.anomaly_score(QUERIES))
    assert pickle.loads(pickle.dumps(both)).edit(remove_classes="good").normal is None


def test_a_copy_and_a_joint_backbone_find_the_same_defects(alone, vit):
    expected = alone.anomaly_score(QUERIES)
    np.testing.assert_allclose(copy.deepcopy(alone).anomaly_score(QUERIES), expected)
    joint = Classifier(backbone=join([vit, vit])).fit(GOOD, LABELS[: len(GOOD)])
    np.testing.assert_allclose(joint.anomaly_score(QUERIES), expected, rtol=1e-3)


def test_an_only_class_of_another_name_is_ordinary_once_there_are_two(vit):
    fitted = Classifier(backbone=vit).fit(GOOD[:2], ["cat"] * 2).partial_fit(STAINED, ["dog"] * 4)
    assert fitted.model_.defects is None
    with pytest.raises(ValueError, match="fit again"):
        fitted.set_params(normal="cat").partial_fit(QUERIES[1:], ["dog"])


def test_what_is_kept_is_bounded_whatever_the_order(vit, monkeypatch):
    monkeypatch.setattr(defects, "_REFERENCE_TILES", 2)
    monkeypatch.setattr(defects, "_KEPT_TILES", 4)
    whole = Classifier(backbone=vit).fit(GOOD, [0] * 6)
    grown = Classifier(backbone=vit).fit(GOOD[3:], [0] * 3).partial_fit(GOOD[:3], [0] * 3)
    assert len(whole.model_.defects.owners) == len(grown.model_.defects.owners) == 2 * 36 + 2 * 32
    np.testing.assert_allclose(grown.anomaly_score(QUERIES), whole.anomaly_score(QUERIES), rtol=1e-4)


def test_the_export_agrees_in_tiles_and_with_examples_of_defects(vit, tmp_path):
    images = [cloth(seed, (8, 16) if seed > 2 else None, 2 * SIDE) for seed in range(8)]
    fitted = Classifier(backbone=vit, normal=0).fit(images[:6], [0, 0, 0, 1, 1, 1])
    fitted.export(tmp_path / "model.onnx")
    queries = np.stack([images[6], cloth(9, width=2 * SIDE)])[:, :41]
    probabilities, _, scores, maps = run(tmp_path / "model.onnx", queries)
    np.testing.assert_allclose(probabilities, fitted.predict_proba(queries), atol=5e-3)
    np.testing.assert_allclose(scores, fitted.anomaly_score(queries), rtol=5e-3)
    np.testing.assert_allclose(maps, fitted.anomaly_map(queries), rtol=5e-3, atol=0.02)

    trial, content = Trial.of(fitted.model_), (tmp_path / "model.onnx").read_bytes()

    def is_close(name, share, magnification=1):
        moved = getattr(trial.expected, name).copy()
        moved[0] += share * max(moved[0], 1)
        return Trial(trial.batches, trial.expected._replace(**{name: moved}), magnification).compare(content).is_close

    assert is_close("anomaly_map", 0.05) and not is_close("anomaly_map", 0.3) and not is_close("anomaly", 0.05)
    assert is_close("anomaly", 0.05, magnification=10)


@pytest.fixture
def product(alone, tmp_path, monkeypatch):
    """Works beside `model`, and `product` in MVTec's layout."""
    monkeypatch.chdir(tmp_path)
    alone.save("model")
    files = {f"train/good/{number}": pixels for number, pixels in enumerate(GOOD)}
    for number, pixels in enumerate(STAINED):
        files |= {f"test/good/{number}": cloth(40 + number), f"test/stain/{number}": pixels}
        files[f"ground_truth/stain/{number}_mask"] = np.uint8(pixels[..., 1] == 20) * np.uint8(pixels[..., 0] == 200)
    for name, pixels in files.items():
        Path("product", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"product/{name}.png")


def test_predict_adds_the_column_and_draws_each_map(product, alone, capsys):
    assert main(["predict", "model", "product/test", "--heatmaps", "maps", "--sort-into", "sorted"]) == 0
    rows, scores = list(csv.DictReader(io.StringIO(capsys.readouterr().out))), alone.anomaly_score("product/test")
    assert list(rows[0]) == ["path", "label", "probability", "anomaly"]
    np.testing.assert_allclose([float(row["anomaly"]) for row in rows], scores, rtol=1e-4)
    assert len(list(Path("sorted/good").glob("*.png"))) == np.sum(scores <= 1) <= 4
    assert len(list(Path("maps").glob("*/*_heatmap.png"))) == 8
    red, green, _ = Image.open("maps/stain/1_heatmap.png").getpixel((20 * 256 // SIDE, 12 * 256 // SIDE))
    assert red > green + 100
    assert main(["predict", "model", "product/test/stain/0.png", "--format=jsonl"]) == 0
    assert json.loads(capsys.readouterr().out)["anomaly"] == pytest.approx(scores[4], rel=1e-4)
    assert main(["predict", "model", "product/test", "--heatmaps", "product/test/maps"]) == 2
    assert main(["explain", "model", "product/test/stain/0.png", "--output", "why.png"]) == 0


def test_images_that_share_a_stem_each_get_their_own_map(product):
    Image.open("product/test/stain/0.png").save("product/test/good/0.bmp")
    assert main(["predict", "model", "product/test/good", "--heatmaps", "maps"]) == 0
    assert len({path.read_bytes() for path in Path("maps").glob("*.png")}) == 5


def test_score_gives_both_aurocs_and_the_page_shows_the_maps(product, alone, capsys):
    assert main(["score", "model", "product", "--report", "page.html"]) == 0
    found = dict(re.findall(r"AUROC of (\w+): ([\d.]+)%", capsys.readouterr().out))
    masks = [np.zeros((4, SIDE, SIDE)), [Image.open(f"product/ground_truth/stain/{n}_mask.png") for n in range(4)]]
    expected = roc_auc_score(np.ravel(masks), np.ravel(alone.anomaly_map("product/test")))
    assert (found["images"], float(found["pixels"])) == ("100.0", pytest.approx(100 * expected, abs=0.06))
    page = BeautifulSoup(Path("page.html").read_text(), "html.parser")
    assert len(page.select("#defects img")) == 8 and "0 of 4 defective ones are missed" in page.text
    shutil.copytree("product/ground_truth", "masks", ignore=shutil.ignore_patterns("2_*"))
    assert main(["score", "model", "product", "--masks", "masks"]) == 2
    assert "no mask for product/test/stain/2.png" in capsys.readouterr().err


def test_add_changes_the_share_and_its_page_has_held_out_maps(product, capsys):
    assert main(["add", "model", "product/test", "--class-depth=1", "--false-alarms=0.2", "--report=page.html"]) == 0
    assert "set on 10 held-out good images, to flag about 20%" in capsys.readouterr().out
    assert BeautifulSoup(Path("page.html").read_text(), "html.parser").select("#defects img")


def test_misses_are_set_against_false_alarms():
    anomalies, is_good = np.r_[np.arange(1, 20) / 16, 0.5, 1.15, 2, 3], np.arange(23) < 19
    lines = inspection.findings(anomalies, is_good)
    assert "3 of 19 good images are flagged and 1 of 4 defective ones are missed" in lines[0]
    assert lines[1] == f"AUROC of images: {roc_auc_score(~is_good, anomalies):.1%}."
    assert lines[2:4] == [
        "For 5% false alarms, flag above 1.19 and miss 50%.",
        "For 10% false alarms, flag above 1.12 and miss 25%.",
    ]
    assert "too few" in lines[-1]
