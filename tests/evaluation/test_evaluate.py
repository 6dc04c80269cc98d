"""The evaluator, from folders to results, with a one-layer backbone on tiny images."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from ifr_jax import Classifier, Support, load_backbone
from ifr_jax.backbones.contract import wrap
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import open_dataset
from ifr_jax.evaluation.scoring import Program
from ifr_jax.methods import IFR, NCC, URL, IFRRelease, Method, Needs, Representation
from tests.samples import OneLayer, logits_of, write_classes

LIVE = IFR(alpha=0.5, init_scale=1.0, num_steps=2)


def accuracies(evaluation, method="ncc"):
    return [episode.accuracy for episode in evaluation.episodes if episode.method == method]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 3])
def test_padded_batches_equal_fitting_each_episode_by_hand(run, shapes, backbone, batch_size):
    # With no augmentation a view is the image, so the plain loop can supply it.
    methods = {"ncc": NCC(), "ifr": IFR(num_steps=5), "live": LIVE.replace(augmentations=())}
    evaluation = run(methods, protocol="5shot" if batch_size else "standard", num_episodes=5, batch_size=batch_size)

    dataset, preprocessing = open_dataset(str(shapes)), backbone.preprocessing
    pixels = np.stack([preprocessing.resize(Image.open(dataset.locate(image))) for image in range(36)])
    maps = np.asarray(backbone(preprocessing.normalise(pixels)))
    sampler = Sampler("shapes", dataset, Protocol.named(evaluation.summary["config"]["protocol"]), seed=0)
    for result in evaluation.episodes:
        episode = sampler(result.episode)
        support = Support(
            maps[episode.support], episode.support_labels, result.num_classes, maps[None, episode.support]
        )
        predicted = logits_of(methods[result.method], support, maps[episode.query]).argmax(axis=1)
        assert result.accuracy == np.mean(np.asarray(predicted) == episode.query_labels)
        assert (result.num_support, result.num_query) == (len(episode.support), len(episode.query))
    assert len({result.accuracy for result in evaluation.episodes}) > 2


def test_each_image_and_view_is_embedded_once(run, embedded):
    methods = {"ncc": NCC(), "live": LIVE, "release": IFRRelease(num_steps=2)}
    first = run(methods)
    assert set(embedded.values()) == {1}
    assert len({view for _, view in embedded}) == 2
    embedded.clear()
    assert run(methods).episodes == first.episodes
    assert not embedded


def test_a_datasets_own_settings_are_used(run, shapes, caplog):
    methods = {"ncc": NCC(), "url": URL(learning_rate=1e30, num_steps=2)}
    own = {"url": URL(learning_rate=0.0, num_steps=2)}
    evaluation = run(methods, shapes.rename(shapes.with_name("set.v2")), per_dataset={"set_v2": own, "absent": own})
    assert accuracies(evaluation, "url") == accuracies(evaluation, "ncc")
    assert list(evaluation.summary["config"]["per_dataset"]) == ["set.v2"]
    assert "Settings for absent are not used" in caplog.text


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({(0.1, 1): NCC()}, "name must be text"),
        ({"mine": NCC}, "give an instance"),
        ([NCC()], "Give each method a name"),
        ("ncc, ulr", "Unknown method 'ulr'"),
    ],
)
def test_methods_are_checked_first(run, methods, message):
    with pytest.raises(ValueError, match=message):
        run(methods)


def test_logits_that_are_not_finite_are_an_error_not_an_accuracy(run):
    with pytest.raises(ValueError, match="Method wild gave logits that are not finite on episode"):
        run({"wild": LIVE.replace(init_scale=1e30)})


def test_accuracy_by_step_is_that_of_fewer_steps(run):
    evaluation = run({"ncc": NCC(), "url": URL(learning_rate=50.0, num_steps=3)}, steps=[3, 0, 1, 9])
    accuracy = evaluation.summary["results"]["shapes"]["accuracy"]
    one_step = run({"url": URL(learning_rate=50.0, num_steps=1)}).summary["average"]["accuracy"]["url"]
    assert accuracy["url"]["by_step"] == {"0": accuracy["ncc"], "1": one_step}
    assert one_step != accuracy["ncc"] and len(evaluation.episodes) == 8


class NearestPosition(Method):
    """A user's own method, which reads whole maps."""

    scale: float = 1.0

    @property
    def needs(self):
        return Needs(Representation.MAPS)

    def _fit(self, support, key):
        return support

    def _predict(self, support, maps):
        distances = ((maps[:, None] - support.features) ** 2).sum(axis=(2, 3, 4))
        members = (support.labels == np.arange(support.num_classes)[:, None]) & support.mask
        return -self.scale * jnp.where(members, distances[:, None], 1e9).min(axis=-1)


