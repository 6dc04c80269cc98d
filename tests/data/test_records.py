"""Meta-Dataset's records folders."""

import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from ifr_jax.data.images import decode
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import open_dataset, records
from tests.records import Bucket, example, framed, made_up_images, write_records
from tests.samples import ROOT, encoded

IMAGES = {name: made_up_images(5, seed) for seed, name in enumerate(("owl", "emu", "jay"))}
ALL_IMAGES = [image for images in IMAGES.values() for image in images]


def contents(dataset):
    return [dataset.read(image) for image in range(dataset.num_images)]


@pytest.fixture
def birds(tmp_path):
    return write_records(tmp_path / "birds", IMAGES, valid={"tit": 2}, train={"auk": 3, "hen": 4})


@pytest.fixture
def indexed(monkeypatch):
    """Lists the files that are gone through."""
    names, original = [], records.offsets
    monkeypatch.setattr(records, "offsets", lambda file: names.append(os.path.basename(file.path)) or original(file))
    return names


def test_the_converters_own_records_hold_the_images_they_were_made_from(real_data):
    splits = [open_dataset(str(real_data / "records_sample"), split) for split in ("train", "valid", "test")]
    assert [list(dataset.class_sizes.values()) for dataset in splits] == [[12], [13], [14, 15, 16, 17, 18, 19]]
    for dataset in splits:
        classes = [sorted((real_data / "flowers17" / name).iterdir())[:n] for name, n in dataset.class_sizes.items()]
        assert contents(dataset) == [file.read_bytes() for files in classes for file in files]


def test_each_split_has_its_own_classes_in_the_order_of_their_ids(birds):
    dataset = open_dataset(str(birds))
    assert (list(dataset.class_sizes), contents(dataset)) == (["owl", "emu", "jay"], ALL_IMAGES)
    assert dataset.description == "15 images of 3 classes, read as the test classes of Meta-Dataset records"
    assert dataset.locate(7) == f"2 of {birds / '4.tfrecords'}, class emu of dataset toy"
    assert open_dataset(str(birds), "valid").class_sizes == {"tit": 2}
    assert open_dataset(str(birds), "train").class_sizes == {"auk": 3, "hen": 4}


def test_alphabets_are_groups(tmp_path):
    test, train = {"b-1": 1, "b-2": IMAGES["owl"], "a-1": 1}, {"c-1": 1, "d-1": 1, "d-2": 1}
    dataset = open_dataset(str(write_records(tmp_path, test, train=train, kind="alphabets")))
    assert dataset.groups == {"b": range(2), "a": range(2, 3)}
    assert contents(dataset)[1:6] == IMAGES["owl"]


def test_a_leaf_with_two_parents_counts_once(tmp_path):
    graph = {"top": ["right", "left"], "left": ["n1", "n2"], "right": ["n3", "n2"]}
    write_records(tmp_path, {"n3": 1, "n1": IMAGES["owl"], "n2": 2}, train={"n9": 1}, kind="graph", graph=graph)
    dataset = open_dataset(str(tmp_path))
    assert list(dataset.class_sizes.items()) == [("n1", 5), ("n2", 2), ("n3", 1)]
    assert list(dataset.nodes.items()) == [("left", [0, 1]), ("right", [1, 2]), ("top", [0, 1, 2])]
    assert contents(dataset)[:5] == IMAGES["owl"]


@pytest.mark.parametrize(("folder", "name", "found"), [("dtd", "mine", None), ("mine", "dtd", "dtd")])
def test_only_the_spec_says_whether_this_is_the_benchmark(tmp_path, folder, name, found):
    assert open_dataset(str(write_records(tmp_path / folder, {"a": 1}, name=name))).meta_dataset == found


def test_a_photo_is_not_turned_upright_since_the_benchmark_does_not(tmp_path):
    image, exif = Image.radial_gradient("L").crop((0, 0, 40, 20)).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    tagged = encoded(image, "JPEG", exif=exif)
    assert decode(tagged, "").size == (20, 40)
    assert open_dataset(str(write_records(tmp_path, {"a": [tagged]}))).read(0) == encoded(image, "JPEG")


