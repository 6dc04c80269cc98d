"""A classifier is a table of examples: it can be corrected, and always equals one fit to what is left."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.cli.main import main
from ifr_jax.methods import IFRRelease
from tests.classifier.test_fitting import QUERIES, blot
from tests.drawings import write_bars

IMAGES = [blot(number % 3, number) for number in range(24)]
LABELS = ["a", "b", "c"]


def sizes(model="model"):
    return Classifier.load(model).info()["classes"]


@pytest.fixture
def model(saved, beside_bars):
    shutil.copytree(saved, "model")


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_changes_equals_one_fit_to_the_surviving_examples(vit, tmp_path, seed):
    rng = np.random.default_rng(seed)

    def draw(count):
        """Most get their kind's label, so that there is something to learn."""
        numbers = rng.choice(len(IMAGES), count, replace=False).tolist()
        return {number: LABELS[number % 3 if rng.random() < 0.85 else rng.integers(3)] for number in numbers}

    def as_arguments(table):
        return [IMAGES[number] for number in table], list(table.values())

    table = draw(15)
    classifier, spreads = Classifier(backbone=vit).fit(*as_arguments(table)), []
    for step in rng.permutation(["fit", "add", "add", "rename", "rename", "class", "remove", "save", "pickle"]):
        present = sorted(set(table.values()))
        if step == "fit":
            classifier.fit(*as_arguments(table := draw(15)))
        elif step == "add":
            table |= (added := draw(6))
            classifier.partial_fit(*as_arguments(added))
        elif step == "rename":
            old, new = str(rng.choice(present)), str(rng.choice([*LABELS, "0"]))
            table = {number: new if label == old else label for number, label in table.items()}
            classifier.edit(rename={old: new})
        elif step == "class" and len(present) > 2:
            table = {number: label for number, label in table.items() if label != present[0]}
            classifier.edit(remove_classes=present[:1])
        elif step == "remove":
            numbers = rng.choice(list(table), 2, replace=False)
            table = {number: label for number, label in table.items() if number not in numbers}
            classifier.edit(remove=[IMAGES[number] for number in numbers])
        elif step == "save":
            classifier.save(tmp_path / "model", keep_images=bool(seed % 2))
            classifier = Classifier.load(tmp_path / "model")
        else:
            classifier = pickle.loads(pickle.dumps(classifier))

        whole = Classifier(backbone=vit).fit(*as_arguments(dict(sorted(table.items()))))
        assert classifier.report_.without_paths() == whole.report_.without_paths(), step
        np.testing.assert_array_equal(classifier.predict_proba(QUERIES), expected := whole.predict_proba(QUERIES))
        np.testing.assert_array_equal(classifier.score_samples(QUERIES), whole.score_samples(QUERIES))
        spreads.append(np.ptp(expected))
    assert max(spreads) > 0.2, "Calibration has flattened the probabilities, so any two would agree."


@pytest.mark.usefixtures("model")
def test_adding_a_corrected_folder_relabels_and_never_doubles(capsys):
    shutil.move("bars/flat/0.png", "bars/upright/moved.png")
    Image.open("bars/flat/1.png").save("bars/flat/again.bmp")
    assert main(["add", "model", "bars"]) == 0
    assert sizes() == {"flat": 4, "upright": 6}
    assert "bars/upright/moved.png from flat to upright" in capsys.readouterr().err


@pytest.mark.usefixtures("model")
def test_one_image_under_two_labels_is_refused_by_both_names(capsys):
    shutil.copy("bars/flat/0.png", "bars/upright/copy.png")
    assert main(["add", "model", "bars"]) == 2
    assert "bars/flat/0.png is flat, and its copy bars/upright/copy.png is upright" in capsys.readouterr().err


@pytest.mark.usefixtures("model")
def test_another_spelling_is_the_same_class():
    write_bars(Path("more"), 6, names=("Flat", "UPRIGHT"))
    assert main(["add", "model", "more"]) == 0
    assert sizes() == {"flat": 6, "upright": 6}


@pytest.mark.usefixtures("model")
def test_edit_needs_no_old_image(capsys):
    assert main(["add", "model", "bars"]) == 0
    shutil.move("bars/flat/0.png", "renamed.png")
    shutil.rmtree("bars")
    assert main(["edit", "model", "--remove", "renamed.png", "bars/flat/1.png"]) == 0
    assert main(["edit", "model", "--rename", "flat", "upright", "--rename", "upright", "flat"]) == 0
    assert sizes() == {"flat": 5, "upright": 3}
    assert main(["edit", "model", "--rename", "flat", "Upright", "--output=merged"]) == 0
    assert main(["edit", "model", "--remove-class", "flat"]) == 0
    assert (sizes("merged"), sizes()) == ({"upright": 8}, {"upright": 3})


