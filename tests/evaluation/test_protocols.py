"""All-way episodes, uneven queries, and the episodes as other programs get them."""

import csv
from pathlib import Path

import numpy as np
import pytest

import ifr_jax
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import QUERY_MIXES, Protocol, Sampler, query_counts
from tests.samples import write_classes


def sampler(sizes, protocol, queries="balanced"):
    dataset = Dataset("toy", {f"c{k}": size for k, size in enumerate(sizes)}, read=None, locate=str)
    return Sampler("toy", dataset, Protocol.named(protocol, queries), seed=0)


@pytest.mark.parametrize(("sizes", "per_class"), [([30] * 70, 15), ([30, 9], 4)])
def test_an_all_way_episode_has_every_class(sizes, per_class):
    draw = sampler(sizes, "allway5shot")
    assert draw(3).sizes == (len(sizes), 5 * len(sizes), per_class * len(sizes))


def test_all_ways_of_one_class_are_refused():
    with pytest.raises(ValueError, match="has 1 classes, and protocol allway1shot needs 2"):
        sampler([9], "allway1shot")
    with pytest.raises(ValueError, match="Unknown queries 'skewed'"):
        sampler([9, 9], "allway1shot", "skewed")


@pytest.mark.parametrize("protocol", ["standard", "1shot", "5way5shot", "allway2shot"])
@pytest.mark.parametrize("queries", ["dirichlet", "half"])
def test_uneven_queries_keep_the_support_and_their_classes(protocol, queries):
    sizes = [20, 21, 60, 24, 20, 100, 33]
    classes, balanced, uneven = np.repeat(range(7), sizes), sampler(sizes, protocol), sampler(sizes, protocol, queries)
    for index in range(50):
        even, episode = balanced(index), uneven(index)
        ways, images = even.sizes.num_classes, np.concatenate([episode.support, episode.query])
        np.testing.assert_array_equal(episode.support, even.support)
        assert len(set(images)) == len(images)
        labels = np.concatenate([episode.support_labels, episode.query_labels])
        assert len(set(zip(classes[images], labels, strict=True))) == ways
        if queries == "half":
            assert len(set(episode.query_labels)) == ways - ways // 2 and set(episode.query) < set(even.query)
        else:
            assert len(episode.query) == len(even.query)


def test_dirichlet_shares_have_concentration_two():
    rng = np.random.default_rng(0)
    shares = np.array([query_counts("dirichlet", 200, np.full(5, 1000), rng) for _ in range(3000)]) / 1000
    np.testing.assert_allclose(shares.var(axis=0), 0.2 * 0.8 / (5 * 2 + 1), rtol=0.1)


def test_classes_with_nothing_to_spare_stay_balanced():
    for seed in range(200):
        assert query_counts("dirichlet", 3, np.full(4, 3), np.random.default_rng(seed)).tolist() == [3] * 4


def test_the_uneven_episodes_never_change():
    found = [
        np.bincount(sampler([60] * 5, "5way1shot", mix)(0).query_labels, minlength=5).tolist() for mix in QUERY_MIXES
    ]
    assert found == [[15, 15, 15, 15, 15], [9, 23, 12, 17, 14], [15, 15, 15, 0, 0]]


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
            expected.append(("odd", "ncc", number, path, Path(path).parent.name, episode.classes[best]))
    assert [row for row in evaluation.predictions if row.method == "ncc"] == expected

    def read(name):
        return list(csv.DictReader((tmp_path / "out" / name).read_text(encoding="utf-8").splitlines()))

    kept = read("predictions.csv")
    assert {row["label"] for row in kept} <= {"'=sum", "a,b", "größe", "d"}
    for line in read("episodes.csv"):
        own = [row for row in kept if (row["method"], row["episode"]) == (line["method"], line["episode"])]
        assert len(own) == int(line["num_query"])
        assert np.mean([row["label"] == row["prediction"] for row in own]) == float(line["accuracy"])


def test_kept_predictions_quote_a_name_at_which_a_spreadsheet_may_split(run, tmp_path):
    names = ["a\r=1", "b\t=1", "c;=1"]
    folder = write_classes(tmp_path / "odd", dict.fromkeys(names, 2))
    run("ncc", folder, protocol="allway1shot", num_episodes=1, keep_predictions=True, workdir=tmp_path / "out")
    with (tmp_path / "out" / "predictions.csv").open(newline="", encoding="utf-8") as file:
        assert sorted(row["label"] for row in csv.DictReader(file)) == names
        file.seek(0)
        text = file.read()
    assert all(f',"{name}",' in text for name in names)
