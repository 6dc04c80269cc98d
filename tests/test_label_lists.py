"""Lists of files and their labels."""

import shutil

import pytest

from ifr_jax import Classifier
from ifr_jax.data.sources import open_dataset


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
