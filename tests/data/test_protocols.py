"""All-way episodes, and uneven queries."""

import numpy as np
import pytest

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import QUERY_MIXES, Protocol, Sampler, query_counts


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
    assert found == [[15, 15, 15, 15, 15], [9, 23, 12, 17, 14], [15, 15, 15, 0, 0], [18, 9, 14, 18, 16]]
