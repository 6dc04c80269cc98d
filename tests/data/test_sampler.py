import collections
import dataclasses
import itertools
import shutil

import numpy as np
import pytest

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler, variable_sizes
from ifr_jax.data.sources import open_dataset
from ifr_jax.data.sources.records import read_spec
from tests.records import write_records

ALPHABETS = [20, 26, 26, 26, 26, 26, 45, 45, 41, 26, 47, 40, 30, 45, 46, 28, 23, 25, 42, 26]


def sampler_of(sizes, protocol="standard", groups=(), seed=0, nodes=()):
    bounds = itertools.pairwise([0, *itertools.accumulate(groups)])
    spans = {f"g{index}": range(*pair) for index, pair in enumerate(bounds)}
    dataset = Dataset("", {f"c{index}": size for index, size in enumerate(sizes)}, bytes, str, spans)
    dataset = dataclasses.replace(dataset, nodes={f"n{index}": leaves for index, leaves in enumerate(nodes)})
    return Sampler("toy", dataset, Protocol.named(protocol), seed)


@pytest.mark.parametrize(
    ("sizes", "beta", "log_weights", "queries", "budget", "shots"),
    [
        ([20] * 5, 0.5, [0] * 5, 10, 30, [6] * 5),
        ([6, 20, 50, 100, 400], 0.5, [0] * 5, 3, 135, [2, 5, 12, 23, 91]),
        ([6, 20, 50, 100, 400], 0.9, [0.6, 0.6, 0, 0, -0.6], 3, 241, [3, 17, 29, 57, 125]),
        ([1000] * 50, 0.99, [0] * 50, 10, 500, [10] * 50),
        ([100] * 5, 0.0, [0] * 5, 10, 5, [1] * 5),
        ([1000] * 5, 0.999, [0.69] + [-0.69] * 4, 10, 500, [247, 63, 63, 63, 63]),
    ],
)
def test_sizes_match_meta_datasets_own(sizes, beta, log_weights, queries, budget, shots):
    found = variable_sizes(np.array(sizes), beta, np.array(log_weights), Protocol.named("standard"))
    assert (*found[:2], found[2].tolist()) == (queries, budget, shots)


@pytest.mark.parametrize(
    ("sampler", "means", "deviations"),
    [
        (sampler_of([20] * 659, groups=ALPHABETS), (18.9, 91.5, 189.0), (9.8, 71.1, 97.6)),
        (sampler_of([100] * 15), (10.0, 337.8, 99.8), (3.2, 163.2, 31.7)),
        (sampler_of([120] * 7), (6.0, 284.8, 59.9), (0.8, 153.2, 8.2)),
        (sampler_of([100] * 100), (27.5, 415.7, 274.9), (13.2, 131.8, 132.5)),
    ],
    ids=["omniglot", "aircraft", "dtd", "cifar100"],
)
def test_standard_episodes_have_the_benchmarks_statistics(sampler, means, deviations):
    check_statistics(sampler, means, deviations)


