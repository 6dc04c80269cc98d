"""Reading and listing on a disk."""

import os

import pytest

from ifr_jax.storage import files


@pytest.mark.parametrize("name", ["a::b", "*", "[ab]", "~", "~root", "file:a", "local:a", "a.gz", "a\\b"])
def test_a_name_means_that_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("another")
    (tmp_path / name).mkdir()
    (tmp_path / name / name).write_text("content")
    path = f"{name}/{name}"
    assert files.is_folder(name) and files.is_file(path) and not files.is_file(name)
    assert (files.read(path), files.read(path, 1, 3), files.read(path, 4)) == (b"content", b"ont", b"ent")
    with files.stream(path) as stream:
        assert stream.read() == b"content"
    assert files.list_names(name) == {name: False}
    assert files.list_files(name) == {name: files.File(path, 7, str(os.stat(path).st_mtime_ns))}


def test_a_link_is_listed_as_its_target(tmp_path):
    (tmp_path / "file").write_text("content")
    (folder := tmp_path / "links").mkdir()
    for target in ("file", "links", "gone"):
        (folder / target).symlink_to(tmp_path / target)
    assert files.list_names(folder) == {"file": False, "links": True, "gone": False}
    os.utime(tmp_path / "file", ns=(0, 5 * 10**9))
    assert files.list_files(folder) == {"file": files.File(f"{folder}/file", 7, str(5 * 10**9))}


def test_an_empty_path_is_not_the_working_directory():
    assert not files.is_folder("")


def test_a_missing_file_is_explained(tmp_path):
    with pytest.raises(ValueError, match=r"gone \(No such file or directory\)"):
        files.read_or_refuse(tmp_path / "gone")
