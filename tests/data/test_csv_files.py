"""CSV and JSON Lines files of images and labels."""

import locale

import pytest

from ifr_jax.data.sources import open_dataset
from tests.trees import classes_in, write_tree

MEANT = {"box": "ab", "disc": "c"}
ROWS = "a.png,box\nb.png,box\nc.png,disc\n"
SPLIT = "path,label,split\na.png,box,train\nb.png,box,Train\nc.png,disc,training\nd.png,cone,test\n"

CSV = "filename,label\nc.png,007\nb.png,é\na.png,é\n"

SAVED = {
    "Excel": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CSV.replace("\n", "\r"),
    "European Excel": ("sep=;\n" + CSV.replace(",", ";") + ";\n").encode("cp1252"),
    "Unicode text": CSV.replace(",", "\t").encode("utf-16"),
    "decomposed": CSV.replace("é", "e\u0301", 1),
    "no header": CSV.partition("\n")[2],
    "typed": 'My split\n\n Label , File Name\n007, "c.png"\n\né , b.png \né,a.png',
    "pandas": ",filename,label\n0,c.png,007\n1,b.png,é\n2,a.png,é\n",
    "bars": CSV.replace(",", "|"),
    "joined": CSV.replace("a.png,é", "label,filename\né,a.png"),
    "a title like a header": "Images, labels\nid,filename,label\n0,c.png,007\n1,b.png,é\n2,a.png,é\n",
    "a comma in every row": "filename;label;size, cm\nc.png;007;1,5\nb.png;é;2,5\na.png;é;3,5\n",
    "ragged": "filename;label;note\nc.png;007\nb.png;é;'a', 'b'\na.png;é;;\n",
    "a heading of two lines": 'filename,"my\nnote",label\nc.png,,007\nb.png,,é\na.png,,é\n',
    "headings as data": "filename,label,kind,note\nc.png,007,class,file\nb.png,é\na.png,é\n",
    "title and empty rows": "My labels,\n,\n" + CSV.replace("007\n", "007\n,\n\n"),
    "capitals": CSV.replace("filename,label", "Path,LABEL"),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, option="", name="list.csv", split="train"):
        write_tree(tmp_path / "set", "a.png b.png c.png d.png -e.png", {name: content})
        return classes_in(f"set/{name}{option}", split)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_is_read_however_it_was_saved(read, form):
    assert list(read(SAVED[form]).items()) == [("007", "c"), ("é", "ab")]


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
        ("Datei;Art\n" + ROWS.replace(",", ";"), ""),
        ("path,label\nA.PNG,box\nb.png,box\nc.PNG,disc", ""),
        ("image,box,disc,Remarks\na,1E+00,0E+00,torn\nb,1,0,\nc,0,1,", ""),
        ("img,mask,label\na,d.png,box\nb,d.png,box\nc,d.png,disc", ""),
        ("file,class_id,class_name\na,0,box\nb,0,box\nc,1,disc", ""),
        (ROWS + "a.png,box\nd.png,\n-e.png,N/A\n", ""),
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
    assert read("filename,coins,notes\na.png,1,0\nb.png,0,1\n") == {"coins": "a", "notes": "b"}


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
    ("usual", "other"), [("box", "Box"), ("box", "box;"), ("box", "bo\u200bx"), ("1", "1.0"), ("M 6", "M\xa06")]
)
def test_spellings_of_one_class_are_read_as_the_commonest(read, usual, other):
    assert read(f"path,label\na.png,{other}\nb.png,{usual}\nc.png,{usual}\n") == {usual: "abc"}


def test_the_layout_says_what_was_respelled_or_left_out(read):
    read("a.png,box\nb.png,Box\nc.png,\n")
    assert open_dataset("set/list.csv").layout.endswith("(rows without a label left out: 1; read: 'Box' as 'box')")


@pytest.mark.parametrize(
    ("usual", "other", "loosely"),
    [
        *[("box", missing, "bc") for missing in ("NA", "?", ".", "None", "null", "#N/A", "#DIV/0!")],
        *[(*alike, "abc") for alike in [("a", "A"), ("aa", "Aa"), ("7", "007"), ("box", "box."), ("a b", "a_b")]],
    ],
)
def test_a_doubtful_label_is_a_question_that_the_spelling_answers(read, usual, other, loosely):
    content = f"a.png,{other}\nb.png,{usual}\nc.png,{usual}\n"
    with pytest.raises(ValueError, match=r"on line 1 .*@spelling=loose.*@spelling=exact"):
        read(content)
    assert read(content, "@spelling=exact") == {other: "a", usual: "bc"}
    assert read(content, "@spelling=loose") == {usual: loosely}