def check_statistics(sampler, means, deviations):
    """Compares ways, support images and queries with those of 5,000 episodes, and returns the fewest ways."""
    sizes = np.array([sampler(index).sizes for index in range(600)])
    error = np.array(deviations) * np.sqrt(1 / 600 + 1 / 5000)
    np.testing.assert_array_less(np.abs(sizes.mean(axis=0) - means), 4 * error)
    np.testing.assert_allclose(sizes.std(axis=0), deviations, rtol=0.12)
    assert np.less_equal(sizes, sampler.largest).all()
    return sizes[:, 0].min()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "first_id", "num_images", "ways", "means", "deviations"),
    [
        ("ilsvrc_2012", 870, 165_682, (6, 50), (14.8, 379.0, 148.3), (11.4, 154.9, 114.4)),
        ("omniglot", 964, 13_180, (5, 47), (18.9, 91.5, 189.0), (9.8, 71.1, 97.6)),
        ("aircraft", 85, 1_500, (5, 15), (10.0, 337.8, 99.8), (3.2, 163.2, 31.7)),
        ("cu_birds", 170, 1_770, (5, 30), (17.5, 311.2, 174.5), (7.5, 167.9, 75.4)),
        ("dtd", 40, 840, (5, 7), (6.0, 284.8, 59.9), (0.8, 153.2, 8.2)),
        ("quickdraw", 293, 7_710_295, (5, 50), (27.5, 420.1, 275.2), (13.4, 130.1, 133.7)),
        ("fungi", 1194, 13_116, (5, 50), (27.4, 358.1, 100.7), (13.3, 161.3, 43.9)),
        ("vgg_flower", 86, 1_425, (5, 16), (10.5, 291.0, 104.8), (3.4, 163.6, 34.5)),
        ("traffic_sign", 0, 39_209, (5, 43), (24.3, 416.4, 242.8), (11.2, 134.6, 111.9)),
        ("mscoco", 40, 346_980, (5, 40), (22.4, 412.0, 224.5), (10.3, 137.7, 103.4)),
    ],
)
def test_the_real_specs_give_the_benchmarks_statistics(
    real_specs, tmp_path, name, first_id, num_images, ways, means, deviations
):
    spec = shutil.copy(real_specs / f"{name}_dataset_spec.json", tmp_path / "dataset_spec.json")
    for class_id in range(first_id, first_id + len(read_spec(spec, "test").class_sizes)):
        (tmp_path / f"{class_id}.tfrecords").write_text("never read")
    dataset = open_dataset(str(tmp_path))
    assert (dataset.meta_dataset, dataset.num_images) == (name, num_images)
    sampler = Sampler(name, dataset, Protocol.named("standard"), 0)
    assert (check_statistics(sampler, means, deviations), sampler.largest.num_classes) == ways


@pytest.mark.parametrize(
    ("split", "num_classes", "num_eligible"), [("train", 712, 113), ("valid", 158, 18), ("test", 130, 15)]
)
def test_imagenets_graphs_have_the_benchmarks_nodes(real_specs, split, num_classes, num_eligible):
    spec = read_spec(real_specs / "ilsvrc_2012_dataset_spec.json", split)
    assert len(spec.class_sizes) == num_classes and all(
        name[0] == "n" and name[1:].isdigit() for name in spec.class_sizes
    )
    assert sum(5 <= len(leaves) <= 392 for leaves in spec.nodes.values()) == num_eligible


