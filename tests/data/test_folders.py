"""Folders as people have them give the classes that were meant, or say why not."""

import hashlib
import json
import os
import unicodedata

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Preprocessing
from ifr_jax.data.levels import FULL_RANGE
from ifr_jax.data.sources import open_dataset
from ifr_jax.data.sources.folders import SORTED
from ifr_jax.data.sources.listing import Skipped, images_under
from ifr_jax.evaluation.experiment import describe_dataset
from ifr_jax.storage import files
from ifr_jax.training.data import Corpus
from tests.records import Bucket, write_records
from tests.samples import encoded, write_classes
from tests.trees import classes_in, write_tree

MEANT = {"box": "ab", "disc": "cd"}
CLEAN = "box/a.png box/b.png disc/c.png disc/d.png"
LOOSE = "a.png b.png c.png d.png"
BATCHES = "batch0/a.png batch1/b.png batch0/c.png batch1/d.png"
BY_DAY = "box/day0/a.png box/day1/b.png disc/day0/c.png disc/day1/d.png"
IDS = "a,box\nb,box\nc,disc\nd,disc\n"
ONE_HOT = "filename, box, disc\na.png, 1, 0\nb.png, 1, 0\nc.png, 0, 1\nd.png, 0, 1\n"


def under(prefix, names):
    return " ".join(f"{prefix}/{name}" for name in names.split())


def listing(names, header="file_name,label\n", row="{},{}\n"):
    return header + "".join(map(row.format, names.split(), ("box", "box", "disc", "disc")))


