"""Windows' rules for files, applied by stand-ins."""

import os
import sqlite3
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones.saving import write_converted
from ifr_jax.features.cache import FeatureCache
from ifr_jax.storage.folders import _is_misread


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
    assert os.listdir(tmp_path / "model") == ["2"] and Classifier.load(tmp_path / "model")


def test_a_member_that_a_reader_has_open_is_retired_by_a_later_save(classifier, tmp_path, monkeypatch):
    def rename(source, target, original=os.rename):
        if Path(source) == tmp_path / "model/1":
            raise PermissionError("Access is denied")
        original(source, target)

    classifier.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename)
        classifier.save(tmp_path / "model")
    assert sorted(os.listdir(tmp_path / "model")) == ["1", "2"]
    classifier.save(tmp_path / "model")
    assert os.listdir(tmp_path / "model") == ["3"]


@pytest.mark.parametrize(
    ("path", "is_misread"),
    [(PureWindowsPath(r"C:\me\model"), False), (PureWindowsPath(r"C:\[a]\b"), True), (PurePosixPath(r"/a\b"), True)],
)
def test_a_separator_is_no_reason_to_copy_a_folder_for_orbax(path, is_misread):
    assert _is_misread(path) == is_misread
