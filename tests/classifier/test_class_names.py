"""Class names as evidence: their weight, and a classifier that uses them."""

import shutil

import jax
import numpy as np
import pytest
import scipy.special
from PIL import Image

from ifr_jax import Classifier, Support, episodes, evaluate, load_backbone
from ifr_jax.backbones.text import load_text_tower, text_vectors
from ifr_jax.classifier import fitting
from ifr_jax.classifier.labels import captions
from ifr_jax.cli.main import main
from ifr_jax.core.class_names import NameScores
from ifr_jax.evaluation import features
from tests.their_models import VISION, saved_model, saved_towers

fit_names = jax.jit(NameScores.fit)


def fitted(seed, labels, signal, scale=1):
    """Returns scores fitted to embeddings that lean towards their names, and all towards the first name."""
    num_classes, rng = max(labels) + 1, np.random.default_rng(seed)
    vectors = np.eye(num_classes, 64, dtype=np.float32)
    embeddings = signal * vectors[labels] + 3 * vectors[0] + rng.normal(size=(len(labels), 64))
    support = Support(embeddings, np.array(labels), num_classes)
    return fit_names(vectors, support, scale * np.eye(num_classes)[labels]), embeddings


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    saved_towers(folder := tmp_path_factory.mktemp("towers"), "CLIPModel")
    return folder


def test_padding_and_absent_classes_change_nothing():
    labels, at = np.array([0, 1, 2] * 3), [0, 4]
    expected, embeddings = fitted(0, labels, 3)
    mask, logits = (
        np.insert(np.ones(9, bool), at, False),
        np.pad(np.eye(3)[labels], ((0, 0), (0, 1)), constant_values=-1e9),
    )
    support = Support(np.insert(embeddings, at, 5, axis=0), np.insert(labels, at, 1), 4, mask=mask)
    found = fit_names(np.eye(4, 64, dtype=np.float32), support, np.insert(logits, at, np.nan, axis=0))
    assert expected.weight > 0
    np.testing.assert_allclose(found(embeddings)[:, :3], expected(embeddings), atol=1e-5)


def test_names_count_as_far_as_the_images_bear_them_out():
    labels = [0, 1, 2, 3] * 3
    weights = {signal: [fitted(seed, labels, signal)[0].weight for seed in range(50)] for signal in (-3, 0, 1, 3)}
    assert not np.any(weights[-3]) and np.count_nonzero(weights[0]) < 15
    assert 0 < 2 * np.median(weights[1]) < np.median(weights[3])


def test_the_weight_follows_the_scale_of_the_methods_logits():
    one, ten = (fitted(0, [0, 1, 2] * 2, 3, scale)[0].weight for scale in (1, 10))
    assert ten == pytest.approx(10 * one) and one > 0


def test_two_images_cannot_bear_out_two_names():
    assert max(fitted(seed, [0, 1], 3)[0].weight for seed in range(20)) < 1e-5


def test_neither_a_favoured_name_nor_a_large_class_takes_the_others_images():
    labels = np.repeat([0, 1, 2], [3, 3, 60])
    scores, embeddings = fitted(0, labels, 8)
    assert (scores(embeddings).argmax(axis=1) == labels).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"names": ["a", "b"]}, "names must be True, False or a mapping"),
        ({"names": {"nothing": "words"}}, "no class has such a label"),
        ({"names": True, "pooling": "mean"}, "leave out pooling='mean'"),
    ],
)
def test_names_that_cannot_be_used_are_refused(towers, bars, settings, message):
    with pytest.raises(ValueError, match=message):
        Classifier(backbone=towers, **settings).fit(bars)


def test_a_backbone_without_a_tower_is_refused(bars, vit, tmp_path):
    saved_model(tmp_path, "ViTModel", **VISION)
    for backbone, message in ((vit, "a loaded backbone lacks"), (tmp_path, "has none; use the backbone 'best'")):
        with pytest.raises(ValueError, match=message):
            Classifier(backbone=backbone, names=True).fit(bars)


