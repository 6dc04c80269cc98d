"""For any input, a reader gives a result or a one-line error. The inputs are random, from fixed seeds."""

import collections
import csv
import io
import os
import random

import pytest

from ifr_jax.data.sources import open_dataset
from ifr_jax.errors import InputError
from tests.records import framed, made_up_images, write_records
from tests.trees import classes_in, write_tree

STEMS = "abcdef"
LABELS = ("box", "class", "file", "café", "5 m³", "bolt, M6", "a;b", "x|y", '3" nail', "007", "1", "it's", "train")
HEADERS = (("path", "label"), ("File Name", "Class"), ("image_id", "breed"))
SCRAPS = (b'"', b",", b";", b"\t", b"\n", b"\r", b"\0", b"\xff", b"../", b"~", b"split", b"label", b".png", b"[", b"{")
NAMES = ("box", "disc", "train", "test", "val", "train_images", "images", "splits", "day0", ".hidden", "é", "a@b=c")


def outcome(read, *given):
    """Returns what was read, or None after an error of the one allowed kind."""
    try:
        return read(*given)
    except InputError as error:
        assert "\n" not in str(error) and str(error).endswith(".")
        return None


def saved_list(rng, labels):
    """Returns the bytes of a list, with a random choice of the ways in which spreadsheets differ."""
    header = rng.choice(HEADERS)
    extension = rng.choice(["", ".png"])
    rows = [[stem + extension, label, rng.choice([*LABELS, "", "two\nlines"])] for stem, label in labels.items()]
    rng.shuffle(rows)
    order = rng.sample(range(3), 3) if rng.random() < 0.5 else rng.sample(range(2), 2)
    rows = [[row[column] for column in order] for row in ([*header, "note"], *rows)]
    rows.insert(rng.randrange(len(rows) + 1), rng.choice([[], [""] * len(order)]))
    titles = rng.choice([[], [["My photos"]], [["Exported on", "1 May"], []]])
    text = io.StringIO()
    form = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
    csv.writer(text, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), **form).writerows(titles + rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def damaged(rng, data):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        insert = rng.choice([b"", rng.choice(SCRAPS), rng.randbytes(rng.randint(1, 8)), data[: rng.randrange(60)]])
        data = data[:start] + insert + data[start + rng.choice([0, 0, 1, len(insert), len(data)]) :]
    return data


@pytest.fixture
def images(tmp_path):
    return write_tree(tmp_path, [f"{stem}.png" for stem in STEMS])


def test_a_list_means_the_same_however_it_was_saved(images):
    for seed in range(300):
        rng = random.Random(seed)
        labels = {stem: rng.choice(LABELS) for stem in STEMS}
        (images / "labels.csv").write_bytes(saved_list(rng, labels))
        meant = {label: "".join(stem for stem in STEMS if labels[stem] == label) for label in labels.values()}
        assert classes_in(rng.choice([images, images / "labels.csv"])) == meant, seed


@pytest.mark.parametrize("name", ["labels.csv", "labels.jsonl"])
def test_a_damaged_list_gives_distinct_images_or_one_line(images, name):
    refused = collections.Counter()
    for seed in range(500):
        rng = random.Random(seed)
        lines = "".join(f'{{"file_name": "{stem}.png", "label": {rng.randrange(3)}}}\n' for stem in STEMS).encode()
        whole = saved_list(rng, {stem: rng.choice(LABELS) for stem in STEMS}) if name.endswith("csv") else lines
        (images / name).write_bytes(damaged(rng, whole))
        classes = outcome(classes_in, rng.choice([images, images / name]))
        refused[classes is None] += 1
        stems = "".join(classes.values()) if classes else ""
        assert len(set(stems)) == len(stems) and set(stems) <= set(STEMS), seed
    assert refused[True] and refused[False]


def test_any_folder_gives_distinct_images_in_classes_or_one_line(tmp_path):
    refused = collections.Counter()
    for seed in range(250):
        rng, root = random.Random(seed), tmp_path / str(seed)
        folders = ["".join(f"{name}/" for name in rng.choices(NAMES, k=rng.randint(0, 3))) for _ in range(4)]
        names = [rng.choice(folders) + stem + rng.choice([".png", ".png", ".png", ".dcm", "/"]) for stem in STEMS]
        rows = "".join(f"{name},{rng.choice(NAMES)}\n" for name in names if name.endswith(".png"))
        list_name = rng.choice(["", *folders]) + rng.choice(["labels.csv", "train.csv", "test.txt", "notes.md"])
        write_tree(root, [*names, folders[0] + "keep.md"], {list_name: rows} if rng.random() < 0.5 else {})
        (root / folders[0] / "link").symlink_to(rng.choice(["link", ".", root, "gone"]))

        option = rng.choice(["", "", "", "@class_depth=1", "@class_depth=2", "@encoding=gbk"])
        dataset = outcome(open_dataset, f"{root}{option}", rng.choice(["train", "test"]))
        refused[dataset is None] += 1
        if dataset:
            paths = [dataset.locate(image) for image in range(dataset.num_images)]
            assert min(dataset.class_sizes.values()) > 0, seed
            assert len(set(paths)) == len(paths) and all(path.endswith(".png") for path in paths), seed
            assert all(map(os.path.isfile, paths)), seed
            grouped = [number for span in dataset.groups.values() for number in span]
            assert grouped in ([], list(range(len(dataset.class_sizes)))), seed
    assert min(refused[True], refused[False]) > 50


def test_a_damaged_tfrecord_gives_one_of_its_own_images_or_one_line(tmp_path):
    images = made_up_images(3, seed=0)
    file = write_records(tmp_path, {"owl": images}) / "0.tfrecords"
    whole, refused = file.read_bytes(), collections.Counter()
    for seed in range(400):
        rng = random.Random(seed)
        well_framed = b"".join(framed(rng.randbytes(rng.randrange(20))) for _ in images)
        file.write_bytes(damaged(rng, whole) if seed % 4 else well_framed)
        number = rng.randrange(len(images))
        image = outcome(lambda number: open_dataset(str(tmp_path)).read(number), number)
        refused[image is None] += 1
        assert image in (None, images[number]), seed
    assert refused[True] and refused[False]
