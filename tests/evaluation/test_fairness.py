"""Every method gets the backbone's best vector, and none can read a query's label from its place."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import open_dataset
from ifr_jax.evaluation.workdir import read_runs
from ifr_jax.methods import NCC, Method, Needs, Representation, static
from ifr_jax.reporting.sections import merge
from tests.samples import write_classes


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


def test_a_workdir_keeps_its_pooling_and_reports_do_not_mix_the_two(run, vit, tmp_path):
    first = run(backbone=vit, pooling="mean", workdir=tmp_path / "vit/mean")
    assert run(backbone=vit, workdir=tmp_path / "vit/mean") == first
    with pytest.raises(ValueError, match="holds results with different pooling"):
        run(backbone=vit, pooling="embedding", workdir=tmp_path / "vit/mean")
    run(backbone=vit, workdir=tmp_path / "vit/embedding")
    assert len(merge(read_runs(tmp_path / "vit"))) == 2
    with pytest.raises(ValueError, match="holds results with different pooling"):
        run(backbone=vit.with_pooling("mean"), workdir=tmp_path / "vit/embedding")


def test_pooling_sets_nothing_apart_where_the_embedding_is_the_mean(run, tmp_path):
    for pooling in ("mean", "embedding"):
        run(pooling=pooling, workdir=tmp_path / "runs" / pooling)
    assert len(merge(read_runs(tmp_path / "runs"))) == 1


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


class ByPosition(Method):
    """Takes the queries to come class by class, `run_length` of each, and never looks at them."""

    run_length: int = static(15)

    def _fit(self, support, key):
        return support.members.any(axis=1)

    def _predict(self, present, features):
        return jax.nn.one_hot(jnp.arange(len(features)) // self.run_length, len(present))


def test_a_method_that_reads_only_positions_is_at_chance(run, backbone, tmp_path):
    folder = write_classes(tmp_path / "many", dict.fromkeys("abcde", 16))
    evaluation = run({"cheat": ByPosition()}, folder, protocol="5way1shot", num_episodes=20)
    assert evaluation.summary["average"]["accuracy"]["cheat"]["mean"] == pytest.approx(0.2, abs=0.04)
    assert len({episode.accuracy for episode in evaluation.episodes}) > 3
    assert Classifier(ByPosition(3), backbone).fit(folder).report_.accuracy < 0.4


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
