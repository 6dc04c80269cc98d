"""A stored folder has one writer and any number of readers, on Windows too, and is refused if it has changed."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest

from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones import saving
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.features.cache import FeatureCache
from ifr_jax.storage import folders
from ifr_jax.storage.folders import LOCK, METADATA, _is_misread, read_last, sole_writer, write_next
from ifr_jax.storage.formats import Format
from ifr_jax.training.checkpoints import Position, read_snapshot, write_snapshot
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
    assert "has no locks" in caplog.text and read_last(FORMAT, tmp_path)[0]["a"] == 1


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
    assert len(os.listdir(tmp_path)) == 2 and "done" in saves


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


FAILURES = """
import gc, os, pathlib, resource, time
import numpy as np
from ifr_jax.storage.formats import Format
from ifr_jax.storage.folders import read_last, write_next

def attempt(work, *arguments):
    try:
        work(Format("thing", 1, "Give a thing."), *arguments)
    except ValueError as error:
        print(error)

arrays = {str(k): np.random.default_rng(k).random(20_000) for k in range(100)}
attempt(write_next, pathlib.Path("cut"), arrays, {})
os.truncate(max(pathlib.Path("cut").rglob("d/*"), key=os.path.getsize), 100_000)
attempt(read_last, pathlib.Path("cut"))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
attempt(write_next, pathlib.Path("full"), arrays, {})
time.sleep(0.5)  # For any work that was left running to fail too.
gc.collect()
"""


def edit(folder, old, new):
    (path,) = folder.rglob(METADATA)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"), [("'flat'", "'flap'"), ("'flat'", "'flat"), ('"scale"', '"scalp"'), ('"seed": 0', '"seed": 1')]
)
def test_a_classifiers_checksum_covers_its_metadata(saved, tmp_path, old, new):
    edit(shutil.copytree(saved, tmp_path / "model"), old, new)
    with pytest.raises(ValueError, match=r"is damaged \(its checksum differs\)"):
        Classifier.load(tmp_path / "model")


def test_a_backbones_checksum_covers_its_metadata(vit, tmp_path):
    write_converted(vit, tmp_path / "converted")
    edit(tmp_path, '"num_heads": 2', '"num_heads": 4')
    with pytest.raises(ValueError, match="its checksum differs"):
        load_backbone(tmp_path / "converted")


def test_a_training_checkpoints_checksum_covers_its_metadata(tmp_path):
    (tmp_path / "Thumbs.db").touch()
    assert read_snapshot(tmp_path) is None
    write_snapshot(tmp_path, {"weight": np.ones(2)}, Position(10), {})
    edit(tmp_path, '"step": 10', '"step": 20')
    with pytest.raises(ValueError, match="its checksum differs"):
        read_snapshot(tmp_path)


def test_the_checksum_of_the_metadata_cannot_be_left_out(saved, tmp_path):
    (path,) = shutil.copytree(saved, tmp_path / "model").rglob(METADATA)
    content = json.loads(path.read_text())
    del content["custom_metadata"]["metadata_sha256"]
    path.write_text(json.dumps(content, indent=1))
    with pytest.raises(ValueError, match="its checksum differs"):
        Classifier.load(tmp_path / "model")


@pytest.mark.slow
def test_a_cut_file_and_a_full_disk_print_nothing_but_their_errors(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", FAILURES], cwd=tmp_path, env=environment, capture_output=True)
    cut, full = done.stdout.decode().splitlines()
    assert "is damaged" in cut and "Cannot write" in full
    assert not done.stderr and os.listdir(tmp_path) == ["cut"]


def test_a_damaged_cache_is_closed_before_it_is_removed(tmp_path, monkeypatch):
    FeatureCache(tmp_path, "a").close()
    next(tmp_path.rglob("*.sqlite")).write_text("no database " * 100)
    opened = set()

    class Connection(sqlite3.Connection):
        def close(self):
            opened.discard(self)
            super().close()

    def connect(*arguments, original=sqlite3.connect, **options):
        opened.add(connection := original(*arguments, **options, factory=Connection))
        return connection

    def unlink(path, original=Path.unlink):
        if opened:
            raise PermissionError("The file is being used by another process")
        original(path)

    monkeypatch.setattr(sqlite3, "connect", connect)
    monkeypatch.setattr(Path, "unlink", unlink)
    cache = FeatureCache(tmp_path, "a")
    cache.write([("kind", b"image", b"data")])
    assert cache.read("kind", [b"image"]) == [b"data"]
    cache.close()


def test_nothing_is_renamed_onto_a_folder(classifier, vit, tmp_path, monkeypatch):
    def rename(source, target, original=os.rename):
        if os.path.lexists(target):
            raise FileExistsError("Cannot create a file when that file already exists")
        original(source, target)

    monkeypatch.setattr(os, "rename", rename)
    for name in ("converted", "model"):
        (tmp_path / name).mkdir()
    write_converted(vit, tmp_path / "converted")
    assert load_backbone(tmp_path / "converted").architecture == vit.architecture
    for _ in range(2):
        classifier.save(tmp_path / "model")
    assert len(os.listdir(tmp_path / "model")) == 2 and Classifier.load(tmp_path / "model")


def test_a_member_that_a_reader_has_open_is_retired_by_a_later_save(classifier, tmp_path, monkeypatch):
    def rename(source, target, original=os.rename):
        if Path(source).parent == tmp_path / "model" and Path(source).name.isdigit():
            raise PermissionError("Access is denied")
        original(source, target)

    classifier.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename)
        classifier.save(tmp_path / "model")
    assert len(list(tmp_path.glob("model/[0-9]*"))) == 2
    classifier.save(tmp_path / "model")
    assert len(list(tmp_path.glob("model/[0-9]*"))) == 1


@pytest.mark.parametrize(
    ("path", "is_misread"),
    [(PureWindowsPath(r"C:\me\model"), False), (PureWindowsPath(r"C:\[a]\b"), True), (PurePosixPath(r"/a\b"), True)],
)
def test_a_separator_is_no_reason_to_copy_a_folder_for_orbax(path, is_misread):
    assert _is_misread(path) == is_misread
