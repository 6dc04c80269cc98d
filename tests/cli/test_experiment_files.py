"""What `evaluate`, `report`, `embed`, `train` and `convert` write replaces nothing of the user's, and leaks nothing."""

import csv
import gzip
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.storage.privacy import relative_to_source, shareable
from tests.samples import write_classes
from tests.training.test_loop import command as training

USER = "zelda"
PLOTS = ("differences-1.png", "differences-1.pdf")
TEXTS = ("report.md", "report.tex", "methods.tex", "report.html", "report.csv", "settings.csv")


@pytest.fixture(autouse=True)
def home(tmp_path, vit, monkeypatch):
    """Works in a home folder that holds weights, and a dataset whose name alone says too little."""
    write_classes((home := tmp_path / USER) / "test", dict.fromkeys("uvwx", 6))
    write_converted(vit, home / "weights")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    return home


def evaluation(workdir, datasets="test", backbone="weights"):
    keys = {"datasets": datasets, "backbone": backbone, "methods": "ncc,simpleshot", "keep_predictions": True}
    keys |= {"protocol": "3way2shot", "num_episodes": 2}
    return ["evaluate", f"--workdir={workdir}", *(f"--config.{key}={value}" for key, value in keys.items())]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"my own {name}")


def assert_refused(command, folder, capsys):
    before = contents(folder)
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err and contents(folder) == before


def readable(path):
    """Returns a file's bytes, with whatever it holds compressed or in another encoding."""
    content = path.read_bytes()
    if path.suffix == ".gz":
        return gzip.decompress(content)
    if path.suffix == ".npz":
        return repr([array.tolist() for array in np.load(path).values() if array.dtype.kind == "U"]).encode()
    if path.suffix == ".pdf":
        return content + b"".join(map(zlib.decompress, re.findall(rb"\nstream\n(x.*?)\nendstream", content, re.S)))
    return content


def assert_private(folder, home):
    assert contents(folder)
    for path in contents(folder):
        content = readable(path)
        assert USER.encode() not in content and home.parent.name.encode() not in content, path


@pytest.mark.parametrize("name", ["summary.json", "episodes.csv", "predictions.csv"])
def test_evaluate_refuses_a_users_file_before_it_works(name, capsys, embedded):
    plant("out", name)
    assert_refused(evaluation("out"), "out", capsys)
    assert not embedded


def test_evaluate_keeps_other_files_and_edits_until_told_to_overwrite(capsys):
    plant("out", "parts/mine.json.gz", "parts/.mine.partial", ".thesis.partial")
    mine, killed = contents("out"), Path("out/parts/.ifr-0-0.partial")
    killed.touch()
    assert main(evaluation("out")) == main(evaluation("out")) == 0 and not killed.exists()
    assert mine.items() <= contents("out").items()
    written = (table := Path("out/predictions.csv")).read_text()
    table.write_text(written.replace(",u\n", ",v\n"))
    assert_refused(evaluation("out"), "out", capsys)
    assert main([*evaluation("out"), "--overwrite"]) == 0 and table.read_text() == written


def test_report_replaces_and_removes_only_its_own(capsys):
    assert main(evaluation("out")) == 0
    for name in (*TEXTS, *PLOTS):
        plant(name, name)
        assert_refused(["report", "out", f"--output={name}"], name, capsys)
    plant("paper", "methods.tex", "steps-1.png", "differences-7.pdf")
    assert main(["report", "out", "--output=paper", "--overwrite"]) == 0
    assert Path("paper/steps-1.png").read_text() == "my own steps-1.png" and Path("paper/differences-7.pdf").exists()
    assert {path.name for path in contents("paper")} == {
        *TEXTS,
        *PLOTS,
        "steps-1.png",
        "differences-7.pdf",
        ".ifr-written",
    }

    shutil.move("paper", "moved")
    assert main(["report", "out", "--output=moved"]) == 0
    with open("moved/methods.tex", "a") as file:
        file.write("% My note.\n")
    assert_refused(["report", "out", "--output=moved"], "moved", capsys)


