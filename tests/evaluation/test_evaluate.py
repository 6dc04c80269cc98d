"""The evaluator, from folders to results, with a one-layer backbone on tiny images."""

import csv
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from ifr_jax import Support
from ifr_jax.backbones.contract import wrap
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler, Sizes
from ifr_jax.data.sources import open_dataset
from ifr_jax.evaluation import runner
from ifr_jax.evaluation.results import EpisodeResult, summarise
from ifr_jax.evaluation.schedule import Schedule, bucket
from ifr_jax.features import embedder
from ifr_jax.methods import IFR, NCC, URL, IFRRelease, Method, Needs, Representation
from tests.samples import OneLayer, logits_of, write_classes

LIVE = IFR(alpha=0.5, init_scale=1.0, num_steps=2)


def accuracies(evaluation, method):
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


def test_the_shortcut_embeds_no_views_and_reuses_nccs_pass(run, embedded):
    run("ncc")
    evaluation = run({"ifr": IFR(num_steps=5)})
    assert evaluation.summary["results"]["shapes"]["accuracy"]["ifr"]["paths"] == {"shortcut": 4}
    assert {view for _, view in embedded} == {None}
    assert sum(embedded.values()) - len(embedded) <= 6  # The first episode's support, as maps.


def test_episodes_choose_their_own_path(run, monkeypatch):
    monkeypatch.setattr(IFR, "_attention_is_inert", lambda self, support: support.num_classes == 5)
    methods = {"auto": IFR(num_steps=2), "dense": IFR(num_steps=2, attention="dense")}
    evaluation = run({"auto": methods["auto"]}, protocol="standard", num_episodes=6)
    assert {(e.num_classes, e.path) for e in evaluation.episodes} == {(5, "shortcut"), (6, "dense")}
    dense = run({"dense": methods["dense"]}, protocol="standard", num_episodes=6)
    assert accuracies(evaluation, "auto") == accuracies(dense, "dense")


def test_the_cache_follows_content_not_names(run, shapes, embedded, tmp_path):
    everything = {"protocol": "6way2shot", "num_episodes": 1}
    first = run(**everything)
    moved = shutil.copytree(shapes, tmp_path / "moved")
    assert accuracies(run(datasets=moved, **everything), "ncc") == accuracies(first, "ncc")
    assert embedded.total() == 36
    Image.new("RGB", (4, 4), "red").save(shapes / "class0" / "0.png")
    run(**everything)
    assert embedded.total() == 37
    run(backbone=OneLayer(image_size=24), **everything)
    assert embedded.total() == 73
    run(backbone=OneLayer(seed=1), **everything)
    assert embedded.total() == 109


def test_a_view_depends_on_seed_image_and_number_alone(backbone):
    embed, image = embedder.Embedder(wrap(backbone)), np.random.default_rng(0).random((16, 16, 3), np.float32)

    def view(hashes, seed=0, number=0):
        spec = embedder.View(seed, number, IFR().augmentations)
        return embed([image] * len(hashes), (IFR().needs.representation,), spec, hashes)[0]

    alone = view([b"a"])[0]
    other_image, among_others = view([b"b", b"a"])
    np.testing.assert_allclose(among_others, alone, atol=1e-6)
    for different in (other_image, view([b"a"], seed=1)[0], view([b"a"], number=1)[0]):
        assert np.abs(different - alone).max() > 1e-3


def test_results_are_written_with_their_settings(run, shapes, tmp_path):
    formula = write_classes(tmp_path / "=1+1", dict.fromkeys("abc", 3))
    per_dataset = {"=1+1": {"url": URL(learning_rate=np.float32(0.25), num_steps=2)}}
    options = {"datasets": [shapes, formula], "per_dataset": per_dataset, "workdir": tmp_path / "out"}
    evaluation = run({"ncc": NCC(), "url": URL(num_steps=2)}, **options)

    header, *rows = csv.reader((tmp_path / "out" / "episodes.csv").read_text().splitlines())
    assert header == ["dataset", "method", "episode", "num_classes", "num_support", "num_query", "accuracy"]
    assert rows[5] == ["shapes", "url", "1", "3", "6", "12", str(evaluation.episodes[5].accuracy)]
    assert (len(rows), rows[-1][0]) == (16, "'=1+1")
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary == evaluation.summary
    assert (summary["format_version"], summary["precision"], summary["config"]["image_size"]) == (4, "highest", 16)
    assert summary["config"]["methods"]["url"] == {"method": "url", "learning_rate": 1.0, "num_steps": 2}
    assert summary["config"]["per_dataset"]["=1+1"]["url"]["learning_rate"] == 0.25
    assert summary["results"]["shapes"]["accuracy"]["ncc"]["mean"] == np.mean([float(row[6]) for row in rows[:4]])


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