JSON_LINES = listing(BATCHES, "", '{{"file_name": "{}", "label": "{}", "tags": [1]}}\n')
KAGGLE = under("train_images", LOOSE) + " test_images/a.png"
SORTING = {SORTED: json.dumps({"labels": {"box": "box", "disc": "disc"}})}
STUDIO = "annotation_id,choice,id,image,lead_time\n"
READ = {
    "unlabelled images": (CLEAN + " no_label/e.png Unlabeled/day1/f.png box/unsorted/g.png", {}),
    "unlabelled images beside a wrapper": (under("labelled", CLEAN) + " unlabelled/e.png", {}),
    "a new folder": (["box/a.png", "box/b.png", "disc/New folder/c.png", "disc/New folder (2)/d.png"], {}),
    "a camera's folders in a class": ("box/a.png box/b.png disc/DCIM/100CANON/c.png disc/DCIM/101CANON/d.png", {}),
    "a class unpacked into itself": (CLEAN.replace("disc", "disc/disc"), {}),
    "unlabelled images by other names": (CLEAN + " unlabeled_data/e.png Unannotated/f.png", {}),
    "suggestions, and one without a label": (CLEAN + " no_label/e.png f.png", {SORTED: '{"labels": {}}'}),
    "suggestions that a list labels": (LOOSE, {SORTED: '{"labels": {}}', "labels.csv": listing(LOOSE)}),
    "sorted, and some set aside": (CLEAN + " unsorted/e.png box/masks/a.png", SORTING),
    "sorted, and then split": (under("train", CLEAN) + " test/box/e.png", SORTING),
    "folders of masks": (CLEAN.replace("/", "/images/") + " box/masks/a.png disc/masks/c.png", {}),
    "Label Studio": (
        under("upload/3", LOOSE + " e.png"),
        {"export.csv": listing(LOOSE, STUDIO, "1,{1},7,/data/upload/3/{0},2.5\n") + "1,,7,/data/upload/3/e.png,1\n"},
    ),
    "Label Studio, with the originals": (
        under("photos", LOOSE),
        {"export.csv": listing(LOOSE, STUDIO, "1,{1},7,/data/upload/3/0a1b2c3d-{0},2.5\n")},
    ),
    "Label Studio's JSON, of local files": (
        [f"my photos/{name}" for name in LOOSE.split()],
        {
            "p.json": "["
            + listing(LOOSE, "", '{{"image": "/data/local-files/?d=my%20photos/{}", "choice": "{}"}},')[:-1]
            + "]"
        },
    ),
    "paths from another machine": (BATCHES, {"labels.csv": listing(BATCHES, row="C:\\Users\\me\\{},{}\n")}),
    "a spaced list": (
        under("images", LOOSE),
        {"train.txt": "images/a.png 1\nimages/b.png 1\nimages/c.png 0\nimages/d.png 0", "synsets.txt": "disc\nbox\n"},
    ),
    "a spaced list of words": (LOOSE, {"labels.txt": listing(LOOSE, "file label\n", "{}  {}\n")}),
    "numbers for the class folders": (CLEAN, {"train.txt": "box/a.png 0\nbox/b.png 0\ndisc/c.png 1\n"}),
    "a list that agrees": (CLEAN, {"labels.txt": listing(CLEAN, "", "{} {}\n")}),
    "a list of some images": (BATCHES + " batch1/e.png", {"labels.csv": listing(BATCHES)}),
    "a list that was saved twice": (LOOSE, {"labels.csv": listing(LOOSE, "path,label;;\n", "{},{};;\n")}),
    "tables without labels": (
        CLEAN,
        {
            "credits.csv": listing(CLEAN, "file,author,site\n"),
            "metadata.jsonl": '{"file_name": "box/a.png", "text": "a box"}',
            "out.csv": "path,label,probability\nbox/a.png,disc,0.6",
        },
    ),
    "metadata over batches": (BATCHES, {"metadata.csv": listing(BATCHES)}),
    "JSON Lines": (BATCHES, {"metadata.jsonl": JSON_LINES}),
    "any name": (BATCHES, {"mine.tsv": listing(BATCHES, "Photo\tSpecies\n", "{}\t{}\n")}),
    "bare names": (BATCHES, {"labels.csv": listing(LOOSE, "")}),
    "loose images": (LOOSE, {"labels.csv": listing(LOOSE)}),
    "a folder of notes": (under("images", BATCHES), {"annotations/all.csv": listing(BATCHES)}),
    "a workbook's copy": (LOOSE, {"labels.csv": listing(LOOSE), "labels.xlsx": "PK\x03\x04"}),
    "ids": (KAGGLE, {"train.csv": "image_id,label\n" + IDS, "test.csv": "image_id\na\n"}),
    "ids and breeds": (
        under("train/train", LOOSE) + " test/e.png",
        {"labels.csv": "id,breed\n" + IDS, "sample_submission.csv": "id,label\na,0\n"},
    ),
    "ids in images": (under("images", LOOSE), {"train.csv": "id,target\n" + IDS}),
    "Roboflow": (under("train", LOOSE) + " valid/e.png README.txt", {"train/_classes.csv": ONE_HOT}),
    "a list in a split": (under("train", BATCHES) + " test/e.png", {"train/metadata.csv": listing(BATCHES)}),
    "a list over splits": (
        under("train", BATCHES) + " test/e.png",
        {"metadata.csv": listing(under("train", BATCHES)) + "test/e.png,box\n"},
    ),
    "wrapped": (under("photos", CLEAN), {}),
    "wrapped thrice": (under("a/b/train", CLEAN) + " a/b/test/box/e.png README.md", {}),
    "a wrapped list": (under("download", LOOSE), {"download/labels.csv": listing(LOOSE)}),
    "splits with a prefix": (under("seg_train/seg_train", CLEAN) + " seg_test/box/e.png seg_pred/f.png", {}),
    "splits with a year": (under("train2017", CLEAN) + " val2017/box/e.png", {}),
    "splits with a suffix": (under("TrainingSet", CLEAN) + " TestSet/box/e.png", {}),
    "splits within classes": (BY_DAY.replace("day0", "train").replace("day1", "train") + " box/test/e.png", {}),
    "empty folders": ([*CLEAN.split(), "New folder/", "box/old/", "out/.DS_Store"], {}),
    **{
        f"a column {heading}": (
            LOOSE + " e.png",
            {"labels.csv": listing(LOOSE, f"path,label,{heading}\n", "{},{}," + used + "\n") + f"e.png,box,{held}\n"},
        )
        for heading, used, held in [
            ("is_valid", "False", "True"),
            ("is_training_image", "1", "0"),
            ("Set", "train", "val"),
        ]
    },
    "other tables": (CLEAN, {"sales.csv": "id,label\n7,x\n", "train.txt": CLEAN.replace(" ", "\n")}),
}


@pytest.mark.parametrize("layout", READ)
def test_a_layout_gives_the_classes_that_were_meant(tmp_path, caplog, layout):
    assert classes_in(write_tree(tmp_path, *READ[layout])) == MEANT
    assert not caplog.records


