"""Seeds, buckets, and the episodes as other programs get them."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifr_jax
from ifr_jax import Classifier
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import QUERY_MIXES, Protocol, Sampler, Sizes
from ifr_jax.evaluation.schedule import Schedule, bucket
from ifr_jax.methods import IFR, URL, IFRRelease, Method, static
from tests.samples import write_classes

LIVE = IFR(alpha=0.5, init_scale=1.0, num_steps=2)


def test_seeds_follow_one_another(run):
    methods = {"live": LIVE.replace(init="xavier")}
    both = run(methods, seed=3, num_seeds=2)
    first, second = (run(methods, seed=seed).episodes for seed in (3, 4))
    assert both.episodes == first + [e._replace(episode=e.episode + 4) for e in second]
    assert len({e.images for e in both.episodes}) == 8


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


@pytest.mark.parametrize("queries", QUERY_MIXES)
def test_a_rival_given_the_episodes_makes_the_kept_predictions(run, backbone, tmp_path, queries):
    folder = write_classes(tmp_path / "odd", {"=sum": 22, "a,b": 30, "größe": 25, "d": 40})
    options = {"protocol": "allway2shot", "queries": queries, "num_episodes": 3, "seed": 7}
    evaluation = run("ncc,bd_cspn", folder, **options, keep_predictions=True, workdir=tmp_path / "out")

    embedded, expected = ifr_jax.embed(folder, backbone), []
    vectors = dict(zip(embedded.paths, embedded.features, strict=True))
    for number, episode in enumerate(ifr_jax.episodes(folder, **options)):
        assert episode.read(episode.query[0]) == Path(episode.query[0]).read_bytes()
        assert episode.query_labels != sorted(episode.query_labels)
        means = np.eye(4)[episode.support_labels].T @ [vectors[path] for path in episode.support]
        for path in episode.query:
            best = np.argmax(means @ vectors[path] / np.linalg.norm(means, axis=1))
            image = Path(path).relative_to(folder)
            expected.append(("odd", "ncc", number, image.as_posix(), image.parent.name, episode.classes[best]))
    assert [row for row in evaluation.predictions if row.method == "ncc"] == expected

    def read(name):
        return list(csv.DictReader((tmp_path / "out" / name).read_text(encoding="utf-8").splitlines()))

    kept = read("predictions.csv")
    assert {row["label"] for row in kept} <= {"'=sum", "a,b", "größe", "d"}
    for line in read("episodes.csv"):
        own = [row for row in kept if (row["method"], row["episode"]) == (line["method"], line["episode"])]
        assert len(own) == int(line["num_query"])
        assert np.mean([row["label"] == row["prediction"] for row in own]) == float(line["accuracy"])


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