@pytest.mark.slow
def test_a_joint_backbone_uses_the_member_with_a_tower(towers, tmp_path):
    saved_model(tmp_path, "ViTModel", **VISION)
    name = f"{tmp_path}+{towers}"
    found, expected = text_vectors(["a cat"], name, load_backbone(name)), load_text_tower(towers)(["a cat"])
    assert not found[:, :16].any()
    np.testing.assert_allclose(found[:, 16:], expected / np.linalg.norm(expected), rtol=1e-5)


@pytest.mark.slow
def test_a_saved_classifier_keeps_the_vectors_and_needs_no_tower(towers, bars, tmp_path, monkeypatch, caplog):
    plain = Classifier("ncc", towers).fit(bars)
    embeddings, labels = plain.model_.vectors, plain.model_.numbers
    means = np.stack([embeddings[labels == k].mean(axis=0) for k in range(2)])
    vectors = means / np.linalg.norm(means, axis=1, keepdims=True)  # A random tower's would get no weight.
    monkeypatch.setattr(fitting, "text_vectors", lambda *_: vectors[::-1])
    assert Classifier("ncc", towers, names=True).fit(bars).model_.names.weight == 0
    assert "do not bear out the classes' names" in caplog.text

    monkeypatch.setattr(fitting, "text_vectors", lambda *_: vectors)
    copy, names = shutil.copytree(towers, tmp_path / "copy"), {plain.classes_[0]: "stripes"}
    named = Classifier("ncc", copy, names=names).fit(bars)
    assert named.model_.names.weight > 0 and not np.allclose(named.model_.held_out, plain.model_.held_out)

    named.save(tmp_path / "model")
    shutil.rmtree(copy)
    loaded, path = Classifier.load(tmp_path / "model"), next(bars.glob("*/*"))
    assert loaded.names == names
    np.testing.assert_array_equal(loaded.model_.names.vectors, vectors)
    np.testing.assert_allclose(loaded.predict_proba(bars), named.predict_proba(bars), atol=1e-6)
    pixels = loaded.model_.backbone.preprocessing.resize(Image.open(path).convert("RGB"))[None]
    logits = jax.jit(lambda model, pixels: model(pixels))(loaded.model_, pixels)
    np.testing.assert_allclose(scipy.special.softmax(logits, axis=1), named.predict_proba([path]), atol=1e-3)


@pytest.mark.slow
def test_siglip_classifies_by_names_alone_and_images_bear_them_out(tmp_path, capsys):
    colours = ["blue", "green", "red", "yellow"]
    for colour in colours:
        (tmp_path / "classes" / colour).mkdir(parents=True)
    (tmp_path / "classes" / "red" / ".DS_Store").touch()
    outputs = f"--output={tmp_path / 'model'}", f"--report={tmp_path / 'page.html'}"
    assert main(["fit", str(tmp_path / "classes"), *outputs, "--backbone=best", "--names"]) == 0
    assert "Only the classes' names are used" in capsys.readouterr().out
    images = [Image.new("RGB", (32, 32), colour) for colour in colours]
    classifier = Classifier.load(tmp_path / "model")
    assert classifier.predict(images).tolist() == colours

    model = classifier.set_params(method="ncc").partial_fit(images, colours).model_
    assert model.names.weight > 0 and model.names(model.vectors).argmax(axis=1).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_names_alone_score_by_cosine_and_are_explained(towers, bars):
    classifier, path = Classifier(backbone=towers, names={1: "a dog"}).fit([], ["cat", 1]), next(bars.glob("*/*"))
    vectors = text_vectors(captions(classifier.classes_.tolist(), {1: "a dog"}), towers, classifier.model_.backbone)
    (embedding,) = classifier.transform([path])
    expected = scipy.special.softmax(100 * vectors @ embedding / np.linalg.norm(embedding))
    np.testing.assert_allclose(classifier.predict_proba([path])[0], expected, atol=1e-3)
    assert len(classifier.explain(path).axes) == 2


@pytest.mark.slow
@pytest.mark.parametrize("has_images", [False, True])
def test_the_words_for_a_class_follow_it_to_its_new_label(towers, bars, has_images):
    data = (bars,) if has_images else ([], ["flat", "upright"])
    classifier = Classifier(backbone=towers, names={"flat": "a dog"}).fit(*data)
    before = classifier.predict_proba(bars)
    classifier.edit(rename={"flat": "level"})
    assert (classifier.names, classifier.classes_.tolist()) == ({"level": "a dog"}, ["level", "upright"])
    np.testing.assert_allclose(classifier.predict_proba(bars), before, atol=1e-3)


