"""The one writer replaces only what it wrote."""

import os
import shutil

import pytest

from ifr_jax.storage.files import partial_prefix
from ifr_jax.storage.outputs import Writer


@pytest.fixture(params=["folder", "single"])
def writer(request, tmp_path):
    return Writer.in_folder(tmp_path / "out") if request.param == "folder" else Writer.of_single_files()


def test_it_replaces_and_removes_its_own_file_until_the_user_edits_it(writer, tmp_path):
    path = tmp_path / "out/report.tex"
    for content in (b"first", b"second"):
        writer.write(path, content)
    assert path.read_bytes() == b"second"
    writer.remove(path)
    assert not path.exists()

    writer.write(path, b"third")
    path.write_bytes(b"third, with my remarks")
    with pytest.raises(ValueError, match=r"replace .*report\.tex.*--overwrite"):
        writer.write(path, b"fourth")
    Writer(overwrite=True).remove(path)
    assert path.read_bytes() == b"third, with my remarks"
    Writer(overwrite=True).write(path, b"fourth")
    assert path.read_bytes() == b"fourth"


def test_a_link_to_a_users_file_and_a_folder_are_refused(writer, tmp_path):
    (tmp_path / "mine").write_text("precious")
    (tmp_path / "link").symlink_to("mine")
    with pytest.raises(ValueError, match="did not write"):
        writer.write(tmp_path / "link", b"new")
    with pytest.raises(ValueError, match="is a folder"):
        Writer(overwrite=True).write(tmp_path, b"new")
    assert (tmp_path / "mine").read_text() == "precious"


def test_a_file_that_appears_during_the_work_is_kept(writer, tmp_path):
    path = tmp_path / "out/features.npz"
    with pytest.raises(ValueError, match="did not write"), writer.open(path):
        path.write_text("precious")
    assert path.read_text() == "precious" and os.listdir(path.parent) == [path.name]


def test_a_folders_receipts_move_with_it(tmp_path):
    Writer.in_folder(tmp_path / "old").write(tmp_path / "old/report.md", b"first")
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    Writer.in_folder(moved).write(moved / "report.md", b"second")
    assert (moved / "report.md").read_bytes() == b"second"


def test_the_next_write_clears_what_a_kill_left_and_keeps_the_permissions(tmp_path):
    writer, path = Writer(is_ours=lambda path: True), tmp_path / f"{250 * 'm'}.onnx"
    writer.write(path, b"first")
    path.chmod(0o600)
    (tmp_path / f"{partial_prefix(path)}0.partial").write_text("cut")
    Writer(is_ours=lambda path: True).write(path, b"second")
    assert os.listdir(tmp_path) == [path.name] and path.stat().st_mode & 0o777 == 0o600
