"""Lists of files and their labels."""

import re
import shutil

import pytest

from ifr_jax import Classifier
from ifr_jax.data.sources import open_dataset
from tests.trees import classes_in, write_tree


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, bars):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bars, "bars")


CLEAN = "path,label\nbars/flat/0.png,liège\nbars/upright/0.png,007\nbars/flat/1.png,liège\n"
SAVED = {
    "clean": CLEAN.encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "Excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": CLEAN.replace("/", "\\").encode("cp1252"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "title and empty rows": ("My labels,\n,\n" + CLEAN.replace("007\n", "007\n,\n\n")).encode(),
    "capitals": CLEAN.replace("path,label", "Path,LABEL").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_labels_csv_is_read_however_it_was_saved(form, tmp_path, monkeypatch):
    (tmp_path / "labels.csv").write_bytes(SAVED[form])
    monkeypatch.chdir("bars")
    dataset = open_dataset(str(tmp_path / "labels.csv"))
    assert dataset.class_sizes == {"007": 1, "liège": 2}
    expected = [f"{tmp_path}/bars/{name}.png" for name in ("upright/0", "flat/0", "flat/1")]
    assert [dataset.locate(image) for image in range(3)] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "gone.png,x", "Line 5 of .* lists gone.png, which is not a file"),
        (CLEAN + "./bars/flat/0.png,x", "Line 5 .* lists ./bars/flat/0.png again"),
        (CLEAN + "bars/flat/2.png,", "Line 5 .* has no label"),
        (CLEAN.replace("007", '"007'), "unclosed quote"),
        ("path,label,\nbars/flat/0.png,bolt, M6", "more cells"),
        ("bars/flat/0,a\nbars/flat/1.png,b", "Line 1 .* may be a title or an image"),
        ("path,label\nbars/flat/0.png,コーヒー".encode("shift_jis"), "unknown encoding"),
        ("PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_labels_csv_names_the_cause(vit, tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        Classifier(backbone=vit).fit("labels.csv")


MEANT = {"box": "ab", "disc": "c"}
ROWS = "a.png,box\nb.png,box\nc.png,disc\n"
SPLIT = "path,label,split\na.png,box,train\nb.png,box,Train\nc.png,disc,training\nd.png,cone,test\n"


@pytest.fixture
def read(tmp_path):
    def read(content, option="", name="list.csv", split="train"):
        write_tree(tmp_path / "set", "a.png b.png c.png d.png -e.png", {name: content})
        return classes_in(f"set/{name}{option}", split)

    return read


@pytest.mark.parametrize(
    ("content", "option"),
    [
        ("id,breed\n" + ROWS.replace(".png", ""), ""),
        ("Dogs of 2024\n\nid;kind\n" + ROWS.replace(".png", "").replace(",", ";"), ""),
        ("id,scan,label\n1,a.png,box\n2,b.png,box\n3,c.png,disc\n", ""),
        ("Photos, 2024\npath;label\n" + ROWS.replace(",", ";"), ""),
        (ROWS.replace("\n", ",\n"), ""),
        ("path,label\n" + ROWS.replace("c.png", "\ufeffpath,label\nc.png"), ""),
        ("path,label,a,b\n" + ROWS.replace("b.png,box", "b.png,box,class,file"), ""),
        ("filename,box,disc\na.png,1,0\nb.png,1.0,\nc.png,FALSE,TRUE\n", ""),
        (SPLIT, ""),
        (SPLIT.replace("split", "data set").replace("cone", ""), ""),
        ("Datei,Art\n" + ROWS, "@path_column=datei"),
        ("Bild,Art,label\n" + ROWS.replace(".png", "").replace("\n", ",x\n"), "@label_column=Art@path_column=Bild"),
        (("画像,種類\n" + ROWS).encode("shift_jis"), "@encoding=shift_jis@label_column=種類"),
    ],
)
def test_the_columns_are_found_or_named(read, caplog, content, option):
    assert read(content, option) == MEANT
    assert not caplog.records


def test_a_row_that_holds_headings_is_a_row(read):
    assert read("path,label,note\na.png,box,\nb.png,class,file\n") == {"box": "a", "class": "b"}
    assert read("id,label,note\na,box,\nb,class,file\n") == {"box": "a", "class": "b"}


def test_one_of_roboflows_classes_may_be_called_label(read):
    assert read("filename,label,cap\na.png,1,0\nb.png,0,1\n", name="_classes.csv") == {"cap": "b", "label": "a"}


def test_a_split_column_gives_each_split_its_rows(read):
    assert read(SPLIT, split="test") == {"cone": "d"}
    assert open_dataset("set/list.csv", "train").layout == "the files in list.csv, in its train rows"
    with pytest.raises(ValueError, match="has no valid split, only test and train"):
        read(SPLIT, split="valid")


def test_labels_that_are_named_like_splits_stay_labels(read):
    assert read("path,label\na.png,train\nb.png,test\n") == {"test": "b", "train": "a"}


def test_what_predict_wrote_is_read_back(read):
    written = "path,label,probability\n'-e.png,'+ve,0.9\na.png,+ve,1\nb.png,'tis,0.8\n"
    assert read(written) == {"'tis": "b", "+ve": "-ea"}


def test_accents_are_one_label_however_they_are_stored(read):
    assert read("a.png,\u00e9\nb.png,e\u0301\n") == {"é": "ab"}
    lines = '{"id": "a", "label": "\\u00e9"}\n{"id": "b", "label": "e\\u0301"}\n{"id": "c", "label": 7}'
    assert read(lines, name="list.jsonl") == {"7": "c", "é": "ab"}


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ("1", "1.0", "'1' and '1.0'"),
        ("M 6", "M\xa06", r"'M 6' and 'M\\xa06'"),
        ("NA", "box", r"missing label on line 1 \('NA'\), which"),
        ("nan", "null", r"line 1 \('nan'\), line 2 \('null'\)"),
    ],
)
def test_a_doubtful_label_is_kept_with_a_warning(read, caplog, first, second, warning):
    assert read(f"a.png,{first}\nb.png,{second}\n") == {first: "a", second: "b"}
    assert re.search(warning, caplog.text)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a.png,#N/A\nb.png,#1\nc.png,#DIV/0!\n", {}, r"error .* on line 1 \('#N/A'\), line 3 \('#DIV/0!'\);"),
        ('path,label,note\na.png,box,"5 in\nb.png,box,\nc.png,disc,3"\n', {}, "Line 2 .* unclosed quote"),
        ('id,label,note\na,box,"5 in\nb,box,\n', {}, "Line 2 .* unclosed quote"),
        ("path,text\na.png,a box\nb.png,a disc\n", {}, "has the labels, among 'path', 'text'; .*--label-column"),
        ("id,species,breed\na,dog,pug\n", {}, "which column .* has the labels"),
        ("before,after,label\na.png,b.png,box\n", {}, "which column .* has the images"),
        ("path,label,label\na.png,box,disc\n", {}, "different columns named 'label'"),
        ("path,label\n" + ROWS, {"option": "@label_column=kind"}, "no column 'kind'; choose from: 'path', 'label'"),
        (ROWS, {"option": "@label_column=kind"}, "no header with the column 'kind'"),
        ("path,box,disc\na.png,1,1\n", {}, "Line 2 .* several labels, 'box', 'disc'"),
        ("path,box,disc\na.png,0,0\n", {}, "Line 2 .* has no label"),
        ("path,box,disc\na.png,1,2\n", {"name": "_classes.csv"}, "Line 2 .* more than 0 and 1"),
        (SPLIT + "e.png,box,tset\n", {}, r"no known split on line 6 \('tset'\)"),
        ("path,label,split\na.png,box,test\n", {}, "has no train split, only test"),
        ('{"path": "a.png", "label": ["box"]}', {"name": "a.jsonl"}, "Line 1 .* several lines or values"),
        ('{"path": "a.png", "label": null}', {"name": "a.jsonl"}, "Line 1 .* has no label"),
        ('\n["a.png"]', {"name": "a.jsonl"}, "Line 2 .* is not a JSON object"),
    ],
)
def test_a_list_that_could_be_misread_is_refused(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)