@pytest.mark.slow
def test_an_empty_folder_is_a_class_with_the_probability_that_its_name_gets(towers, bars, tmp_path):
    folder, paths = shutil.copytree(bars, tmp_path / "bars"), sorted(bars.glob("*/*"))[::3]
    (folder / "round").mkdir()
    alone = Classifier(backbone=towers, names=True).fit([], ["flat", "round", "upright"]).predict_proba(paths)
    seen = Classifier(backbone=towers, names=True).fit(bars).predict_proba(paths)
    Classifier(backbone=towers, names=True).fit(folder).save(tmp_path / "model")
    mixed = Classifier.load(tmp_path / "model")
    expected = np.insert(seen * (1 - alone[:, 1:2]), 1, alone[:, 1], axis=1)
    np.testing.assert_allclose(np.log(mixed.predict_proba(paths)), np.log(expected), atol=0.01)
    pixels = mixed.model_.backbone.preprocessing.resize(Image.open(paths[0]).convert("RGB"))[None]
    np.testing.assert_allclose(jax.jit(lambda x: mixed.model_.outputs(x)[0])(pixels), expected[:1], atol=1e-3)
    assert "known by name alone:\n  round" in str(mixed.report_)

    mixed.export(tmp_path / "mixed.onnx")  # Which refuses a file that answers otherwise.

    assert mixed.partial_fit(paths[:1], ["flat"]).model_.unseen == ["round"]
    assert mixed.edit(rename={"round": "oval"}).model_.unseen == ["oval"]
    assert mixed.partial_fit(paths[:1], ["oval"]).model_.unseen == []


def test_names_alone_need_the_setting_and_take_no_pool(towers, bars):
    with pytest.raises(ValueError, match="0 images and 2 labels"):
        Classifier(backbone=towers).fit([], ["cat", "dog"])
    with pytest.raises(ValueError, match="need some labelled ones"):
        Classifier(backbone=towers, names=True).fit([], ["cat", "dog"], unlabelled=bars)


@pytest.mark.slow
def test_the_evaluator_adds_the_names_of_each_episodes_classes(towers, tmp_path, monkeypatch):
    rng, data = np.random.default_rng(0), tmp_path / "noise"
    for label in range(6):
        (data / f"class_{label}").mkdir(parents=True)
        colour = rng.integers(108, 148, 3)
        for number in range(12):
            pixels = colour + rng.normal(0, 12, 3) + rng.normal(0, 8, (32, 32, 3))
            Image.fromarray(np.uint8(pixels)).save(data / f"class_{label}" / f"{number}.png")
    plain = Classifier("ncc", towers).fit(data)
    embeddings, labels = plain.model_.vectors, plain.model_.numbers
    means = np.stack([embeddings[labels == k].mean(axis=0) for k in range(6)])
    vectors = means / np.linalg.norm(means, axis=1, keepdims=True)  # Names that say what one image cannot.

    def known(texts, *_):
        return vectors[[captions(plain.classes_.tolist(), True).index(text) for text in texts]]

    monkeypatch.setattr(features, "text_vectors", known)
    monkeypatch.setattr(fitting, "text_vectors", known)
    settings = {"protocol": "4way2shot", "num_episodes": 4}
    without, named = (
        evaluate(
            data,
            "ncc",
            backbone=towers,
            names=names,
            keep_predictions=True,
            workdir=tmp_path / str(names),
            **settings,
        )
        for names in (False, True)
    )
    assert "helped by the classes' names" in repr(named) and named.predictions != without.predictions
    for number, episode in enumerate(episodes(data, **settings)):
        given, truth = (np.take(episode.classes, own) for own in (episode.support_labels, episode.query_labels))
        classifier = Classifier("ncc", towers, names=True).fit(episode.support, given)
        (result,) = (r for r in named.episodes if (r.method, r.episode) == ("ncc", number))
        assert classifier.score(episode.query, truth) == pytest.approx(result.accuracy)
    with pytest.raises(ValueError, match="names"):
        evaluate(data, "ncc", backbone=towers, workdir=tmp_path / "True", **settings)