@pytest.mark.parametrize("problem", ["empty", "missing"])
def test_a_class_without_its_images_is_refused_on_opening(birds, problem):
    file = birds / "4.tfrecords"
    file.write_bytes(b"") if problem == "empty" else file.unlink()
    with pytest.raises(ValueError, match=rf"4.tfrecords, class emu of dataset toy \(the spec says 5 .* is {problem}"):
        open_dataset(str(birds))
    assert open_dataset(str(birds), "train").read(0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "cut short"),
        (lambda data: data + data, "the spec says 5 images, but it holds 10"),
        (lambda data: framed(example(b"image", 4)), "the spec says 5 images, but it holds 1"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "the record at byte 0 fails its checksum"),
        (lambda data: b"\x1f\x8b" + data, "no uncompressed TFRecord starts at byte 0"),
        (lambda data: framed(b"text") * 5, "not a tf.train.Example"),
        (lambda data: framed(b"") * 5, "no feature 'image'"),
    ],
)
def test_a_damaged_file_is_named_with_its_class_and_dataset(birds, damage, message):
    (birds / "4.tfrecords").write_bytes(damage((birds / "4.tfrecords").read_bytes()))
    with pytest.raises(ValueError, match=rf"4.tfrecords, class emu of dataset toy \(.*{message}"):
        open_dataset(str(birds)).read(5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"__class__": "Other"}, "'Other', is none of the three"),
        ({"class_names": {}}, "it has no entry '3'"),
        ({"file_pattern": "{}_{}.tfrecords"}, "one file for each class"),
        ({"images_per_class": dict.fromkeys("345", {"train": 4, "test": 1})}, "one count for each class"),  # noqa: RUF024
        ({"classes_per_split": {"TRAIN": 6, "VALID": 0, "TEST": 0}}, "Dataset toy has no test classes"),
        ({"classes_per_split": None}, "Cannot read .*dataset_spec.json"),
    ],
)
def test_a_spec_that_cannot_be_used_is_explained(birds, changes, message):
    spec = birds / "dataset_spec.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        open_dataset(str(birds))


def test_classes_of_one_name_stay_apart(birds):
    spec = birds / "dataset_spec.json"
    spec.write_text(spec.read_text().replace("jay", "owl"))
    assert list(open_dataset(str(birds)).class_sizes) == ["owl (3)", "emu (4)", "owl (5)"]


def test_a_file_is_indexed_once_and_only_if_it_is_read(birds, indexed):
    dataset = open_dataset(str(birds))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(dataset.read, [*range(5, 10)] * 20)) == IMAGES["emu"] * 20
    assert indexed == ["4.tfrecords"]


