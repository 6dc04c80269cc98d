"""The estimator: what it returns, and how it works with scikit-learn, pickle and copy."""

import copy
import io
import pickle
import pickletools

import joblib
import numpy as np
import pandas
import pytest
import scipy.special
import scipy.stats
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from ifr_jax import Classifier, methods
from ifr_jax.classifier.inputs import sources
from ifr_jax.classifier.predicting import label_stream
from tests.drawings import bar, write_bars
from tests.samples import OneLayer

FLAT, UPRIGHT = bar("flat"), bar("upright")
FOUR = [bar(kind, seed) for seed in (1, 2) for kind in ("flat", "upright")]


def test_two_classes_of_five_and_one_loose_file_give_a_class_name(classifier, tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "loose.jpg")
    assert classifier.predict(tmp_path / "loose.jpg").tolist() == ["upright"]
    assert classifier.classes_.tolist() == ["flat", "upright"]


@pytest.mark.parametrize("pair", [(7, 42), ("b", "a"), (1, "a"), ((0, 1), 2), (True, False), (0.5, -1.0), (b"a", "a")])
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


def test_it_works_with_scikit_learn(classifier, bars):
    paths = sorted(bars.glob("*/*"))
    assert cross_val_score(classifier, paths, [path.parent.name for path in paths], cv=2).tolist() == [1, 1]
    assert classifier.score(bars) == 1
    assert classifier.score([FLAT, FLAT], ["flat", "upright"], sample_weight=[3, 1]) == 0.75
    with pytest.raises(NotFittedError):
        clone(classifier).set_params(seed=1).predict([FLAT])


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (FOUR, None, "have no labels"),
        (FOUR, [0, 1, 0], "4 images and 3 labels"),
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


def test_score_reads_the_test_split(classifier, tmp_path):
    write_bars(tmp_path / "data/train", shots=2)
    write_bars(tmp_path / "data/test", shots=2, names=("upright", "flat"))
    assert classifier.score(tmp_path / "data") == 0


def test_prediction_reads_only_a_little_ahead(classifier):
    endless = (bar("flat") for _ in range(10**9))
    stream = label_stream(classifier.model_, sources(endless))
    assert [next(stream)[0] for _ in range(40)][-1] == "number 39"


def test_the_other_answers_agree_with_the_probabilities(classifier):
    images = [bar("flat", 77), bar("upright", 78)] * 3
    probabilities = classifier.predict_proba(images)
    np.testing.assert_allclose(scipy.special.expit(classifier.decision_function(images)), probabilities[:, 1])
    first = classifier.model_.examples[0].path
    np.testing.assert_allclose(classifier.transform([first])[0], classifier.model_.vectors[0], atol=1e-5)
    assert classifier.score_samples([first]).item() == pytest.approx(1, abs=0.01)
    assert (classifier.score_samples([]).shape, classifier.transform([]).shape[0]) == ((0,), 0)


class OwnNCC(methods.NCC):
    pass


class OwnClassifier(Classifier):
    pass


def through_joblib(classifier):
    joblib.dump(classifier, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def through_pickle(classifier):
    return pickle.loads(pickle.dumps(classifier))


def library_names(classifier):
    """Returns the classes of the library that a pickle names. In protocol 3, each is one instruction."""
    instructions = pickletools.genops(pickle.dumps(classifier, protocol=3))
    return {name for opcode, name, _ in instructions if opcode.name == "GLOBAL" and name.startswith(("ifr_", "flax"))}


@pytest.mark.parametrize("duplicate", [through_pickle, through_joblib, copy.deepcopy, copy.copy])
def test_a_copy_has_the_same_answers_and_attributes(classifier, duplicate):
    original = copy.copy(classifier).set_params(seed=7)
    original.note = "mine"
    twin = duplicate(original)
    np.testing.assert_array_equal(twin.predict_proba([FLAT]), classifier.predict_proba([FLAT]))
    assert vars(twin).keys() == vars(original).keys()
    assert (twin.report_.without_paths(), twin.seed, twin.note) == (original.report_.without_paths(), 7, "mine")
    assert twin.backbone is twin.model_.backbone and classifier.seed == 0


def test_a_pickle_of_built_in_parts_holds_the_saved_format_and_no_internal_class(classifier, vit):
    by_instance = Classifier(methods.NCC(), vit, pooling="mean").fit(FOUR, [0, 1, 0, 1])
    assert library_names(classifier) == library_names(by_instance) == {"ifr_jax Classifier"}
    assert through_pickle(by_instance).method == methods.NCC()
    assert b"ifr_jax." not in pickle.dumps(classifier)


def test_a_pickle_keeps_a_subclass_and_a_backbone_that_was_set_after_the_fit(vit):
    twin = through_pickle(OwnClassifier("ncc", vit).fit(FOUR, [0, 1, 0, 1]).set_params(backbone=OneLayer()))
    assert (type(twin), type(twin.backbone), type(twin.model_.backbone)) == (OwnClassifier, OneLayer, type(vit))


@pytest.mark.parametrize("own", ["method", "registered method", "backbone", "labels"])
def test_what_the_saved_format_cannot_hold_is_pickled_as_it_is(own, vit, backbone):
    if own == "registered method":  # Unpickling must import it, which its name alone would not do.
        methods.register("own_ncc")(OwnNCC)
    labels = [int, float] if own == "labels" else [0, 1]
    fitted = Classifier(OwnNCC() if "method" in own else "ncc", backbone if own == "backbone" else vit)
    fitted.fit(FOUR, labels * 2)
    assert len(library_names(fitted)) > 1
    np.testing.assert_array_equal(through_pickle(fitted).predict_proba([FLAT]), fitted.predict_proba([FLAT]))


def test_an_uploaded_files_bytes_are_an_image(classifier, bars):
    path, upload = bars / "upright/0.png", io.BytesIO()
    Image.open(path).save(upload, "PNG")
    found = classifier.predict_proba([path.read_bytes(), upload, path])
    np.testing.assert_array_equal(found[:2], [found[2]] * 2)
    assert classifier.predict(path.read_bytes()).tolist() == ["upright"]


def test_its_features_can_be_a_data_frame(classifier, bars):
    framed = copy.copy(classifier).set_output(transform="pandas")
    frame = framed.transform(bars)
    assert list(frame) == list(framed.get_feature_names_out()) == [f"classifier{channel}" for channel in range(16)]
    np.testing.assert_array_equal(frame, classifier.transform(bars))
    np.testing.assert_array_equal(framed.score_samples(bars), classifier.score_samples(bars))