@pytest.mark.usefixtures("model")
def test_a_path_removes_what_was_fitted_there_though_it_has_gone_or_changed():
    assert main(["add", "model", "bars"]) == 0
    Path("bars/flat/0.png").unlink()
    Image.fromarray(IMAGES[0]).save("bars/upright/0.png")
    assert main(["edit", "model", "--remove", "bars/flat", "bars/upright/0.png"]) == 0
    assert sizes() == {"upright": 4}
    assert Classifier.load("model").edit(remove=Image.open("bars/upright/1.png")).info()["images"] == 3


@pytest.mark.usefixtures("model")
def test_an_edit_neither_makes_two_spellings_of_a_class_nor_takes_another_class_for_the_named_one():
    assert Classifier.load("model").edit(rename={"flat": "Bar", "upright": "bar"}).info()["classes"] == {"Bar": 10}
    loaded = Classifier.load("model")
    with pytest.raises(ValueError, match="may be one class"):
        loaded.classes_ = ["Bar", "bar"]
    loaded.classes_ = ["a", "007"]
    for other in ("A", 7):
        with pytest.raises(ValueError, match="has no class"):
            loaded.edit(remove_classes=other)


@pytest.mark.usefixtures("model")
def test_typed_numbers_stay_numbers_when_every_class_is_renamed():
    Classifier.load("model").edit(rename={"flat": 0, "upright": 1}).save("model")
    assert main(["edit", "model", "--rename", "0", "1", "--rename", "1", "0"]) == 0
    assert sizes() == {0: 5, 1: 5}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to change"),
        (["--rename", "round", "x"], "no class 'round'; it has 'flat', 'upright'"),
        (["--rename", "flat", " "], "labels are missing"),
        (["--rename", "flat", "x", "--remove-class", "flat"], "twice"),
        (["--remove", "bars/flat/0.png", "nowhere.png"], "no image like nowhere.png"),
        (["--remove", "bars"], "leave the classifier no image"),
    ],
)
@pytest.mark.usefixtures("model")
def test_a_bad_edit_is_named_and_changes_nothing(flags, message, capsys):
    assert main(["edit", "model", *flags]) == 2
    assert message in capsys.readouterr().err and sizes() == {"flat": 5, "upright": 5}


def test_a_classifier_that_cannot_be_fitted_again_can_be_renamed(saved):
    loaded = Classifier.load(saved)
    loaded.model_ = loaded.model_.replace(method=IFRRelease())
    assert loaded.edit(rename={"flat": "wide"}).classes_.tolist() == ["wide", "upright"]
    with pytest.raises(ValueError, match="needs the old images"):
        loaded.edit(remove_classes="wide")


@pytest.mark.usefixtures("model")
def test_an_added_class_is_lost_only_on_purpose(classifier):
    Classifier.load("model").partial_fit(IMAGES[:2], ["blot"] * 2).save("model")
    with pytest.raises(ValueError, match=r"lacks: blot\..*--overwrite"):
        classifier.save("model")
    assert "blot" in sizes()
    Classifier.load("model").edit(remove_classes=["blot"]).save("model")
    assert "blot" not in sizes()


def test_images_that_the_levels_would_clip_are_refused(vit):
    deep = [image[..., 0] + np.uint16(1100) for image in IMAGES[:4]]
    fitted = Classifier(backbone=vit).fit(deep, ["a", "b"] * 2)
    with pytest.raises(ValueError, match="would clip them"):
        fitted.partial_fit([deep[0] + np.uint16(2000)], ["c"])


def test_info_says_what_it_holds(saved, capsys):
    assert main(["info", str(saved), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["classes"], facts["method"]) == ({"flat": 5, "upright": 5}, "pyramid")
    assert facts["holds"] == {"features": 10, "thumbnails": 0, "names": 0}
    estimate = Classifier.load(saved).estimate_
    assert facts["estimate"] == (estimate and estimate._asdict() | {"images": 10})
    assert main(["info", str(saved)]) == 0
    assert "no thumbnails and no file names.\n\nClasses, and their images:\n  flat: 5\n" in capsys.readouterr().out
