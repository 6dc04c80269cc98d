"""Images of one sitting: found by their looks, or named by the user."""

import shutil

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.classifier.calibration import assign_folds
from ifr_jax.classifier.examples import NO_GROUP
from ifr_jax.classifier.sittings import Sittings, read_grouped
from ifr_jax.cli.main import main
from tests.drawings import bar

LABELS = np.repeat(np.arange(6), 6)


def judged(num_sittings, groups=None, noise=0.3):
    """Returns the clusters and the exposure of six classes, each of six images from so many sittings."""
    rng, sittings = np.random.default_rng(0), np.arange(36) * num_sittings // 6
    parts = 0.5 * rng.normal(size=(6, 64))[LABELS], rng.normal(size=(36, 64))[sittings]
    vectors, everything = sum(parts) + noise * rng.normal(size=(36, 64)), np.arange(36)
    found = Sittings([vectors], LABELS, everything, groups or [NO_GROUP] * 36)
    clusters = found.clusters()
    whole = np.where(found.held_whole(clusters), clusters, -1)
    return clusters, *found.exposure(assign_folds(LABELS, everything, whole, vectors, np.zeros(36, bool), 0))


@pytest.mark.parametrize(("num_sittings", "least", "most"), [(1, 1, 1), (2, 0.1, 0.5), (6, 0, 0.1)])
def test_sittings_are_found_by_their_looks(num_sittings, least, most):
    clusters, exposure, is_one_sitting = judged(num_sittings)
    assert np.array_equal(clusters, np.arange(36) * num_sittings // 6)
    assert least <= exposure <= most and is_one_sitting == (num_sittings == 1)


def test_a_loose_sitting_widens_the_estimate_without_ending_it():
    assert judged(1, noise=1)[1:] == (1, False)


def test_the_users_groups_overrule_the_looks():
    each_its_own, one_a_class = ([bytes([1 + number] * 8) for number in own] for own in (range(36), LABELS))
    clusters, *exposure = judged(1, each_its_own)
    assert len(set(clusters)) == 36 and exposure == [0, False]
    assert judged(6, one_a_class)[1:] == (1, True)


@pytest.fixture
def days(tmp_path, monkeypatch):
    """Works beside `days/CLASS/DAY/DAY_N.png`, a flat copy of it, and a list with a column for the day."""
    monkeypatch.chdir(tmp_path)
    rows = ["path,label,Day (no.)"]
    for seed, (kind, day, number) in enumerate((k, d, n) for k in ("flat", "upright") for d in "ab" for n in (0, 1)):
        path = tmp_path / f"days/{kind}/{day}/{day}_{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"plain/{kind}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(bar(kind, seed)).save(path)
        shutil.copy(path, f"plain/{kind}")
        rows.append(f"days/{kind}/{day}/{path.name},{kind},{ord(day)}")
    (tmp_path / "list.csv").write_text("\n".join(rows))


@pytest.mark.parametrize(
    ("source", "groups", "expected"),
    [
        ("days", "folder", "00112233"),
        ("plain", "^(.)_", "00110011"),
        ("plain", r"plain/(\w+)/(.)", "00112233"),
        ("list.csv", "Day (no.)", "00110011"),
        ("plain", [7, "7", 8, 8, None, np.nan, 9, 9], "00112233"),
    ],
)
def test_each_way_to_name_the_groups(days, source, groups, expected):
    labelled = read_grouped(source, None, groups, 100)
    order = list(dict.fromkeys(labelled.groups))
    assert "".join(str(order.index(group)) for group in labelled.groups) == expected
    assert labelled.labels == ["flat"] * 4 + ["upright"] * 4


@pytest.mark.parametrize(
    ("source", "groups", "message"),
    [
        ("list.csv", "week", "not listed with such a column"),
        ("plain", "(", "no regular expression"),
        ("plain", r"a_\d", "not found in plain/flat/b_0.png"),
        ("plain", [1, 2], "8 images and 2 groups"),
    ],
)
def test_bad_groups_are_named(days, source, groups, message):
    with pytest.raises(ValueError, match=message):
        read_grouped(source, None, groups, 100)


def test_groups_decide_the_estimate_and_outlast_a_save_and_an_addition(days, vit, capsys):
    lone = Classifier(backbone=vit).fit("plain", groups="folder")
    assert lone.estimate_ is None and "one sitting. Photograph" in str(lone.report_)

    Classifier(backbone=vit).fit("plain", groups="^.").save("model")
    assert main(["add", "model", "plain"]) == 0
    loaded = Classifier.load("model")
    assert (loaded.report_.num_folds, loaded.report_.num_sittings, loaded.report_.exposure) == (2, 4, 0)
    assert loaded.estimate_.low < 0.55 < loaded.estimate_.accuracy <= loaded.estimate_.high

    assert main(["add", "model", "plain", "--group-by", r".*"]) == 0
    assert Classifier.load("model").report_.num_sittings == 8
    assert main(["predict", "model", "plain"]) == 0
    assert "confidences imply an accuracy of about" in capsys.readouterr().err