def test_an_index_is_kept_until_it_is_damaged_or_stale(birds, indexed, tmp_path):
    def first_image():
        return open_dataset(str(birds), cache_dir=tmp_path / "cache").read(0), len(indexed)

    assert first_image() == first_image() == (IMAGES["owl"][0], 1)
    (index,) = (tmp_path / "cache/indexes").iterdir()
    index.write_bytes(index.read_bytes()[:-30])
    assert first_image() == first_image() == (IMAGES["owl"][0], 2)

    file, before = birds / "3.tfrecords", (birds / "3.tfrecords").stat()
    file.write_bytes(b"".join(framed(example(image, 3)) for image in reversed(IMAGES["owl"])))
    os.utime(file, ns=(0, before.st_mtime_ns + 10**9))
    assert file.stat().st_size == before.st_size
    assert first_image() == (IMAGES["owl"][-1], 3)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(birds, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert open_dataset(str(birds), cache_dir=tmp_path / "file").read(0) == IMAGES["owl"][0]
    assert "Cannot keep an index" in caplog.text


def test_a_bucket_is_indexed_in_blocks_and_then_sends_only_what_is_read(tmp_path, monkeypatch):
    images = [f"image {number:04}".encode() for number in range(1000)]
    write_records(tmp_path / "set", {"a": images})
    bucket, spec_size = Bucket(tmp_path, monkeypatch), (tmp_path / "set/dataset_spec.json").stat().st_size
    record_size = len(framed(example(images[0], 0)))
    for expected in ([spec_size, 1000 * record_size, record_size], [spec_size, record_size]):
        bucket.sent.clear()
        assert open_dataset("gs://bucket/set", cache_dir=tmp_path / "cache").read(777) == images[777]
        assert bucket.sent == expected


@pytest.mark.slow
def test_memory_holds_a_few_bytes_for_each_image(tmp_path):
    write_records(tmp_path, {"a": [b"image"]})
    (tmp_path / "0.tfrecords").write_bytes((tmp_path / "0.tfrecords").read_bytes() * 30_000)
    spec = tmp_path / "dataset_spec.json"
    spec.write_text(spec.read_text().replace('{"0": 1}', '{"0": 30000}'))
    tracemalloc.start()
    dataset = open_dataset(str(tmp_path))
    image, (kept, _) = dataset.read(29_999), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert image == b"image" and kept < 6 * 30_000


@pytest.mark.slow
def test_700_classes_need_few_open_files_and_memory_stays_level(tmp_path):
    resource, psutil = pytest.importorskip("resource"), pytest.importorskip("psutil")
    write_records(tmp_path / "set", {f"c{k}": [bytes(2000)] * 2 for k in range(700)})
    limits, used = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(64, psutil.Process().num_fds() + 20), limits[1]))
    try:
        dataset = open_dataset(str(tmp_path / "set"), cache_dir=tmp_path / "cache")
        sampler = Sampler("set", dataset, Protocol.named("1shot"), 0)
        for indices in (range(600), range(600, 1000)):
            for episode in map(sampler, indices):
                assert sum(len(dataset.read(image)) for image in [*episode.support, *episode.query]) == 20_000
            used.append(psutil.Process().memory_info().rss)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert used[1] - used[0] < 2_000_000  # Keeping the last 400 episodes' images would take 8 MB.


@pytest.mark.slow
def test_episodes_do_not_depend_on_the_process_or_the_order_of_a_spec(tmp_path):
    leaves = [f"n{number:02}" for number in range(12)]
    graph = {"top": ["x", "y", "z"], "x": leaves[:6], "y": leaves[4:], "z": leaves[3:10]}
    sizes = {leaf: [b"image"] * (4 + number) for number, leaf in enumerate(leaves)}
    write_records(tmp_path / "a", sizes, kind="graph", graph=graph)
    spec = write_records(tmp_path / "b", sizes, kind="graph", graph=graph) / "dataset_spec.json"

    def reverse(value):
        if isinstance(value, dict):
            return {key: reverse(value[key]) for key in reversed(value)}
        return [reverse(item) for item in reversed(value)] if isinstance(value, list) else value

    spec.write_text(json.dumps(reverse(json.loads(spec.read_text()))))
    program = (
        "import sys, numpy; from ifr_jax.data.sampler import *; from ifr_jax.data.sources import open_dataset;"
        "sampler = Sampler('b', open_dataset(sys.argv[1]), Protocol.named('standard'), 3);"
        "print([numpy.concatenate(sampler(index)).tolist() for index in range(7, 17)])"
    )
    other_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    command, environment = [sys.executable, "-c", program, spec.parent], os.environ | {"PYTHONHASHSEED": other_seed}
    printed = subprocess.check_output(command, env=environment, cwd=ROOT)
    sampler = Sampler("a", open_dataset(str(tmp_path / "a")), Protocol.named("standard"), 3)
    assert json.loads(printed) == [np.concatenate(sampler(index)).tolist() for index in range(17)][7:]