def test_an_episode_takes_all_that_it_may_of_one_eligible_node():
    nodes = [range(4), [0, 2, 4, 6, 8], range(3, 10), range(100, 492), range(393)]
    sampler = sampler_of([2] * 500, nodes=nodes)
    drawn = [tuple(sorted((sampler(index).query // 2).tolist())) for index in range(300)]
    counts = collections.Counter("large" if len(classes) == 50 and classes[0] >= 100 else classes for classes in drawn)
    assert counts == pytest.approx({(0, 2, 4, 6, 8): 100, tuple(range(3, 10)): 100, "large": 100}, abs=30)
    assert len(set(drawn)) == counts["large"] + 2

    one_shot = sampler_of([2] * 500, "1shot", nodes=nodes[2:3])(0)
    assert one_shot.sizes == (5, 5, 5) and set(one_shot.query // 2) < set(range(3, 10))
    assert sampler_of([2] * 500, "20way1shot", nodes=nodes[:2])(0).sizes == (20, 20, 20)


@pytest.mark.parametrize("protocol", ["standard", "5shot", "1shot", "5way5shot", "20way1shot"])
def test_episodes_are_well_formed(protocol):
    sizes = np.random.default_rng(0).choice([6, 9, 25, 400], 70, p=[0.05, 0.05, 0.45, 0.45])
    sampler, class_of = sampler_of(sizes, protocol, groups=(10, 60)), np.repeat(np.arange(70), sizes)
    for episode in map(sampler, range(100)):
        images = np.concatenate([episode.support, episode.query])
        labels = np.concatenate([episode.support_labels, episode.query_labels])
        classes = np.unique(class_of[images])
        assert len(set(images)) == len(images)
        assert len(set(zip(class_of[images], labels, strict=True))) == len(classes) == episode.sizes.num_classes
        assert np.less_equal(episode.sizes, sampler.largest).all()

        smallest, ways = sizes[classes].min(), len(classes)
        expected = {
            "standard": (ways, None, min(10, smallest // 2)),
            "5shot": (ways, 5, min(10, smallest - 5)),
            "1shot": (5, 1, min(10, smallest // 2)),
            "5way5shot": (5, 5, min(15, smallest - 5)),
            "20way1shot": (20, 1, min(15, smallest - 1)),
        }[protocol]
        assert np.bincount(episode.query_labels).tolist() == [expected[2]] * expected[0]
        assert expected[1] is None or set(np.bincount(episode.support_labels)) == {expected[1]}


@pytest.mark.parametrize("protocol", ["standard", "5shot", "1shot"])
def test_groups_are_never_mixed_and_equally_likely(tmp_path, protocol):
    characters = {f"{'greek' if number < 5 else 'latin'}-{number}": [b"image"] * 20 for number in range(13)}
    dataset = open_dataset(str(write_records(tmp_path, characters, kind="alphabets")))
    sampler = Sampler("toy", dataset, Protocol.named(protocol), 0)
    in_first = [set(sampler(index).support < 100) for index in range(600)]
    assert {len(flags) for flags in in_first} == {1}
    assert in_first.count({True}) == pytest.approx(300, abs=45)


def test_flat_protocols_ignore_groups():
    assert sampler_of([20] * 13, "13way1shot", groups=(5, 8))(0).sizes == (13, 13, 195)


def test_frames_of_one_object_are_no_likelier_to_meet(tmp_path):
    frames = [bytes([frame // 30]) for frame in range(300)]
    dataset = open_dataset(str(write_records(tmp_path, dict.fromkeys("abcde", frames))))
    runs = np.array([dataset.read(image)[0] for image in range(1500)])
    episodes = map(Sampler("toy", dataset, Protocol.named("1shot"), 0), range(300))
    same_run = [runs[e.support[e.query_labels]] == runs[e.query] for e in episodes]
    assert np.mean(same_run) == pytest.approx(29 / 299, abs=0.01)


def test_an_episode_depends_on_its_seed_and_index_alone():
    sampler = sampler_of([3, 4, 5], "2way1shot")
    in_a_run = [sampler(index) for index in range(10)][7]
    # Pinned, so that a release of NumPy that draws differently is noticed.
    assert (in_a_run.support.tolist(), in_a_run.query.tolist()) == ([6, 1], [3, 4, 0, 2])
    assert sampler_of([3, 4, 5], "2way1shot")(7).query.tolist() == in_a_run.query.tolist()
    assert sampler_of([3, 4, 5], "2way1shot", seed=1)(7).query.tolist() != in_a_run.query.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([20] * 3,), "Dataset toy has 3 classes, and protocol standard needs 5"),
        (([20] * 9, "standard", (5, 4)), "Group g1 of dataset toy has 4 classes"),
        (([20, 1, 20, 0, 20],), r"Class c1 of dataset toy has 1 image, .* needs 2 in each \(2 classes"),
        (([20, 20, 5], "2way5shot"), "Class c2 of dataset toy has 5 images, .* needs 6"),
        (([20] * 5, "standard", (), 0, [range(4)]), "No node of dataset toy has from 5 to 392 classes"),
        (([20] * 5, "5way0shot"), "Unknown protocol"),
        (([20] * 5, "1way1shot"), "Unknown protocol"),
        (([20] * 5, "standart"), "Unknown protocol 'standart'"),
    ],
)
def test_too_little_data_is_refused_with_the_counts(arguments, message):
    with pytest.raises(ValueError, match=message):
        sampler_of(*arguments)