@pytest.mark.parametrize("labels", ["A+,A-,A", "1,-1,11", "none,other,#1", "C,C#,C++", "1-1,11,1-2"])
def test_labels_that_differ_by_a_sign_are_classes(read, labels):
    meant = dict(zip(labels.split(","), "abc", strict=True))
    assert read("".join(f"{stem}.png,{label}\n" for label, stem in meant.items())) == meant


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a.png,x\nb.png,y\nc.png,x y", {}, r"several labels on line 3 \('x y'\)"),
        ("a.png,0.1\nb.png,0.2\nc.png,3", {}, "may be measurements"),
        ("path,class,category\na.png,x,p\nb.png,y,p\nc.png,y,p", {}, "which column .* has the labels"),
        ('image,choice\na.png,"{""choices"": [""x"", ""y""]}"', {}, "Line 2 .* several lines or values"),
        ('path,label,note\na.png,box,"5 in\nb.png,box,\nc.png,disc,3"\n', {}, "Line 2 .* unclosed quote"),
        ('id,label,note\na,box,"5 in\nb,box,\n', {}, "Line 2 .* unclosed quote"),
        ("path,text\na.png,a box\nb.png,a disc\n", {}, "has the labels, among 'path', 'text'; .*--label-column"),
        ("id,species,breed\na,dog,pug\n", {}, "which column .* has the labels"),
        ("before,after,label\na.png,b.png,box\n", {}, "which column .* has the images"),
        ("path,label,label\na.png,box,disc\n", {}, "different columns named 'label'"),
        ("path,label\n" + ROWS, {"option": "@label_column=kind"}, "no column 'kind'; choose from: 'path', 'label'"),
        (ROWS, {"option": "@label_column=kind"}, "no column 'kind'"),
        ("path,box,disc\na.png,1,1\n", {}, "Line 2 .* several labels, 'box', 'disc'"),
        ("path,box,disc\na.png,0,0\n", {}, "Line 2 .* has no label"),
        (SPLIT + "e.png,box,tset\n", {}, r"no known split on line 6 \('tset'\)"),
        ("path,label,split\na.png,box,test\n", {}, "has no train split, only test"),
        (CSV + "gone.png,x", {}, "Line 5 of .* lists gone.png, which is not a file"),
        (CSV + "./a.png,x", {}, "Line 5 .* lists ./a.png again"),
        (CSV + "d.png;x", {}, "Line 5 .* lists d.png;x, which is not a file"),
        (CSV.replace("007", '"007'), {}, "unclosed quote"),
        ("path,label,\na.png,bolt, M6", {}, "more cells"),
        ("a,box\nb.png,disc\nc.png,disc", {}, "starts with the image a;"),
        ('{"path": "a.png", "label": ["box"]}', {"name": "a.jsonl"}, "Line 1 .* several lines or values"),
        ('{"path": "a.png", "label": null}', {"name": "a.jsonl"}, "gives no image a label"),
        ('[{"path": "a.png", "label": "x"},]', {"name": "a.json"}, "not valid JSON"),
        ('{}\n["a.png"]', {"name": "a.jsonl"}, "Line 2 .* is not a JSON object"),
    ],
)
def test_a_list_that_could_be_misread_is_refused(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_a_path_starts_from_the_lists_folder_with_either_slash(tmp_path, monkeypatch):
    write_tree(tmp_path, "x/a.png x/b.png", {"labels.csv": "path,label\nx\\b.png,box\nx/a.png,box"})
    monkeypatch.chdir(tmp_path / "x")
    dataset = open_dataset(str(tmp_path / "labels.csv"))
    assert [dataset.locate(image) for image in range(2)] == [f"{tmp_path}/x/a.png", f"{tmp_path}/x/b.png"]


@pytest.mark.parametrize("rows", ["a.png;bolt, M6\nb.png;nut, M6\n", "bolt, M6;a.png\nnut;b.png\n"])
def test_a_comma_in_a_label_is_not_taken_for_the_delimiter(read, rows):
    assert read(rows)["bolt, M6"] == "a"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_usual_encodings_need_no_name(read, caplog, encoding):
    labels = {"5 m³": "a", "café": "b", "þýðing": "c", "¾ €": "d"}
    assert read("".join(f"{stem}.png,{label}\n" for label, stem in labels.items()).encode(encoding)) == labels
    assert not caplog.records


@pytest.mark.parametrize("saved_as", ["cp1251", "utf-8"])
def test_the_systems_encoding_comes_after_utf_8_and_before_windows_1252(read, monkeypatch, saved_as):
    monkeypatch.setattr(locale, "getencoding", lambda: "cp1251")
    assert read("a.png,кошка".encode(saved_as)) == {"кошка": "a"}


@pytest.mark.parametrize(
    ("label", "saved_as", "named"),
    [
        ("猫", "shift_jis", "shift_jis"),
        ("кошка", "cp1251", "Windows-1251"),
        ("é", "utf-8-sig", "utf-8"),
        ("é", "latin-1", "latin-1"),
    ],
)
def test_an_encoding_is_named_after_the_path(read, caplog, label, saved_as, named):
    assert read(f"a.png,{label}".encode(saved_as), f"@encoding={named}") == {label: "a"}
    assert not caplog.records


@pytest.mark.parametrize(
    ("content", "option", "message"),
    [
        (CSV, "@encoding=klingon", "as klingon; .* name its encoding"),
        (CSV, "@encoding=base64", "as base64;"),
        (CSV, "@encoding=ascii", "as ascii;"),
        ("a.png,コーヒー".encode("shift_jis"), "", "or windows-1252; .* @encoding=shift_jis"),
        (CSV.encode("utf-8-sig") + "d.png,é".encode("cp1252"), "", "as utf-8;"),
        (CSV.encode("utf-16")[:-1], "", "as utf-16le;"),
        ("".encode("utf-16"), "", "Cannot find the files and labels"),
        ("PK\x03\x04", "", "save it as CSV"),
    ],
)
def test_text_that_does_not_decode_is_refused(read, caplog, content, option, message):
    with pytest.raises(ValueError, match=message):
        read(content, option)
    assert not caplog.records