def test_embed_keeps_a_file_whose_labels_were_corrected(capsys):
    command = ["embed", "test", "--backbone=weights", "--output=out/features.npz"]
    assert main(command) == main(command) == 0
    arrays = dict(np.load("out/features.npz"))
    np.savez("out/features.npz", **arrays | {"labels": arrays["labels"][::-1]})
    assert_refused(command, "out", capsys)
    assert main([*command, "--overwrite"]) == 0


@pytest.mark.parametrize("name", ["evaluate.json", "checkpoint/1/mine", "backbone/1/mine", "metrics/mine"])
def test_train_and_convert_refuse_a_users_folder(name):
    plant("out", name)
    before = contents("out")
    assert main(training("out", datasets="test")) == main(["convert", "weights", "--output=out"]) == 2
    assert contents("out") == before


@pytest.mark.slow
def test_training_names_no_folder_and_keeps_an_edited_config(home, capsys):
    write_classes(home / "val", dict.fromkeys("abc", 4), seed=1)
    keys = {"validation_datasets": home / "val", "validation_protocol": "3way1shot", "validation_episodes": 2}
    plant("out", ".validation/mine")
    command = training(home / "out", datasets=home / "test", backbone=home / "weights", **keys)
    assert main(command) == 0
    assert_private("out", home)
    assert Path("out/.validation/mine").exists()
    Path("out/evaluate.json").write_text(Path("out/evaluate.json").read_text().replace("embedding", "mean"))
    assert_refused(command, "out", capsys)
    assert main([*command, "--overwrite"]) == 0


@pytest.mark.parametrize("start", ["", "~/", f"../{USER}/", None])
def test_no_output_names_the_home_folder(start, home, capsys):
    start = f"{home}/" if start is None else start
    assert main(evaluation(f"{start}out/run", f"{start}test", f"{start}weights")) == 0
    for flags in (["--output=out/features.npz"], ["--output=out/unlabelled.npz", "--no-labels"]):
        assert main(["embed", f"{start}test", f"--backbone={start}weights", *flags]) == 0
    assert main(evaluation("out/given", f"{start}out/features.npz", f"{start}weights")) == 0
    assert main(["report", f"{start}out/run", f"{start}out/given"]) == 0
    assert USER not in capsys.readouterr().out
    assert main(["convert", f"{start}weights", f"--output={start}out/converted"]) == 0
    assert_private("out", home)

    rows = list(csv.DictReader(Path("out/run/predictions.csv").read_text().splitlines()))
    assert all(re.fullmatch(rf"{row['label']}/\d\.png", row["image"]) for row in rows)
    assert np.load("out/unlabelled.npz")["paths"][0] == np.load("out/features.npz")["paths"][0] == "u/0.png"


def test_a_run_is_known_by_its_content_and_not_by_its_paths(capsys):
    assert main(evaluation("out", "test/../test")) == 0
    shutil.copytree("weights", "elsewhere/weights")
    assert main(evaluation("out", backbone="elsewhere/weights")) == 0
    shutil.rmtree("test")
    write_classes(Path("test"), dict.fromkeys("uvwx", 6), seed=1)
    assert main(evaluation("out")) == 2 and "different images" in capsys.readouterr().err


def test_names_from_outside_the_source(home):
    assert relative_to_source(f"{home}/images/a.png", home / "lists") == "../images/a.png"
    assert relative_to_source(f"{home}/images/a.png", home.parent / "lists") == "~/images/a.png"
    assert relative_to_source(f"at 0:9 of {home}/tfds/shard-0", None) == "at 0:9 of shard-0"
    assert relative_to_source(f"{home}/box of nails/a.png", home) == "box of nails/a.png"
    assert [shareable(name) for name in (home, "timm/resnet18", "tfds:a/b")] == ["~", "timm/resnet18", "tfds:a/b"]