class Flat(nnx.Module):
    """A user's own backbone, which gives vectors and has a static switch."""

    def __init__(self, blind):
        self.preprocessing, self.blind = OneLayer().preprocessing, blind
        self.linear = nnx.Linear(16 * 16 * 3, 40, rngs=nnx.Rngs(0))

    def __call__(self, images):
        return self.linear(images.reshape(len(images), -1)) * (0 if self.blind else 1)


def test_a_users_own_method_and_backbone_are_evaluated(run):
    options = {"protocol": "2way3shot", "num_episodes": 10}
    seeing, blind = (run({"mine": NearestPosition()}, backbone=Flat(blind), **options) for blind in (False, True))
    assert seeing.summary["config"]["methods"] == {"mine": {"method": "NearestPosition", "revision": 1, "scale": 1.0}}
    assert np.mean(accuracies(seeing, "mine")) > 0.6
    assert set(accuracies(blind, "mine")) == {0.5}  # The same weights, yet not the other one's cached features.
    with pytest.raises(ValueError, match="A function is not a backbone"):
        run(backbone=lambda images: images)


def test_imagenet_results_of_a_backbone_that_saw_imagenet_are_flagged(run, shapes, tmp_path):
    imagenet, backbone = write_classes(tmp_path / "any", {f"n0123456{k}": 3 for k in range(3)}), OneLayer()
    assert "Warning" not in str(run(datasets=imagenet))
    backbone.saw_imagenet = True
    evaluation = run(datasets=[shapes, imagenet], backbone=backbone)
    assert [bool(dataset["warning"]) for dataset in evaluation.summary["datasets"].values()] == [False, True]
    assert "Warning: The backbone was trained on all of ImageNet" in str(evaluation)
    unknown = wrap(OneLayer())
    unknown.facts = dataclasses.replace(unknown.facts, saw_imagenet=None)
    printed = str(run(datasets=imagenet, backbone=unknown))
    assert "training data is unknown" in printed and "ImageNet" not in printed


def test_every_dataset_is_checked_before_any_is_adapted_to(run, shapes, tmp_path, monkeypatch):
    monkeypatch.delattr(Program, "__call__")
    broken = write_classes(tmp_path / "broken", dict.fromkeys("abc", 3))
    (broken / "c" / "2.png").write_bytes((broken / "c" / "2.png").read_bytes()[:60])
    with pytest.raises(ValueError, match=r"Cannot read image .*broken/c/2\.png"):
        run(datasets=[shapes, broken])


def test_the_split_is_the_one_asked_for(run, tmp_path):
    write_classes(tmp_path / "set/val", dict.fromkeys("abc", 3))
    write_classes(tmp_path / "set/test", dict.fromkeys("defg", 3))
    summary = run(datasets=tmp_path / "set", split="valid").summary
    assert summary["datasets"]["set"]["description"] == "9 images of 3 classes, read as val/CLASS/IMAGE"


def test_a_backbones_temperature_is_used_and_recorded(run):
    backbone = OneLayer()
    backbone.temperature = 0.25
    assert run("fewture", backbone=backbone).summary["config"]["methods"]["fewture"]["temperature"] == 0.25


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.fixture
def tokens(shapes, vit):
    dataset = open_dataset(str(shapes))
    pixels = np.stack([vit.preprocessing.resize(Image.open(dataset.locate(image))) for image in range(36)])
    return np.asarray(jax.jit(type(vit).tokens)(vit, vit.preprocessing.normalise(pixels)))