def test_seeds_follow_one_another(run):
    methods = {"live": LIVE.replace(init="xavier")}
    both = run(methods, seed=3, num_seeds=2)
    first, second = (run(methods, seed=seed).episodes for seed in (3, 4))
    assert both.episodes == first + [e._replace(episode=e.episode + 4) for e in second]
    assert len({e.images for e in both.episodes}) == 8


def test_accuracy_by_step_is_that_of_fewer_steps(run):
    evaluation = run({"ncc": NCC(), "url": URL(learning_rate=50.0, num_steps=3)}, steps=[3, 0, 1, 9])
    accuracy = evaluation.summary["results"]["shapes"]["accuracy"]
    one_step = run({"url": URL(learning_rate=50.0, num_steps=1)}).summary["average"]["accuracy"]["url"]
    assert accuracy["url"]["by_step"] == {"0": accuracy["ncc"], "1": one_step}
    assert one_step != accuracy["ncc"] and len(evaluation.episodes) == 8


def test_variants_that_come_to_the_same_method_run_once(run, monkeypatch):
    calls, original = [], runner.Program.__call__
    monkeypatch.setattr(
        runner.Program, "__call__", lambda *arguments: calls.extend(arguments[0]._methods) or original(*arguments)
    )
    base = IFR(num_steps=2)
    methods = {"a": base, "b": base.replace(alpha=1e-3, num_views=2), "c": base.replace(learning_rate=1.0)}
    assert len(run(methods).episodes) == 12
    assert len(calls) == 8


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
    assert seeing.summary["config"]["methods"] == {"mine": {"method": "NearestPosition", "scale": 1.0}}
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


def test_every_dataset_is_checked_before_any_is_adapted_to(run, shapes, tmp_path, monkeypatch):
    monkeypatch.delattr(runner.Program, "__call__")
    broken = write_classes(tmp_path / "broken", dict.fromkeys("abc", 3))
    (broken / "c" / "2.png").write_bytes((broken / "c" / "2.png").read_bytes()[:60])
    with pytest.raises(ValueError, match=r"Cannot read image .*broken/c/2\.png"):
        run(datasets=[shapes, broken])


def test_intervals_and_paired_differences():
    scores = {("a", "x"): [0.2, 0.6], ("a", "y"): [0.3, 0.7], ("b", "x"): [0.5, 0.5], ("b", "y"): [0.5, 0.9]}
    results = [EpisodeResult(*key, i, 5, 5, 5, s, None) for key in scores for i, s in enumerate(scores[key])]
    summary, width = summarise(results), 1.96 * 0.2 / 2**0.5
    assert summary["results"]["a"]["accuracy"]["x"] == pytest.approx({"mean": 0.4, "ci95": width})
    pair = {"method": "y", "baseline": "x"}
    assert summary["results"]["a"]["differences"] == [pytest.approx({**pair, "mean": 0.1, "ci95": 0})]
    assert summary["average"]["differences"] == [pytest.approx({**pair, "mean": 0.15, "ci95": width / 2})]


def test_buckets_hold_their_episodes_and_are_few():
    largest = Sizes(50, 500, 500)
    episodes = [Sizes(min(n, 50), n, 10 * min(n, 50)) for n in range(5, 501)]
    buckets = [bucket(sizes, largest) for sizes in episodes]
    assert np.greater_equal(buckets, episodes).all()
    assert len(set(buckets)) == 11
    assert bucket(Sizes(5, 25, 75), Sizes(5, 25, 75)) == (5, 25, 75)


@pytest.mark.parametrize(
    ("method", "num_episodes", "sizes"),
    [
        (URL(), 100, {64, 128, 256, 384, 500}),
        (URL(), 300, {16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 500}),
        (IFRRelease(), 100, {16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 500}),
    ],
)
def test_only_a_quick_method_in_a_short_run_has_coarse_buckets(method, num_episodes, sizes):
    dataset = Dataset("", dict.fromkeys(map(str, range(20)), 100), bytes, str)
    schedule = Schedule({0: Sampler("set", dataset, Protocol.named("standard"), 0)}, num_episodes)
    episodes = [schedule[0]._replace(support=np.arange(n)) for n in range(5, 501)]
    assert {schedule.bucket(episode, method.needs).num_support for episode in episodes} == sizes


def test_the_split_is_the_one_asked_for(run, tmp_path):
    write_classes(tmp_path / "set/val", dict.fromkeys("abc", 3))
    write_classes(tmp_path / "set/test", dict.fromkeys("defg", 3))
    summary = run(datasets=tmp_path / "set", split="valid").summary
    assert summary["datasets"]["set"]["description"] == "9 images of 3 classes, read as val/CLASS/IMAGE"


def test_a_backbones_temperature_is_used_and_recorded(run):
    backbone = OneLayer()
    backbone.temperature = 0.25
    assert run("fewture", backbone=backbone).summary["config"]["methods"]["fewture"]["temperature"] == 0.25
