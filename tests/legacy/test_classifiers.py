"""A saved classifier of every version gives the answers that it gave. stored/README.md describes the archives."""

import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.cli.main import main
from ifr_jax.server.journal import Journal, Mark, ids_of
from tests.legacy.archives import MORE, STORED, V1, assert_same_logits, cases, unpacked

LATER = json.loads((STORED / "later.json").read_text())["classifiers"]
LATER["6"] = json.loads((STORED / "classifier_6.json").read_text())
CLASSES = ["ant", "bee", "cat"]


@pytest.fixture(scope="module")
def v1(tmp_path_factory):
    return unpacked("v1.tar.gz", tmp_path_factory)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The classifiers of version 1 and their images, with the later ones in `later/classifiers`."""
    folder = unpacked("v1_more.tar.xz", tmp_path_factory)
    for archive in ("later.tar.xz", "classifier_5.tar.xz", "classifier_6.tar.xz", "classifier_6_defects.tar.xz"):
        shutil.copytree(unpacked(archive, tmp_path_factory), folder, dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def probe_paths(stored):
    """One new image of each class, then three that mix two classes."""
    return sorted((stored / "probes").iterdir())


@pytest.fixture(scope="module")
def probes(probe_paths):
    return [np.asarray(Image.open(path), np.float32) / 255 for path in probe_paths]


def assert_same_as_first_release(classifier, expected, stored, probes):
    assert classifier.classes_.tolist() == ["ant", "bee", "cat"]
    assert classifier.report_.class_sizes == {"ant": 4, "bee": 4, "cat": 4}
    assert classifier.report_.accuracy == expected["accuracy"]
    np.testing.assert_allclose(classifier.predict_proba(stored / "probes"), expected["probabilities"], atol=2e-3)
    assert_same_logits(classifier.model_.logits(probes), expected["logits"])


@pytest.mark.parametrize("method", cases(V1["logits"], quick=["ncc", "fewture"]))
def test_a_two_class_classifier_gives_its_logits(method, v1):
    classifier = Classifier.load(v1 / "classifiers" / method)
    found = classifier.model_.logits([np.linspace(0, 1, 768, dtype=np.float32).reshape(16, 16, 3)])
    assert_same_logits(found, V1["logits"][method])
    assert classifier.classes_.tolist() == ["flat", "upright"]
    assert classifier.report_.class_sizes == {"flat": 3, "upright": 3}


@pytest.mark.parametrize("name", cases(MORE["classifiers"], quick=["ncc_by_name"]))
def test_a_classifier_of_version_1_gives_its_probabilities(name, stored, probes):
    assert_same_as_first_release(
        Classifier.load(stored / "classifiers" / name), MORE["classifiers"][name], stored, probes
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ncc_by_name", "url_by_instance"])
def test_a_classifier_that_is_saved_again_stays_the_same(name, stored, probes, tmp_path):
    Classifier.load(stored / "classifiers" / name).save(tmp_path / "again")
    assert_same_as_first_release(Classifier.load(tmp_path / "again"), MORE["classifiers"][name], stored, probes)


def test_a_classifier_still_reads_16_bits_over_their_whole_range(stored, tmp_path):
    Classifier.load(stored / "classifiers/ncc_by_name").save(tmp_path / "again")
    classifier, dark = Classifier.load(tmp_path / "again"), np.arange(256, dtype=np.uint8).reshape(16, 16) // 16
    np.testing.assert_allclose(*classifier.predict_proba([dark * np.uint16(257) + 5, dark]), atol=1e-6)


def test_a_classifier_of_version_1_cannot_be_added_to_but_can_refuse(stored, capsys):
    model = str(stored / "classifiers/ncc_by_name")
    assert main(["add", model, str(stored / "photos")]) == 2
    assert "did not keep its images' features. It still predicts" in capsys.readouterr().err
    stranger = np.full((16, 16, 3), (255, 0, 255), np.uint8)
    known, unknown = Classifier.load(model).score_samples([min((stored / "photos/ant").iterdir()), stranger])
    assert unknown < 0.05 < known


def assert_same_classifier(classifier, expected, probe_paths, probes):
    deep = np.asarray(Image.open(probe_paths[0]).convert("L"), np.uint16) * 12 + 300  # As from a 12-bit sensor.
    assert classifier.classes_.tolist() == CLASSES
    assert classifier.names == expected["names"]
    assert classifier.report_.class_sizes == expected["class_sizes"]
    assert classifier.report_.accuracy == expected["accuracy"]
    np.testing.assert_allclose(classifier.predict_proba([*probe_paths, deep]), expected["probabilities"], atol=2e-3)
    assert_same_logits(classifier.model_.logits(probes), expected["logits"])
    if "familiarity" in expected:
        np.testing.assert_allclose(classifier.score_samples(probe_paths), expected["familiarity"], atol=2e-3)


@pytest.mark.parametrize("name", cases(LATER, quick=["5_private"]))
def test_a_classifier_gives_its_probabilities_and_again_once_saved(name, stored, probe_paths, probes, tmp_path):
    classifier, expected = Classifier.load(stored / "later/classifiers" / name), LATER[name]
    assert_same_classifier(classifier, expected, probe_paths, probes)
    classifier.save(tmp_path / "again")
    again = Classifier.load(tmp_path / "again")
    assert_same_classifier(again, expected, probe_paths, probes)
    assert classifier.info()["holds"]["thumbnails"] == (0 if name == "5_private" else classifier.info()["images"])
    assert again.info()["holds"]["thumbnails"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", LATER)
def test_adding_to_a_classifier_fits_by_todays_method(name, stored, probe_paths, probes, caplog):
    """Unless the method has been revised, that equals the stored commit's fit to everything, before calibration."""
    classifier, expected = Classifier.load(stored / "later/classifiers" / name), LATER[name]
    pool = expected["unlabelled"] and stored / expected["unlabelled"]
    classifier.partial_fit(probe_paths[:3], CLASSES, unlabelled=pool)
    assert classifier.report_.class_sizes == {label: size + 1 for label, size in expected["class_sizes"].items()}
    assert (classifier.model_.names is not None) == bool(expected["names"])
    assert classifier.model_.revision == classifier.model_.method.revision
    is_revised = expected.get("recipe") == 1 or bool(pool)
    assert ("fitted again by revision" in caplog.text) == is_revised
    if not is_revised:
        method_alone = classifier.model_.replace(scale=1.0, names=None)
        assert_same_logits(method_alone.logits(probes), expected["method_logits_with_probes"])


