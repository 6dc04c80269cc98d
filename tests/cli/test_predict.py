"""`ifr predict` and `ifr explain`."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli import predict
from ifr_jax.cli.main import main
from tests.drawings import bar, write_bars

NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8) * np.uint8([1, 0, 0])


def test_each_file_that_vanishes_in_mid_run_is_counted(saved, bars, tmp_path, monkeypatch, capsys):
    folder, file_source = shutil.copytree(bars, tmp_path / "bars"), predict.file_source

    def vanishing(found):
        shutil.rmtree(folder / "upright", ignore_errors=True)
        return file_source(found)

    monkeypatch.setattr(predict, "file_source", vanishing)
    assert main(["predict", str(saved), str(folder)]) == 1
    printed = capsys.readouterr()
    assert [Path(line).parent.name for line in printed.out.splitlines()[1:]] == ["flat"] * 5
    assert "5 of 10 could not be read" in printed.err


def test_a_byte_order_mark_comes_first_if_asked_for(saved, bars, capsys):
    assert main(["predict", str(saved), str(bars / "flat/0.png"), "--bom"]) == 0
    assert capsys.readouterr().out.startswith("\N{BYTE ORDER MARK}path,label,")


def test_files_in_other_formats_are_counted(saved, bars, tmp_path, capsys):
    folder = shutil.copytree(bars, tmp_path / "bars")
    for name in ("a.dcm", "flat/b.DCM", "c.jp2", "d.cr2", ".DS_Store"):
        (folder / name).write_bytes(b"II*\0" if name == "d.cr2" else bytes(200))
    assert main(["predict", str(saved), str(folder)]) == 0
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 11 and "are skipped: 2 .dcm, 1 .jp2, 1 .cr2." in printed.err


@pytest.mark.usefixtures("beside_bars")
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


@pytest.mark.usefixtures("beside_bars")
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


@pytest.mark.usefixtures("beside_bars")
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
    assert figure.axes[2].texts[0].get_text() == "flat/2.png" and len(figure.axes[2].images) == 1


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
@pytest.mark.usefixtures("beside_bars")
def test_a_mistake_gives_one_line(saved, command, message, capsys):
    shutil.copy("bars/flat/0.png", "bars.png")
    assert main([str(saved) if word == "MODEL" else word for word in command.split()]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


@pytest.mark.slow
@pytest.mark.usefixtures("beside_bars")
def test_each_line_is_answered_before_the_next_and_nothing_unused_is_imported(vit, monkeypatch):
    """The process has neither the classifier's images, nor its first folder, nor a network."""
    fitted = Classifier(backbone=vit).fit(shutil.copytree("bars", "images"))
    fitted.save("model")
    shutil.rmtree("images")
    Path("model").rename("moved")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", "empty")
    command = [sys.executable, "-X", "importtime", "-m", "ifr_jax", "predict", "moved", "-"]
    with (
        open("errors", "w") as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        answers = [process.stdout.readline()]
        for line in (b"bars/flat/0.png\r\n", b"\ngone.png\n", b"bars/upright/0.png\n"):
            process.stdin.write(line)
            process.stdin.flush()
            answers.append(process.stdout.readline())
    assert [answer.split(b",")[1] for answer in answers] == [b"label", b"flat", b"", b"upright"]
    assert float(answers[1].split(b",")[2]) == pytest.approx(fitted.predict_proba("bars/flat/0.png").max(), abs=1e-4)
    assert process.returncode == 1
    imported = {line.rpartition("|")[2].strip() for line in Path("errors").read_text().splitlines()}
    unused = {"sklearn", "scipy.stats", "scipy.optimize", "matplotlib", "pandas", "torch", "jinja2"}
    assert "jax" in imported and not imported & unused


def test_one_class_is_enough_to_refuse_strangers(vit, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts/good").mkdir(parents=True)
    for seed in range(8):
        Image.fromarray(bar("flat", seed)).save(f"parts/good/{seed}.png")
    Image.fromarray(NOISE).save("odd.png")
    fitted = Classifier(backbone=vit).fit("parts")
    assert fitted.report_.accuracy is None and "With one class" in str(fitted.report_)
    fitted.save("model")
    command = ["predict", "model", "parts/good/3.png", "odd.png", "--reject", "0.05"]
    assert main(command) == 0
    good, odd = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (good["label"], good["probability"], odd["label"]) == ("good", "1.0", "")
    assert float(odd["familiarity"]) == pytest.approx(fitted.score_samples(["odd.png"]).item(), rel=1e-2)
    assert main([*command, "--format=jsonl"]) == 0
    assert [json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()] == ["good", None]
