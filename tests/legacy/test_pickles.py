"""Classifiers that earlier releases pickled give the same answers. stored/README.md describes the archive."""

import json
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
import scipy.special
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.legacy import pickles
from ifr_jax.methods import IFRRelease, Pyramid
from tests.legacy.archives import STORED, assert_same_logits, cases, unpacked

EXPECTED = json.loads((STORED / "pickles.json").read_text())
FITTED = [name for name, numbers in EXPECTED.items() if numbers]
QUICK = ["19b2ac5/own_module", "19b2ac5/pyramid", "aa23025/names", "aa23025/own_registered_method"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpacked("pickles.tar.xz", tmp_path_factory) / "pickles"


@pytest.fixture
def load(folder, monkeypatch):
    """Unpickles a classifier by its name, with the user's own files at hand."""

    def load(name):
        (path,) = folder.glob(f"{name}.*")
        return joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())

    monkeypatch.syspath_prepend(folder)
    yield load
    for name in ("own_plain", "own_registered"):
        sys.modules.pop(name, None)


def assert_same_answers(classifier, expected, folder):
    paths = sorted((folder / "probes").iterdir())
    deep = np.asarray(Image.open(paths[0]).convert("L"), np.uint16) * 12 + 300  # As from a 12-bit sensor.
    logits = classifier.decision_function([*paths, deep])
    assert_same_logits(logits[:-1], expected["logits"])
    np.testing.assert_allclose(scipy.special.softmax(logits, axis=1), expected["probabilities"], atol=2e-3)
    assert (classifier.classes_.tolist(), classifier.report_.accuracy) == (expected["classes"], expected["accuracy"])
    if "familiarity" in expected:
        np.testing.assert_allclose(classifier.score_samples(paths), expected["familiarity"], atol=2e-3)


def test_every_pickle_opens_as_todays_classifier(load):
    for name in EXPECTED:
        classifier = load(name)
        assert type(classifier) is Classifier and len(classifier.get_params()) == 8, name


@pytest.mark.parametrize("name", cases(FITTED, QUICK))
def test_a_pickle_gives_its_answers(name, load, folder):
    assert_same_answers(load(name), EXPECTED[name], folder)


@pytest.mark.parametrize("name", cases(["19b2ac5/pyramid", "19b2ac5/tsa", "aa23025/joint"], ["19b2ac5/pyramid"]))
def test_a_pickle_can_be_saved(name, load, folder, tmp_path):
    classifier = load(name)
    classifier.save(tmp_path / "model")
    saved = Classifier.load(tmp_path / "model")
    assert_same_answers(saved, EXPECTED[name], folder)
    assert saved.model_.revision == classifier.model_.revision


def test_classes_that_were_assigned_before_pickling_are_kept(load, folder, monkeypatch):
    def assigned(state):
        return translate(state | {"classes_": np.array(["x", "y", "z"])})

    load("aa23025/pyramid")
    translate, stand_in = pickles._classifier, sys.modules["ifr_jax.classifier.estimator"]
    monkeypatch.setattr(stand_in, "Classifier", pickles._stand_in(Classifier, assigned))
    assert_same_answers(load("aa23025/pyramid"), EXPECTED["aa23025/pyramid"] | {"classes": ["x", "y", "z"]}, folder)


def test_settings_are_translated(load):
    first, second = load("19b2ac5/unfitted"), load("aa23025/unfitted")
    assert vars(first.method) == vars(second.method) == vars(Pyramid(ridge=2.0))
    assert [(own.pooling, own.names, own.seed) for own in (first, second)] == [("mean", False, 3), (None, False, 3)]
    assert load("19b2ac5/ifr_release").method == IFRRelease(num_steps=2, attention="dense")
    pyramids = ("19b2ac5/pyramid", "aa23025/pyramid_first_recipe", "aa23025/pyramid")
    assert [load(name).model_.revision for name in pyramids] == [1, 1, 2]
    assert [load(f"aa23025/{name}").info()["holds"]["thumbnails"] for name in ("private", "pyramid")] == [0, 6]


@pytest.mark.slow
def test_a_new_process_needs_no_import_first(folder):
    program = "import pickle; print(*pickle.load(open('19b2ac5/own_module.pickle', 'rb')).classes_)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True) == "ant bee cat\n"
