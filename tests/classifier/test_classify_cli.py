"""`ifr fit`, `ifr predict` and `ifr explain`."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.backbones.saving import write_converted
from ifr_jax.classifier.examples import sources
from ifr_jax.classifier.predicting import label_stream
from ifr_jax.cli.main import main
from tests.drawings import bar, write_bars


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, bars):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bars, "bars")


def test_fit_then_predict_keeps_names_as_text(vit, tmp_path, capsys):
    write_converted(vit, tmp_path / "vit")
    write_bars(tmp_path / "named", names=("=1+1", 'é, "猫"'))
    assert main(["fit", "named", "--output", "model", "--backbone", "vit"]) == 0
    assert "Cross-validated accuracy: 100.0% of 10 images" in capsys.readouterr().out
    Image.fromarray(bar("flat")).save("@a;=b\r.png")
    assert main(["predict", "model", "@a;=b\r.png", 'named/é, "猫"/0.png', "--top-k", "9"]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out, newline=""))
    assert header == ["path", "label", "probability", "label_2", "probability_2"]
    assert [row[:2] for row in rows] == [["'@a;=b\r.png", "'=1+1"], ['named/é, "猫"/0.png', 'é, "猫"']]
    assert float(rows[0][2]) + float(rows[0][4]) == pytest.approx(1)


def test_flags_say_how_to_read_the_folder(vit, tmp_path):
    write_converted(vit, tmp_path / "vit")
    write_bars(tmp_path / "days", names=("box/day0", "disc/day0"))
    rows = [f"bars/{kind}/{n}.png,{n},{name}" for kind, name in (("flat", "平"), ("upright", "縦")) for n in range(5)]
    (tmp_path / "list.csv").write_text("\n".join(["写真,label,向き", *rows]), encoding="shift_jis")
    listed = ["list.csv@encoding=shift_jis", "--path-column=写真", "--label-column=向き"]
    for source, classes in ((["days", "--class-depth=1"], ["box", "disc"]), (listed, ["平", "縦"])):
        assert main(["fit", *source, "--output=model", "--backbone=vit", "--method=ncc"]) == 0
        assert Classifier.load("model").classes_.tolist() == classes


def test_unreadable_files_are_named_and_the_rest_labelled(saved, classifier, tmp_path, capsys):
    (tmp_path / "bars/flat/1.png").write_text("broken")
    (tmp_path / "empty").mkdir()
    assert main(["predict", str(saved), "bars", "gone.png", "empty", "--format", "jsonl"]) == 1
    printed = capsys.readouterr()
    rows = [json.loads(line) for line in printed.out.splitlines()]
    assert [row["label"] for row in rows] == ["flat"] * 4 + ["upright"] * 5
    expected = pytest.approx(classifier.predict_proba("bars/flat/0.png").max(), abs=1e-6)
    assert rows[0] == {"path": "bars/flat/0.png", "label": "flat", "probability": expected}
    assert all(text in printed.err for text in ("bars/flat/1.png", "gone.png", "empty holds no", "3 of 12 could not"))


def test_prediction_reads_only_a_little_ahead(classifier):
    endless = (bar("flat") for _ in range(10**9))
    stream = label_stream(classifier.model_, sources(endless))
    assert [next(stream)[0] for _ in range(40)][-1] == "number 39"


def test_explain_draws_a_row_for_each_classifier(saved, vit, tmp_path):
    other = Classifier("ncc", vit).fit("bars")
    other.save("other")
    assert main(["explain", str(saved), "bars/flat/2.png", "--output", "why.png", "--compare", "other"]) == 0
    assert Image.open("why.png").size == (1200, 580)
    figure = other.explain("bars/flat/2.png", label="upright")
    assert [axes.get_title().split(" (")[0] for axes in figure.axes[1:3]] == [
        "evidence for\nupright",
        "nearest 1\nflat",
    ]
    np.testing.assert_allclose(figure.axes[2].images[0].get_array(), other.model_.gallery.thumbnails[2])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere --output model", "nowhere does not exist"),
        ("fit bars/flat --output model", "0 class folders and 5 loose images"),
        ("fit bars --output bars/model", "would count as a class"),
        ("fit bars/flat --output bars/upright", "exists and is not a classifier"),
        ("fit bars --output model --method pyramids", "Did you mean 'pyramid'"),
        ("fit bars --output bars.png/model", "bars.png is not a folder"),
        ("predict bars bars", "bars holds no classifier"),
        ("predict MODEL bars --top-k 0", "--top-k must be"),
        ("predict MODEL bars --topk 2", "unrecognized arguments"),
        ("explain MODEL bars --output why.png", "give one image"),
        ("explain MODEL bars/flat/0.png --output bars/flat/0.png", "is the image itself"),
        ("explain MODEL bars/flat/0.png --output why.png --label round", "no label 'round'"),
    ],
)
def test_a_mistake_gives_one_line(saved, command, message, capsys):
    shutil.copy("bars/flat/0.png", "bars.png")
    assert main([str(saved) if word == "MODEL" else word for word in command.split()]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
