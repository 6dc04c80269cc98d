"""The layouts of FewTURE's benchmarks in which a split is a list."""

import pytest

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


SAVED = {
    "Excel": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CSV.replace("\n", "\r"),
    "European Excel": ("sep=;\n" + CSV.replace(",", ";") + ";\n").encode("cp1252"),
    "Unicode text": CSV.replace(",", "\t").encode("utf-16"),
    "decomposed": CSV.replace("é", "e\u0301", 1),
    "no header": CSV.partition("\n")[2],
    "typed": 'My split\n\n Label , File Name\nn2, "b1.jpg"\n\né , a2.jpg \né,a1.jpg',
    "pandas": ",filename,label\n0,b1.jpg,n2\n1,a2.jpg,é\n2,a1.jpg,é\n",
    "bars": CSV.replace(",", "|"),
    "joined": CSV.replace("a1.jpg,é", "label,filename\né,a1.jpg"),
    "a title like a header": "Images, labels\nid,filename,label\n0,b1.jpg,n2\n1,a2.jpg,é\n2,a1.jpg,é\n",
    "a comma in every row": "filename;label;size, cm\nb1.jpg;n2;1,5\na2.jpg;é;2,5\na1.jpg;é;3,5\n",
    "ragged": "filename;label;note\nb1.jpg;n2\na2.jpg;é;'a', 'b'\na1.jpg;é;;\n",
    "a heading of two lines": 'filename,"my\nnote",label\nb1.jpg,,n2\na2.jpg,,é\na1.jpg,,é\n',
    "headings as data": "filename,label,kind,note\nb1.jpg,n2,class,file\na2.jpg,é\na1.jpg,é\n",
    "paths": CSV.replace("b1", "images\\b1").replace("a1", "./images/a1"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_is_read_however_it_was_saved(write, form):
    assert contents(open_dataset(write({"test.csv": SAVED[form]}), "test")) == EXPECTED


def test_listed_images_may_be_in_class_folders(write):
    folder = write({"test.csv": "filename,label\n1.png,fox\n1.png,bed\n"}, CLASSES)
    assert contents(open_dataset(folder, "test")) == ([("bed", 1), ("fox", 1)], ["data/bed/1.png", "data/fox/1.png"])


def test_a_list_of_classes(write):
    lists = {"splits/bertinetto/test.txt": "\ufefffox \r\n\r\nbed", "splits/bertinetto/train.txt": "bus\n"}
    dataset = open_dataset(write(lists, (*CLASSES, "data/bus/1.png")), "test")
    assert contents(dataset) == ([("bed", 1), ("fox", 2)], ["data/bed/1.png", "data/fox/1.png", "data/fox/2.png"])


@pytest.mark.parametrize(
    "files", [("images/1.png", "data/1.png", "notes.csv", "test.txt"), ("test/a/1.png", "test.csv")]
)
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
        ({"test.csv": CSV + "other.jpg\n"}, "Line 5 .* has no label"),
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


@pytest.mark.parametrize("rows", ["a1.jpg;bolt, M6\na2.jpg;nut, M6\n", "bolt, M6;a1.jpg\nnut;a2.jpg\n"])
def test_a_comma_in_a_label_is_not_taken_for_the_delimiter(write, rows):
    assert open_dataset(write({"test.csv": rows}), "test").class_sizes["bolt, M6"] == 1


def write_one_label(write, label, encoding):
    return write({"test.csv": f"path,label\nimages/a1.jpg,{label}".encode(encoding)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("label", ["5 m³", "café", "þýðing", "¾ €"])
def test_the_usual_encodings_need_no_name(write, caplog, label, encoding):
    assert open_dataset(write_one_label(write, label, encoding), "test").class_sizes == {label: 1}
    assert bool(caplog.records) == (encoding == "cp1252")


def test_text_that_may_be_in_another_encoding_is_quoted_with_the_remedy(write, caplog):
    open_dataset(write_one_label(write, "кошка", "cp1251"), "test")
    assert "êîøêà" in caplog.text and "@encoding=" in caplog.text


@pytest.mark.parametrize("source", ["{}", "{}/test.csv"])
@pytest.mark.parametrize(
    ("label", "saved_as", "named"),
    [("猫", "shift_jis", "shift_jis"), ("кошка", "cp1251", "Windows-1251"), ("é", "utf-8-sig", "utf-8")],
)
def test_an_encoding_is_named_after_the_path(write, caplog, source, label, saved_as, named):
    folder = write_one_label(write, label, saved_as)
    assert open_dataset(f"{source.format(folder)}@encoding={named}").class_sizes == {label: 1}
    assert not caplog.records


def test_a_folders_own_name_may_end_like_an_encoding(write):
    folder = write({"test.csv": CSV, "../set@encoding=ascii/fox/1.png": ""})
    assert open_dataset(f"{folder}@encoding=ascii").class_sizes == {"fox": 1}


@pytest.mark.parametrize(
    ("content", "option", "message"),
    [
        (CSV, "@encoding=klingon", "Unknown encoding 'klingon'"),
        (CSV, "@encoding=base64", "Unknown encoding 'base64'"),
        (CSV, "@encoding=ascii", "is not valid ascii"),
        ("a1.jpg,コーヒー".encode("shift_jis"), "", "unknown encoding; .* @encoding=shift_jis"),
        (CSV.encode("utf-8-sig") + "other.jpg,é".encode("cp1252"), "", "marked as utf-8"),
        (CSV.encode("utf-16")[:-1], "", "marked as utf-16"),
    ],
)
def test_text_that_does_not_decode_is_refused(write, caplog, content, option, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(f"{write({'test.csv': content})}/test.csv{option}")
    assert not caplog.records
