"""A folder has one writer at a time, and any number of readers."""

import contextlib
import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones import saving
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.storage import folders
from ifr_jax.storage.folders import LOCK, read_last, sole_writer, write_next
from ifr_jax.storage.formats import Format
from tests.samples import ROOT

FORMAT, REFUSAL = Format("thing", 1, "Give a thing."), "Another command is writing to"

HOLDER = """
import pathlib, sys
from ifr_jax.storage.folders import sole_writer

with sole_writer(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""

# Each array holds the number that the metadata does, so a mixture of two saves would show.
CONTENDER = """
import pathlib, sys
import numpy as np
import orbax.checkpoint
from ifr_jax.storage.formats import Format
from ifr_jax.storage.folders import read_last, write_next

form, folder, number = Format("thing", 1, "Give a thing."), pathlib.Path(sys.argv[1]), int(sys.argv[2])
print(flush=True)
sys.stdin.readline()
for _ in range(15 if number else 40):
    try:
        if number:
            write_next(form, folder, {str(k): np.full(1000, number) for k in range(20)}, {"number": number})
        else:
            arrays, metadata = read_last(form, folder)
            assert all((array == metadata["number"]).all() for array in arrays.values())
        print("done")
    except ValueError as error:
        print(error)
"""


def start(program, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, "-c", program, *arguments], env=environment, text=True, **pipes)


@contextlib.contextmanager
def held_until_killed(folder):
    with start(HOLDER, folder) as holder:
        assert holder.stdout.readline() == "\n"
        yield
        holder.kill()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def writers(classifier, run, vit):
    return {
        "save": classifier.save,
        "evaluate": lambda folder: run(workdir=folder),
        "convert": lambda folder: write_converted(vit, folder),
    }


@pytest.mark.parametrize(
    ("command", "is_new"), [("save", True), ("save", False), ("evaluate", True), ("evaluate", False), ("convert", True)]
)
def test_a_second_writer_is_refused_and_a_killed_one_blocks_nobody(writers, tmp_path, command, is_new):
    folder = tmp_path / "results" / "out"
    if not is_new:
        writers[command](folder)
    with held_until_killed(folder):
        before = contents(folder.parent)
        with pytest.raises(ValueError, match=f"^{REFUSAL} {folder};"):
            writers[command](folder)
        assert contents(folder.parent) == before
    assert (folder / LOCK).exists()
    writers[command](folder)
    assert os.listdir(folder) and not (folder / LOCK).exists() and os.listdir(folder.parent) == ["out"]


def test_a_second_training_is_refused_before_it_opens_anything(tmp_path, capsys):
    command = ["train", "--config=train", "--config.backbone=nowhere.pth", f"--workdir={tmp_path / 'out'}"]
    with held_until_killed(tmp_path / "out"):
        assert main(command) == 2 and REFUSAL in capsys.readouterr().err
    assert main(command) == 2 and "nowhere.pth does not exist" in capsys.readouterr().err


def test_a_second_fit_is_refused_before_it_opens_anything(tmp_path, capsys):
    command = ["fit", str(tmp_path / "nowhere"), f"--output={tmp_path / 'out'}"]
    with held_until_killed(tmp_path / "out"):
        assert main(command) == 2 and REFUSAL in capsys.readouterr().err
    assert main(command) == 2 and "nowhere does not exist" in capsys.readouterr().err


def test_a_conversion_is_kept_for_its_writer_to_the_end(vit, tmp_path, monkeypatch):
    def write_despite_another(*arguments, original=saving.write_folder):
        with ThreadPoolExecutor() as other, pytest.raises(ValueError, match=f"{REFUSAL} {tmp_path / 'out'};"):
            other.submit(write_converted, vit, tmp_path / "out").result()
        original(*arguments)

    monkeypatch.setattr(saving, "write_folder", write_despite_another)
    write_converted(vit, tmp_path / "out")
    assert load_backbone(tmp_path / "out").architecture == vit.architecture


def test_a_writer_may_enter_again_by_any_name_and_still_holds_the_folder(tmp_path):
    (tmp_path / "link").symlink_to(folder := tmp_path / "new" / "out")
    with sole_writer(folder), ThreadPoolExecutor() as other:
        with sole_writer(tmp_path / "link"):
            pass
        with pytest.raises(ValueError, match=REFUSAL):
            other.submit(sole_writer(folder).__enter__).result()
    assert os.listdir(tmp_path) == ["link"]


def test_a_filesystem_without_locks_is_used_with_a_warning(tmp_path, monkeypatch, caplog):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    write_next(FORMAT, tmp_path, {"a": np.ones(1)}, {})
    assert "has no locks" in caplog.text and os.listdir(tmp_path) == ["1"]


def test_a_reader_whose_member_is_replaced_gets_the_new_one(tmp_path, monkeypatch):
    def read_during_a_save(*arguments):
        monkeypatch.undo()
        write_next(FORMAT, tmp_path, {"a": np.array([2])}, {})
        return folders.read_folder(*arguments)

    write_next(FORMAT, tmp_path, {"a": np.array([1])}, {})
    monkeypatch.setattr(folders, "read_folder", read_during_a_save)
    assert read_last(FORMAT, tmp_path)[0]["a"].tolist() == [2]


@pytest.mark.slow
def test_saves_and_loads_at_once_are_whole_or_refused(tmp_path):
    write_next(FORMAT, tmp_path, {"0": np.full(1, 3)}, {"number": 3})
    processes = [start(CONTENDER, tmp_path, number) for number in "012"]
    assert [process.stdout.readline() for process in processes] == ["\n"] * 3
    for process in processes:
        print(file=process.stdin, flush=True)
    (loads, *saves), errors = zip(*(process.communicate() for process in processes), strict=True)
    saves = "".join(saves).splitlines()
    assert errors == ("", "", "") and loads.splitlines() == ["done"] * 40
    assert len(saves) == 30 and all(line == "done" or line.startswith(REFUSAL) for line in saves)
    assert os.listdir(tmp_path) == [str(1 + saves.count("done"))] != ["1"]


@pytest.mark.parametrize("command", ["save", "evaluate", "convert"])
def test_a_folder_with_only_a_file_managers_files_is_empty(writers, tmp_path, command):
    (folder := tmp_path / "out").mkdir()
    for name in (".DS_Store", "._.DS_Store", "Thumbs.db", "desktop.ini"):
        (folder / name).write_text("view options")
    writers[command](folder)
    opens = {"save": Classifier.load, "evaluate": lambda out: (out / "episodes.csv").stat(), "convert": load_backbone}
    assert opens[command](folder)


def test_a_conversion_refuses_a_folder_with_anything_else(vit, tmp_path):
    for name in (".DS_Store", ".env"):
        (tmp_path / name).write_text("precious")
    with pytest.raises(ValueError, match="already exists"):
        write_converted(vit, tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".DS_Store", ".env"]
