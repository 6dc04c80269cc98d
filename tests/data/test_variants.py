"""What published benchmarks need: their splits, rotations and JPEGs, fixed episodes, and queries of few classes."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import ifr_jax
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import open_dataset
from ifr_jax.data.sources.benchmarks import variant_of
from ifr_jax.data.sources.options import SourceOptions
from ifr_jax.storage import files
from tests.samples import encoded, write_classes


@pytest.fixture
def stamped(monkeypatch):
    """A file that has only just been written has no stamp yet."""
    monkeypatch.setattr(files, "stamp", str)


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def test_each_rotation_is_a_class_and_groups_keep_theirs(tmp_path, stamped):
    write_classes(tmp_path / "d", {"g/a": 2, "g/b": 3, "h/c": 2, "h/d": 2})
    plain, turned = (open_dataset(f"{tmp_path / 'd'}@class_depth=last{more}") for more in ("", "@rotations=4"))
    assert list(turned.class_sizes.items())[3:5] == [("g/a/rot270", 2), ("g/b/rot000", 3)]
    for turns in range(4):
        np.testing.assert_array_equal(pixels(turned.read(8 + 3 * turns + 1)), np.rot90(pixels(plain.read(3)), turns))
    assert len(set(map(turned.stamp, range(36))) | set(map(plain.stamp, range(9)))) == 45  # The cache goes by these.
    grouped = Dataset("", plain.class_sizes, plain.read, plain.locate, {"h": range(2, 4)}, nodes={"n": [0, 3]})
    turned = variant_of(grouped, SourceOptions(rotations="2"), "test")
    assert (turned.groups, turned.nodes) == ({"h": range(4, 8)}, {"n": [0, 1, 6, 7]})


def test_images_are_read_as_jpeg_only_if_they_are_not_already(shapes, stamped):
    Image.open(shapes / "class0/0.png").save(shapes / "class0/00.jpg", quality=90)
    plain, changed = open_dataset(str(shapes)), open_dataset(f"{shapes}@jpeg=75")
    assert changed.read(0) == encoded(Image.open(shapes / "class0/0.png"), "JPEG", quality=75)
    assert changed.read(1) == plain.read(1) and changed.stamp(0) != plain.stamp(0)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("rotations=3", "Choose from: 2, 4"),
        ("jpeg=high", "from 1 to 100"),
        ("preset=lake", "Choose from: vinyals"),
        ("preset=vinyals", "has 423 characters, and this dataset gives 0"),
    ],
)
def test_a_mistaken_option_is_named(shapes, option, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(f"{shapes}@{option}")


def test_omniglots_usual_test_split(real_data):
    dataset = open_dataset(f"{real_data / 'omniglot'}@preset=vinyals@rotations=4")
    assert (len(dataset.class_sizes), dataset.num_images, dataset.groups) == (4 * 423, 80 * 423, {})
    assert next(iter(dataset.class_sizes)) == "Gurmukhi/character42/rot000"


def test_few_classes_have_all_the_queries_and_the_support_stays():
    dataset = Dataset("", dict.fromkeys(map(str, range(30)), 40), None, None)
    balanced, few = (Sampler("d", dataset, Protocol.named("20way5shot", mix), 0) for mix in ("balanced", "few"))
    for index in range(20):
        episode = few(index)
        np.testing.assert_array_equal(episode.support, balanced(index).support)
        counts = np.bincount(episode.query_labels)
        assert (counts.sum(), np.count_nonzero(counts)) == (75, 5) and counts.max() > 15
        assert len({*episode.support, *episode.query}) == 175
        np.testing.assert_array_equal(episode.query // 40, episode.support[5 * episode.query_labels] // 40)


def write_list(path, episodes):
    rows = [
        f"{number},{role},{image}"
        for number, episode in enumerate(episodes)
        for role in ("support", "query")
        for image in getattr(episode, role)
    ]
    path.write_text("\n".join(["episode,role,image", *rows]))
    return path


def test_listed_episodes_give_the_results_of_those_that_were_drawn(run, shapes, tmp_path):
    drawn = [*ifr_jax.episodes(shapes, "3way2shot", num_episodes=4), *ifr_jax.episodes(shapes, "2way1shot")[:2]]
    listed = write_list(tmp_path / "list.csv", drawn)
    expected = [*run().episodes, *run(protocol="2way1shot", num_episodes=2).episodes]
    found = run(protocol=listed, num_episodes=600, workdir=tmp_path / "out")
    assert [episode.accuracy for episode in found.episodes] == [episode.accuracy for episode in expected]
    assert (found.summary["config"]["protocol"], found.summary["config"]["num_episodes"]) == ("list.csv", 6)
    assert main(["report", str(tmp_path / "out"), "--output", str(tmp_path / "report")]) == 0

    write_list(listed, drawn[::-1])
    with pytest.raises(ValueError, match="different images"):
        run(protocol=listed, num_episodes=600, workdir=tmp_path / "out")


def test_the_episodes_of_a_file_of_features_are_its_rows(tmp_path):
    features, labels = np.random.default_rng(0).random((12, 3), np.float32), np.tile(["x", "y", "z"], 4)
    np.savez(path := tmp_path / "f.npz", features=features, labels=labels)
    (episode,) = ifr_jax.episodes(path, "2way1shot", num_episodes=1)
    assert labels[episode.query].tolist() == [episode.classes[label] for label in episode.query_labels]
    assert episode.read(episode.support[1]) == features[episode.support[1]].tobytes()
    (again,) = ifr_jax.episodes(path, write_list(tmp_path / "list.csv", [episode]))
    assert (set(again.support), set(again.query)) == (set(episode.support), set(episode.query))


@pytest.mark.parametrize(
    ("last_row", "options", "message"),
    [
        ("a,test,class0/1.png", {}, "Line 4 of .* has the role 'test'"),
        ("a,query,1.png", {}, "names 6 images of shapes"),
        ("a,query,lass0/1.png", {}, "names 0 images"),
        ("a,query,class2/1.png", {}, "a support image of each query's class"),
        ("a,query,class0/0.png", {}, "lists an image twice"),
        ("a,query,class0/1.png", {"num_seeds": 2}, "leave out queries and num_seeds"),
    ],
)
def test_a_mistake_in_a_list_of_episodes_is_named(run, tmp_path, last_row, options, message):
    rows = ["episode,role,image", "a,support,class0/0.png", "a,support,class1/0.png", last_row]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError, match=message):
        run(protocol=tmp_path / "list.csv", **options)


@pytest.mark.slow
def test_embed_takes_preprocessing(vit, bars, tmp_path):
    write_converted(vit, backbone := tmp_path / "vit")
    flags = ["--preprocessing", "mean=0.1,0.2,0.3", "--preprocessing=interpolation=aligned"]
    assert main(["embed", str(bars), f"--backbone={backbone}", f"--output={tmp_path / 'f.npz'}", *flags]) == 0
    fields, file = {"mean": (0.1, 0.2, 0.3), "interpolation": "aligned"}, np.load(tmp_path / "f.npz")
    np.testing.assert_array_equal(file["features"], ifr_jax.embed(bars, backbone, preprocessing=fields).features)
    assert not np.allclose(file["features"], ifr_jax.embed(bars, backbone).features)
    assert json.loads(file["ifr_jax"].item())["settings"]["preprocessing"]["interpolation"] == "aligned"
    ifr_jax.evaluate(tmp_path / "f.npz", "ncc", preprocessing=fields, protocol="2way1shot", num_episodes=1)