@pytest.mark.parametrize("layout", ["ids", "metadata over batches", "wrapped thrice"])
def test_a_bucket_is_read_as_a_disk_is(tmp_path, monkeypatch, layout):
    write_tree(tmp_path / "set", *READ[layout])
    Bucket(tmp_path, monkeypatch)
    assert classes_in("gs://bucket/set@encoding=utf-8" if READ[layout][1] else "gs://bucket/set") == MEANT


STRAY = {"old.csv": listing(CLEAN).replace("b.png,box", "b.png,disc")}
SWAPPED = {"labels.txt": "box/a.png disc\nbox/b.png disc\ndisc/c.png box\ndisc/d.png box"}


@pytest.mark.parametrize(
    ("names", "lists", "question", "answers"),
    [
        (
            CLEAN.replace("disc", "round/disc"),
            {},
            "may be box, round, with @class_depth=1 .* or box, round/disc, with @class_depth=last",
            {"@class_depth=1": {"box": "ab", "round": "cd"}, "@class_depth=last": {"box": "ab", "round/disc": "cd"}},
        ),
        (
            BY_DAY,
            {},
            "may be box, disc, with .* or box/day0, box/day1",
            {"@class_depth=last": {"box/day0": "a", "box/day1": "b", "disc/day0": "c", "disc/day1": "d"}},
        ),
        (CLEAN + " disc/more/e.png", {}, "or box, disc, disc/more", {"@class_depth=1": {"box": "ab", "disc": "cde"}}),
        ("box/a.png box/more/b.png", {}, "may be box, with", {"@class_depth=1": {"box": "ab"}}),
        (CLEAN + " Box/e.png", SORTING, "may be one class", {"@spelling=loose": {"box": "eab", "disc": "cd"}}),
        (CLEAN + " DCIM/e.png", SORTING, "DCIM may be no class", {"@class_depth=1": MEANT | {"DCIM": "e"}}),
        (CLEAN, {"masks/a.png": encoded(Image.new("1", (8, 8)))}, "masks may be no class", {}),
        (BATCHES, {}, "not labelled by batch0, batch1", {"@class_depth=1": {"batch0": "ac", "batch1": "bd"}}),
        (
            "DCIM/100CANON/a.png DCIM/101CANON/b.png",
            {},
            "not labelled by 100CANON, 101CANON",
            {"@class_depth=1": {"100CANON": "a", "101CANON": "b"}},
        ),
        ("JPEGImages/a.png SegmentationClass/b.png", {}, "not labelled by JPEGImages, Segm", {}),
        ("box/a.png test/b.png", {}, "test may be no class", {"@class_depth=1": {"box": "a", "test": "b"}}),
        (CLEAN + " scans/e.dcm", {}, "e.dcm is in a format that is not read", {"@class_depth=1": MEANT}),
        (CLEAN + " .org/e.png", {}, ".org is hidden, but holds images", {"@class_depth=1": MEANT}),
        (under("train", CLEAN) + " car/e.png", {}, "may be a split, or a class like car", {"/train": MEANT}),
        (
            "Box/a.png box/b.png",
            {},
            "'Box' and 'box' may be one class",
            {"@spelling=loose": {"box": "ab"}, "@spelling=exact": {"Box": "a", "box": "b"}},
        ),
        (
            CLEAN,
            STRAY,
            "old.csv labels .*box/b.png as 'disc'.* give the list itself .* @class_depth=1",
            {"@class_depth=1": MEANT, "/old.csv": {"box": "a", "disc": "bcd"}},
        ),
        (CLEAN, SWAPPED, "labels .*box/a.png as 'disc'", {"/labels.txt": {"box": "cd", "disc": "ab"}}),
        ("x/a.png y/b.png x/c.png y/d.png", {"x.csv": listing(LOOSE)}, "as 'box'", {"@label_column=label": MEANT}),
        (CLEAN, {"labels.xlsx": "PK\x03\x04"}, "is a workbook.* Or else", {"@class_depth=1": MEANT}),
    ],
)
def test_a_layout_with_two_readings_is_a_question_that_an_option_answers(tmp_path, names, lists, question, answers):
    with pytest.raises(ValueError, match=question):
        classes_in(write_tree(tmp_path, names, lists))
    assert {option: classes_in(f"{tmp_path}{option}") for option in answers} == answers