def test_the_evaluator_pools_by_the_class_token_unless_told_otherwise(run, shapes, vit, tokens):
    def by_hand(vectors):
        episodes = map(Sampler("shapes", open_dataset(str(shapes)), Protocol.named("3way2shot"), 0), range(4))
        for support, _, query, labels in episodes:
            means = vectors[support].reshape(3, 2, -1).mean(axis=1)
            yield np.mean((vectors[query] @ unit(means).T).argmax(axis=1) == labels)

    expected = {None: list(by_hand(tokens[:, 0])), "mean": list(by_hand(tokens[:, 1:].mean(axis=1)))}
    assert expected[None] != expected["mean"]
    for pooling, accuracies in expected.items():
        evaluation = run(backbone=vit, pooling=pooling)
        assert [episode.accuracy for episode in evaluation.episodes] == accuracies
        assert evaluation.summary["config"]["pooling"] == (pooling or "embedding")
    assert vit.facts.pooling == "embedding"
    with pytest.raises(ValueError, match="Unknown pooling 'max'"):
        run(backbone=vit, pooling="max")


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_a_classifier_keeps_its_pooling(pooling, shapes, vit, tokens, tmp_path):
    write_converted(vit, tmp_path / "vit")
    flags = [] if pooling is None else [f"--pooling={pooling}"]
    assert (
        main(
            ["fit", str(shapes), f"--output={tmp_path / 'm'}", f"--backbone={tmp_path / 'vit'}", "--method=ncc", *flags]
        )
        == 0
    )
    loaded, vectors = Classifier.load(tmp_path / "m"), tokens[:, 1:].mean(axis=1) if pooling else tokens[:, 0]
    cosines = unit(vectors) @ unit(vectors.reshape(6, 6, -1).mean(axis=1)).T
    np.testing.assert_allclose(
        loaded.predict_proba(shapes), jax.nn.softmax(10 * loaded.model_.scale * cosines), atol=2e-3
    )
    assert loaded.pooling == pooling


@pytest.mark.slow
def test_a_trained_backbone_keeps_the_pooling_that_it_was_trained_with(shapes, vit, tmp_path, capsys):
    write_converted(vit, tmp_path / "vit")
    keys = [f"datasets={shapes}", f"backbone={tmp_path / 'vit'}", "num_steps=1", "supervised.batch_size=8"]

    def train(name, *more):
        return main(["train", f"--workdir={tmp_path / name}", *(f"--config.{key}" for key in (*keys, *more))])

    assert [train("own"), train("mean", "pooling=mean"), train("mean")] == [0, 0, 0]
    own, mean = (load_backbone(tmp_path / name) for name in ("own", "mean"))
    assert (own.facts.pooling, mean.facts.pooling) == ("embedding", "mean")
    assert np.abs(own.cls_token[...] - mean.cls_token[...]).max() > 1e-4
    assert json.loads((tmp_path / "mean/evaluate.json").read_text())["pooling"] == "mean"
    assert train("mean", "pooling=embedding") == 2 and "a different pooling" in capsys.readouterr().err


class CountsThePool(NCC):
    """Is `ncc` if it is given exactly the episode's real queries, and otherwise gives the first class."""

    needs = Needs(Representation.POOLED, unlabelled=True)

    def _fit(self, support, key, unlabelled):
        has_all = unlabelled.mask.sum() == 3 * support.members.any(axis=1).sum()
        return super()._fit(support, key), has_all, unlabelled.features

    def _predict(self, learned, features):
        prototypes, has_all, pool = learned
        return super()._predict(prototypes, features) * (has_all & (pool == features).all())


def test_a_method_that_asks_gets_the_episodes_queries_with_their_padding_masked(run):
    evaluation = run({"ncc": NCC(), "pool": CountsThePool()}, protocol="standard", num_episodes=6)
    plain, pooled = ([e.accuracy for e in evaluation.episodes if e.method == name] for name in ("ncc", "pool"))
    assert plain == pooled and {episode.num_classes for episode in evaluation.episodes} == {5, 6}