def test_a_classifier_with_a_normal_class_gives_its_anomalies_and_its_journal_opens(stored, probe_paths):
    classifier = Classifier.load(folder := stored / "later/classifiers/6_defects")
    found = classifier.assess(probe_paths)._asdict() | {"estimate": classifier.estimate_}
    for name, expected in json.loads((STORED / "classifier_6_defects.json").read_text()).items():
        np.testing.assert_allclose(found[name], expected, rtol=2e-3, atol=2e-3, err_msg=name)
    classes, marks = Journal(folder, classifier.model_).labels()
    assert classes == ((*CLASSES, "dog"), "ant") and marks[ids_of(classifier.model_)[0]] == Mark("dog")


def test_stored_thumbnails_can_be_kept_and_stored_images_can_be_corrected(stored, tmp_path):
    classifier = Classifier.load(stored / "later/classifiers/5")
    classifier.save(tmp_path / "kept", keep_images=True)
    thumbnails = [example.thumbnail for example in Classifier.load(tmp_path / "kept").model_.examples]
    assert all(thumbnails) and thumbnails == [example.thumbnail for example in classifier.model_.examples]

    first, second, *_ = sorted((stored / "photos/ant").iterdir())
    classifier = Classifier.load(stored / "later/classifiers/5_private").partial_fit([first], ["bee"])
    assert classifier.report_.class_sizes == {"ant": 1, "bee": 3, "cat": 2}
    assert classifier.edit(remove=[second]).report_.class_sizes == {"bee": 3, "cat": 2}


def test_a_classifier_of_version_5_that_is_copied_over_a_later_one_is_not_passed_over(stored, tmp_path):
    model = shutil.copytree(stored / "later/classifiers/5", tmp_path / "model")
    Classifier.load(model).save(model)
    shutil.copytree(stored / "later/classifiers/5", model, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"model/1 was copied in after .* either could be meant"):
        Classifier.load(model)


def test_a_backup_inside_a_classifier_of_version_5_outlives_it(stored, tmp_path):
    model = shutil.copytree(stored / "later/classifiers/5", tmp_path / "model")
    shutil.copytree(model / "1", model / "20240101")
    Classifier.load(model).save(model)
    assert (model / "20240101").exists() and not (model / "1").exists() and Classifier.load(model)


def test_a_pickle_of_the_saved_format_gives_its_probabilities(stored, probe_paths, probes):
    classifier = pickle.loads((stored / "later/classifiers/6.pickle").read_bytes())
    assert_same_classifier(classifier, LATER["6"], probe_paths, probes)


def test_the_first_stored_pickle_gives_its_probabilities(stored, probes):
    classifier = pickle.loads((stored / "classifier.pickle").read_bytes())
    assert_same_as_first_release(classifier, MORE["pickle"], stored, probes)


def test_the_outline_of_version_5_spares_tracing_the_fit(stored, monkeypatch):
    monkeypatch.setattr("ifr_jax.classifier.saving._shapes_by_tracing", None)
    assert Classifier.load(stored / "later/classifiers/5").classes_.tolist() == CLASSES


def test_the_first_recipe_gives_its_probabilities_from_an_outline_without_offsets(stored, probe_paths):
    classifier = Classifier.load(stored / "later/classifiers/5_first_recipe")
    expected = json.loads((STORED / "classifier_5.json").read_text())["probabilities"]
    np.testing.assert_allclose(classifier.predict_proba(probe_paths), expected, atol=2e-3)