@pytest.mark.parametrize(
    "names",
    [
        "test1,test2",
        "bullet_train,test_tube",
        "bus,train",
        "gloves,masks",
        "A,a",
        "-,NA",
        ".22 LR,.NET,9mm",
        "greek/character01,latin/character01",
    ],
)
def test_unusual_names_are_classes(tmp_path, names):
    assert list(classes_in(write_tree(tmp_path, [f"{name}/a.png" for name in names.split(",")]))) == names.split(",")


def test_masks_that_are_named_after_a_photograph_are_left_out_and_counted(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    photo, mask = encoded(Image.fromarray(noise)), encoded(Image.fromarray(noise[..., 0] > 99))
    contents = {"a.jpg": photo, "a.png": mask, "b.png": photo, "b_mask.png": mask, "c.jpg": photo, "c.png": photo}
    dataset = open_dataset(
        str(write_tree(tmp_path, "", {f"x/{n}": c for n, c in (contents | {"d.png": mask}).items()}))
    )
    kept = [os.path.basename(dataset.locate(image)) for image in range(dataset.num_images)]
    assert (kept, dataset.layout) == (["a.jpg", "b.png", "c.jpg", "c.png", "d.png"], "CLASS/IMAGE (masks left out: 2)")


def test_flat_shapes_that_are_named_after_no_photograph_are_kept(tmp_path):
    shapes = {f"round/cell_seg_{number}.png": encoded(Image.new("1", (8, 8))) for number in range(3)}
    assert open_dataset(str(write_tree(tmp_path, "", shapes))).class_sizes == {"round": 3}


def test_a_sorted_folder_has_the_labels_that_were_sorted(tmp_path):
    labels = {"a%2Fb": "a/b", "train": "train", "test": "test", "no_label": "no_label", "refused": None, "gone": "x"}
    names = "a%2Fb/a.png train/b.png test/more/c.png no_label/d.png refused/e.png mine/f.png"
    write_tree(tmp_path, names, {SORTED: json.dumps({"labels": labels}), "labels.csv": "train/b.png,old"})
    assert classes_in(tmp_path) == {"mine": "f", "a/b": "a", "no_label": "d", "test": "c", "train": "b"}
    assert "unlabelled images left out: 1" in open_dataset(str(tmp_path)).layout
    with pytest.raises(ValueError, match="is damaged; delete it"):
        classes_in(write_tree(tmp_path, "", {SORTED: "{"}))


def test_a_lists_images_may_be_in_the_folder_next_to_its_own(tmp_path):
    truth = {"Training_GroundTruth/truth.csv": "image,box,disc\na,1.0,0.0\nb,1.0,0.0\nc,0.0,1.0\nd,0.0,1.0\n"}
    path = write_tree(tmp_path, under("Training_Input", LOOSE), truth) / "Training_GroundTruth/truth.csv"
    assert classes_in(path) == classes_in(tmp_path) == MEANT
    assert "with images in Training_Input" in open_dataset(str(path)).layout


@pytest.mark.parametrize(
    ("names", "lists", "option", "message"),
    [
        (KAGGLE, {}, "", "train_images has 0 class folders and 4 loose images"),
        ("train_a/x/a.png train_b/x/a.png test_a/x/a.png test_b/x/a.png", {}, "", "several named train"),
        ("photos.zip", {}, "", "photos.zip is an archive; unpack it"),
        ("box/a.pdf disc/b.pdf", {}, "", r"0 class folders .*\(other files: 2 .pdf\)"),
        ("data/train-0.parquet", {}, "", "train-0.parquet is a Parquet .* to_csv"),
        ("x.parquet", {}, "/x.parquet", "is a Parquet .* to_csv"),
        (LOOSE, {"train.txt": "a.png 1\nb.png 2", "synsets.txt": "x\ny"}, "", r"no name of its own for line 2 \('2'\)"),
        (LOOSE, {"train.txt": "a.png 0 7\nb.png 0 8"}, "", "may be several labels on line 1"),
        (under("train", LOOSE), {"x.csv": listing(under("/old/test", LOOSE))}, "/x.csv", "a.png, which is not a file"),
        (BATCHES, {"metadata.csv": listing(BATCHES, "file_name,a,b\n")}, "", "column of .*metadata.csv has the labels"),
        (BATCHES, {"labels.xlsx": "PK\x03\x04"}, "", "labels.xlsx is a workbook"),
        (BATCHES, {"a.csv": listing(BATCHES), "b.csv": listing(BATCHES)}, "", "several lists .*a.csv, .*b.csv"),
        (BATCHES, {"batch0/x.csv": "path,label\na.png,box\nc.png,disc"}, "", "x.csv gives its own labels"),
        (CLEAN + " cone/e.png", {"labels.csv": listing(CLEAN)}, "", "leaves out 1 images of the folders"),
        (BATCHES + " batch1/a.png", {"labels.csv": listing(LOOSE)}, "", "Line 2 .* may be .*batch0/a.png or"),
        ("b.png c.png d.png old/a.png", {"labels.csv": listing(LOOSE)}, "", "Line 2 .* a.png, which is not a file"),
        (LOOSE + " ../e.png", {"labels.csv": listing(LOOSE) + "../e.png,box"}, "", "e.png, which is not a file in"),
        (
            "test/x/a.png y/b.png",
            {"labels.csv": "test/x/a.png,x\ny/b.png,y"},
            "",
            "in a split's folder and outside any",
        ),
        (LOOSE, {"test.csv": listing(LOOSE)}, "", "has no train split, only test"),
        (
            LOOSE,
            {"labels.csv": "path,label,set\na.png,x,train\nb.png,y,dev"},
            "",
            r"no known split on line 3 \('dev'\)",
        ),
        (
            CLEAN,
            {"labels.csv": listing(CLEAN, "file,a,b\n")},
            "",
            "has the labels.* Or else take the classes from the folders",
        ),
        (CLEAN, {}, "@class_depth=2", "above class_depth 2"),
        (CLEAN, {}, "@class_depth=0", "class_depth must be a whole number of at least 1"),
        (CLEAN, {}, "@class_depth=one", "class_depth must be a whole number"),
        (CLEAN, {}, "@class-depth=1", "Did you mean 'class_depth'"),
        (CLEAN, {}, "@encoding=", "has no value"),
        (CLEAN, {}, "@label_column=breed", "class folders, to which label_column does not apply"),
        (LOOSE, {"x.csv": listing(LOOSE)}, "/x.csv@class_depth=1", "a list, to which class_depth does not apply"),
        ("x.tar.gz", {}, "/x.tar.gz", "is an archive; unpack it"),
        (LOOSE, {}, "/a.png", "is not a folder"),
    ],
)
def test_an_ambiguous_layout_is_refused_with_the_cause(tmp_path, names, lists, option, message):
    with pytest.raises(ValueError, match=message):
        classes_in(f"{write_tree(tmp_path / 'set', names, lists)}{option}")


@pytest.mark.parametrize(
    ("names", "depth", "classes"),
    [
        (BY_DAY, 1, MEANT),
        (BY_DAY, 2, {"day0": "ac", "day1": "bd"}),
        (under("photos/train", BY_DAY) + " photos/test/box/day0/e.png", 1, MEANT),
        (CLEAN.replace("box/b", "box/more/b"), 1, MEANT),
        ("car/suv/a.png train/metro/b.png", 1, {"car": "a", "train": "b"}),
        ("test/a.png train/b.png", 1, {"test": "a", "train": "b"}),
    ],
)
def test_class_depth_names_the_level_of_the_classes_and_overrules_a_list(tmp_path, caplog, names, depth, classes):
    write_tree(tmp_path, names, {"labels.csv": f"path,label\n{names.split()[0]},other\n"})
    assert classes_in(f"{tmp_path}/@class_depth={depth}") == classes
    assert not caplog.records


def test_the_only_labelled_split_stands_in_for_test_unless_that_has_class_folders(tmp_path):
    assert classes_in(write_tree(tmp_path, *READ["ids"]), "test") == MEANT
    assert "train.csv" in open_dataset(str(tmp_path), "test").layout
    (tmp_path / "test_images/a.png").unlink()
    assert classes_in(write_tree(tmp_path, "test_images/box/e.png"), "test") == {"box": "e"}


def test_a_pipe_is_no_image(tmp_path):
    os.mkfifo(write_tree(tmp_path, CLEAN) / "box/e.png")
    assert classes_in(tmp_path) == MEANT


def test_records_are_found_in_a_wrapper(tmp_path):
    write_records(tmp_path / "download" / "birds", {"owl": 2})
    assert open_dataset(str(tmp_path / "download")).class_sizes == {"owl": 2}


def test_the_layout_says_what_was_left_out(tmp_path):
    write_tree(tmp_path, under("photos", CLEAN + " box/e.dcm disc/f.DCM empty/") + " LICENSE")
    assert open_dataset(str(tmp_path)).description == (
        "4 images of 2 classes, read as photos/CLASS/IMAGE "
        "(other files ignored: 2 .dcm, 1 without an extension; folders without images skipped: empty)"
    )


@pytest.mark.parametrize(
    ("folders", "listed", "groups"),
    [
        ("photos/x photos/y", False, [[0, 1]]),
        ("test/photos/x test/photos/y", False, [[0, 1]]),
        ("test/test/x test/test/y", False, [[0, 1]]),
        ("test/x test/y", True, []),
        ("x y", True, []),
        ("g/x h/y", True, [[0], [1]]),
    ],
)
def test_a_wrapper_or_a_list_that_only_renames_keeps_the_released_episodes(tmp_path, folders, listed, groups):
    first, second = folders.split()
    labels = {f"{first}/{n}.png": "9" for n in range(3)} | {f"{second}/{n}.png": "10" for n in range(4)}
    lists = {"labels.csv": "".join(f"{path},{label}\n" for path, label in labels.items())} if listed else {}
    dataset = open_dataset(str(write_tree(tmp_path, labels, lists)) + "@label_column=label" * listed)
    assert list(dataset.class_sizes) == (["9", "10"] if listed else ["x", "y"])
    assert [dataset.locate(image) for image in range(7)] == [f"{tmp_path}/{path}" for path in labels]
    stored = describe_dataset(dataset, FULL_RANGE, saw_imagenet=False)["classes_sha256"]
    assert stored == hashlib.sha256(repr(([3, 4], groups)).encode()).hexdigest()


def test_a_looping_link_loses_only_itself(tmp_path):
    root = write_tree(tmp_path / "set", CLEAN + " box/e.dcm ../other/f.png")
    for name, target in {"box/self": "self", "box/top": "..", "disc/above": "../.."}.items():
        (root / name).symlink_to(target)
    assert classes_in(root) == MEANT
    names = ["box/a.png", "box/b.png", "box/e.dcm", "box/self", "box/top", "disc/c.png", "disc/d.png", "disc/above"]
    assert list(images_under(root)) == [(str if "png" in name else Skipped)(f"{root}/{name}") for name in names]


def test_ids_match_however_their_accents_are_stored(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é")
    write_tree(tmp_path, [f"{decomposed}/{decomposed}.png"], {"labels.csv": "id,label\né,box\n"})
    assert classes_in(tmp_path / "labels.csv") == {"box": decomposed}


@pytest.mark.parametrize("lists", [{}, {"labels.csv": "id,label\n" + IDS}])
def test_each_folder_is_listed_once(tmp_path, monkeypatch, lists):
    listed, list_names = [], files.list_names
    monkeypatch.setattr(files, "list_names", lambda folder: listed.append(folder) or list_names(folder))
    assert classes_in(write_tree(tmp_path, under("a/train", CLEAN), lists)) == MEANT
    assert sorted(listed) == sorted(folder for folder, _, _ in os.walk(tmp_path))


def test_a_workdir_inside_a_dataset_with_options_is_refused(run, tmp_path):
    with pytest.raises(ValueError, match="is inside dataset"):
        run(datasets=f"{write_tree(tmp_path, BY_DAY)}@class_depth=1", workdir=tmp_path / "out")


def test_a_trained_head_has_an_output_for_an_empty_folder(tmp_path):
    root = write_classes(tmp_path / "data", {"ant": 2, "bee": 0, "cat": 1})
    dataset = open_dataset(str(root))
    corpus = Corpus({"data": dataset}, [FULL_RANGE], Preprocessing(16))
    assert (list(dataset.class_sizes), corpus.num_classes("data")) == (["ant", "cat"], 3)
    assert sorted(corpus.sample("data", 3, np.random.default_rng(0))[1]) == [0, 0, 2]


def opened(root, sizes):
    return open_dataset(str(write_classes(root, sizes)))


def test_a_flat_folder_is_read_in_name_order(tmp_path):
    dataset = opened(tmp_path, {"b": 1, "a, with é and 猫": 2})
    assert list(dataset.class_sizes.items()) == [("a, with é and 猫", 2), ("b", 1)]
    assert dataset.read(2) == (tmp_path / "b" / "0.png").read_bytes()
    assert dataset.description == "3 images of 2 classes, read as CLASS/IMAGE"


def test_two_levels_are_groups(tmp_path):
    dataset = opened(tmp_path, {"greek/a": 1, "greek/b": 1, "latin/c": 3})
    assert dataset.groups == {"greek": range(2), "latin": range(2, 3)}
    assert dataset.description == "5 images of 3 classes in 2 groups, read as GROUP/CLASS/IMAGE"


@pytest.mark.parametrize(
    ("sizes", "classes", "layout"),
    [
        ({"train/a": 1, "val/b": 1, "test/c": 1}, ["c"], "test/CLASS/IMAGE"),
        ({"Train/a": 1, "Test/g/c": 1, "Test/h/d": 1, "annotations": 0}, ["g/c", "h/d"], "Test/GROUP/CLASS/IMAGE"),
        ({"test/c": 1}, ["c"], "test/CLASS/IMAGE"),
        ({"Training/a": 1, "Test/a": 1}, ["a"], "Test/CLASS/IMAGE"),
        ({"extra/a": 1, "test/b": 1, "val/b": 1}, ["b"], "test/CLASS/IMAGE (folders left out: extra)"),
    ],
)
def test_splits_are_told_from_groups_and_classes(tmp_path, sizes, classes, layout):
    dataset = opened(tmp_path, sizes)
    assert (list(dataset.class_sizes), dataset.layout) == (classes, layout)


def test_clutter_changes_nothing_and_links_are_followed(tmp_path):
    root = write_classes(tmp_path / "data", {"a": 2, "a/.ipynb_checkpoints": 1, "__MACOSX/a": 1})
    for name in (".DS_Store", "a/._0.png", "a/Thumbs.db", "a/notes.txt", "labels.csv"):
        (root / name).write_text("clutter")
    (root / "a/1.png").rename(root / "a/1.JPG")
    (root / "b").symlink_to(write_classes(tmp_path / "elsewhere", {"b": 3}) / "b")
    dataset = open_dataset(str(root))
    assert dataset.class_sizes == {"a": 2, "b": 3}
    assert dataset.layout == "CLASS/IMAGE (other files ignored: 1 .csv, 1 .txt)"


def test_decomposed_accents_sort_as_composed_ones(tmp_path):
    dataset = opened(tmp_path, {unicodedata.normalize("NFD", "é"): 1, "f": 2})
    assert list(dataset.class_sizes.values()) == [2, 1]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({}, "0 class folders and 0 loose images"),
        ({"train": 1, "test": 2}, "test has 0 class folders and 2 loose images"),
        ({"train/a": 1, "val/a": 1}, "none named test; give one, such as .*val"),
    ],
)
def test_a_layout_that_cannot_be_read_is_explained(tmp_path, sizes, message):
    with pytest.raises(ValueError, match=message):
        opened(tmp_path, sizes)


