"""Benchmarks in which a split is a list, and the demo's digits."""

import sys

import numpy as np
import pytest

from ifr_jax.data.images import decode
from ifr_jax.data.sources import open_dataset

CSV = "filename,label\nb1.jpg,n2\na2.jpg,é\na1.jpg,é\n"
IMAGES = ("images/a1.jpg", "images/a2.jpg", "images/b1.jpg", "images/other.jpg")
CLASSES = ("data/fox/2.png", "data/fox/1.png", "data/fox/._1.png", "data/fox/Thumbs.db", "data/bed/1.png")


@pytest.fixture
def write(tmp_path):
    """Makes a folder with these lists, in which each other file holds its own name."""

    def write(lists, files=IMAGES):
        for name, content in ({file: file for file in files} | lists).items():
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / "set")

    return write


def contents(dataset):
    return list(dataset.class_sizes.items()), [dataset.read(i).decode() for i in range(dataset.num_images)]


EXPECTED = ([("n2", 1), ("é", 2)], ["images/b1.jpg", "images/a1.jpg", "images/a2.jpg"])


@pytest.mark.parametrize(
    ("name", "split"), [("split/test.csv", "test"), ("val.csv", "valid"), ("Splits/ravi/TRAIN.CSV", "train")]
)
def test_each_split_reads_its_own_csv(write, name, split):
    other = {"train.csv" if split == "test" else "test.csv": "filename,label\nother.jpg,x\n"}
    dataset = open_dataset(folder := write({name: CSV, **other}), split)
    assert contents(dataset) == EXPECTED
    assert dataset.locate(0) == f"{folder}/images/b1.jpg"
    assert dataset.layout == f"the files in {name}"


def test_listed_images_may_be_in_class_folders(write):
    folder = write({"test.csv": "filename,label\n1.png,fox\n1.png,bed\n"}, CLASSES)
    assert contents(open_dataset(folder, "test")) == ([("bed", 1), ("fox", 1)], ["data/bed/1.png", "data/fox/1.png"])


def test_a_list_of_classes(write):
    lists = {"splits/bertinetto/test.txt": "\ufefffox \r\n\r\nbed", "splits/bertinetto/train.txt": "bus\n"}
    dataset = open_dataset(write(lists, (*CLASSES, "data/bus/1.png")), "test")
    assert contents(dataset) == ([("bed", 1), ("fox", 2)], ["data/bed/1.png", "data/fox/1.png", "data/fox/2.png"])


@pytest.mark.parametrize("files", [("box/1.png", "data/1.png", "notes.csv", "test.txt"), ("test/a/1.png", "test.csv")])
def test_other_folders_are_left_to_other_readers(write, files):
    assert "CLASS/IMAGE" in open_dataset(write({}, files), "test").layout


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"test.csv": CSV + "gone.jpg,n2\n"}, r"Line 5 of .*test.csv lists gone.jpg, which is not in .*images"),
        ({"test.csv": CSV + "../../x.jpg,n2\n", "../x.jpg": ""}, "which is outside"),
        ({"test.csv": CSV + "/photos/x.jpg,n2\n"}, "which is outside"),
        ({"test.csv": CSV + "C:\\photos\\x.jpg,n2\n"}, "which is outside"),
        ({"test.csv": CSV + "x.jpg,../..\n", "../x.jpg": ""}, "which is not in"),
        ({"test.csv": CSV + "images/a1.jpg,n2\n"}, "lists images/a1.jpg again"),
        ({"test.csv": CSV + "other.jpg,fox, red\n"}, "Line 5 .* has more cells"),
        ({"test.csv": "filename,label\n"}, "lists no images"),
        ({"test.csv": "a1.jpg,n1,7\n"}, "start it with the header path,label"),
        ({"test.csv": "a1.jpg\na2.jpg,n1\n"}, "start it with the header path,label"),
        ({"test.csv": "a1.jpg,class,file\na2.jpg,n1,x\n"}, "start it with the header path,label"),
        ({"test.csv": ""}, "start it with the header path,label"),
        ({"train.csv": CSV}, "has train.csv but no list for the test split"),
        ({"test.csv": CSV, "split/test.csv": CSV + "other.jpg,n2"}, "different lists for the test split"),
        ({"splits/test.txt": "wolf\n"}, "lists wolf, which is not a folder of images"),
        ({"splits/test.txt": "../../fox\n"}, "which is outside"),
    ],
)
def test_a_bad_list_is_refused(write, lists, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(write(lists), "test")


@pytest.mark.slow
def test_the_demos_digits_are_light_on_dark_and_in_class_order():
    dataset = open_dataset("mlxtend:mnist")
    assert dataset.class_sizes == {str(digit): 500 for digit in range(10)}
    zeros, ones = (np.mean([decode(dataset.read(start + i), "") for i in range(50)], axis=0) for start in (0, 500))
    assert zeros[0, 0, 0] == 0 and zeros[14, 14, 0] < 30 and ones[14, 14, 0] > 200


def test_the_demo_names_its_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlxtend.data", None)
    with pytest.raises(ValueError, match="pip install mlxtend"):
        open_dataset("mlxtend:mnist")


def test_a_benchmarks_list_takes_options_and_paths_from_another_system(write):
    content = "filename,label\nimages\\b1.jpg,猫\n./images/a1.jpg,猫\n".encode("shift_jis")
    dataset = open_dataset(write({"test.csv": content}) + "@encoding=shift_jis")
    assert contents(dataset) == ([("猫", 2)], ["images/a1.jpg", "images/b1.jpg"])