def test_a_split_is_chosen_only_where_there_are_splits(tmp_path):
    write_classes(tmp_path, {"Training/a": 1, "val/b": 1})
    assert [*open_dataset(str(tmp_path), "train").class_sizes, *open_dataset(str(tmp_path), "valid").class_sizes] == [
        "a",
        "b",
    ]
    assert open_dataset(str(tmp_path / "val"), "train").class_sizes == {"b": 1}
    with pytest.raises(ValueError, match="Did you mean 'valid'"):
        open_dataset(str(tmp_path), "val")


def test_a_folder_in_a_bucket_is_read_as_on_disk_whatever_the_order_of_its_listing(tmp_path, monkeypatch):
    local = opened(tmp_path / "set", {"test/greek/a": 2, "test/greek/b": 1, "test/latin/c": 3, "train/a/b": 1})
    Bucket(tmp_path, monkeypatch)
    remote = open_dataset("gs://bucket/set")
    assert (remote.description, remote.class_sizes, remote.groups) == (
        local.description,
        local.class_sizes,
        local.groups,
    )
    assert [remote.read(image) for image in range(6)] == [local.read(image) for image in range(6)]
    assert remote.locate(5) == "gs://bucket/set/test/latin/c/2.png"
    with pytest.raises(ValueError, match="gs://bucket/other does not exist"):
        open_dataset("gs://bucket/other")
