"""What a path or a URI means, and reading and listing it. Every bucket here is a stand-in."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import fsspec
import jax
import pytest
from etils import epath
from etils.epath import gpath

from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.data.sources import locate, tfds
from ifr_jax.runtime.compilation import cache_folder, cache_programs
from ifr_jax.storage import files
from ifr_jax.storage.files import as_path, for_epath
from ifr_jax.training.loop import Scalars
from tests.records import Bucket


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


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    monkeypatch.chdir(tmp_path)
    return Bucket(tmp_path / "bucket", monkeypatch)


@pytest.fixture
def group_disk(tmp_path, monkeypatch):
    """Has epath take the test's folder for a bucket, as it does /gs, but of a kind that nothing can open."""
    usual = gpath._GPath._uri_scheme.fget

    def scheme(path):
        return "nowhere" if path.parts[: len(tmp_path.parts)] == tmp_path.parts else usual(path)

    monkeypatch.setattr(gpath._GPath, "_uri_scheme", property(scheme))
    assert str(epath.Path(tmp_path)).startswith("nowhere://")
    return tmp_path


@pytest.mark.parametrize("root", ["/gs", "/s3", "/az", "/hf"])
def test_a_folder_named_as_a_scheme_is_spelled_as_a_local_one(root, monkeypatch):
    assert str(as_path(root) / "group") == locate(f"{root}/group") == locate(f"file://{root}/group") == f"{root}/group"
    assert str(epath.Path(for_epath(f"{root}/group"), "a").resolve()) == f"/{root}/group/a"
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr(jax.config, "update", (settings := {}).__setitem__)
    cache_programs(f"{root}/group")
    assert str(epath.Path(settings["jax_compilation_cache_dir"])) == f"/{root}/group/compiled"


def test_other_paths_keep_their_spelling():
    assert [for_epath(path) for path in ("/gsx/a", "/home/gs/a", "gs://b/a")] == ["/gsx/a", "/home/gs/a", "gs://b/a"]


def test_everything_is_stored_on_such_a_disk(group_disk, classifier, vit, run, shapes, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(group_disk))
    classifier.save(group_disk / "model")
    assert Classifier.load(group_disk / "model").classes_.tolist() == ["flat", "upright"]
    write_converted(vit, group_disk / "converted")
    assert load_backbone(group_disk / "converted").architecture == vit.architecture
    assert run(workdir=group_disk / "out").summary["config"]["datasets"] == [shapes.name]
    assert len((group_disk / "out/episodes.csv").read_text().splitlines()) == 5
    (log := Scalars(group_disk / "metrics"))(1, {"loss": 1.0})
    log.close()
    assert b"loss" in next((group_disk / "metrics").iterdir()).read_bytes()


def test_tfds_would_prepare_a_dataset_on_such_a_disk(monkeypatch):
    def builder(data_dir, **options):
        return mock.Mock(data_dir=str(epath.Path(data_dir) / "mine"))

    catalogue = mock.Mock(list_builders=lambda **options: ["mine"], builder_cls=lambda name: builder)
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", catalogue)
    monkeypatch.setenv("TFDS_DATA_DIR", "/gs/group")
    monkeypatch.setattr(tfds, "find_spec", lambda name: True)
    monkeypatch.setitem(sys.modules, "tensorflow", mock.Mock())
    assert tfds.find_prepared("mine") == Path("//gs/group/mine")


def test_a_file_uri_is_its_path(classifier, vit, run, shapes, bars, tmp_path, capsys):
    (folder := tmp_path / "100% mine").mkdir()
    uri = folder.as_uri()
    evaluation = run(datasets=shapes.as_uri(), workdir=f"{uri}/out", cache_dir=f"{uri}/cache")
    assert evaluation == run(workdir=folder / "out")
    classifier.save(f"{uri}/model")
    assert main(["predict", f"{uri}/model", (bars / "flat").as_uri()]) == 0
    assert f"{bars}/flat/0.png,flat" in capsys.readouterr().out
    write_converted(vit, folder / "converted")
    assert load_backbone(f"{uri}/converted").architecture == vit.architecture
    assert cache_folder(f"{uri}/cache") == folder / "cache"
    assert sorted(path.name for path in folder.iterdir()) == ["cache", "converted", "model", "out"]


def test_gcs_is_another_name_for_gs(run, bucket):
    assert run(workdir="gcs://bucket/out") == run(workdir="gs://bucket/out")
    assert (bucket.folder / "out/episodes.csv").exists()


def commands(uri, shapes):
    evaluate = ["evaluate", "--config=default", "--config.protocol=3way2shot"]
    return [
        [*evaluate, f"--config.datasets={shapes}", f"--workdir={uri}"],
        [*evaluate, f"--config.datasets={uri}", "--workdir=out"],
        ["report", uri],
        ["convert", uri, "--output=converted"],
    ]


def check_refusals(commands, message, capsys):
    for command in commands:
        assert main(command) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


@pytest.mark.parametrize(
    ("uri", "message"),
    [("nowhere://a/b", "starts with one of gs://"), ("gs://", "names no bucket"), ("file://a/b", "as file:///folder")],
)
def test_an_address_that_means_nothing_is_refused(uri, message, shapes, capsys):
    check_refusals(commands(uri, shapes), message, capsys)


def test_a_missing_package_is_named(shapes, monkeypatch, capsys):
    monkeypatch.setattr(fsspec, "filesystem", mock.Mock(side_effect=ImportError))
    check_refusals(commands("s3://bucket/a", shapes), "pip install 'ifr_jax[s3]'", capsys)


class HttpError(Exception):
    """Like gcsfs's, it is no `OSError`."""


def test_a_buckets_refusal_is_quoted(bucket, shapes, monkeypatch, capsys):
    for name in ("info", "ls"):
        monkeypatch.setattr(bucket, name, mock.Mock(side_effect=HttpError("No access, 401\n<html>")))
    check_refusals(commands("gs://bucket/a", shapes), "(No access, 401)", capsys)


@pytest.mark.parametrize("operation", ["_open", "cat_file", "_rm"])
def test_a_bucket_that_fails_during_a_run_is_quoted(bucket, run, monkeypatch, operation):
    monkeypatch.setattr(bucket, operation, mock.Mock(side_effect=HttpError("Backend error, 503")))
    with pytest.raises(ValueError, match=r"gs://bucket/out.* \(Backend error, 503\)"):
        run(workdir="gs://bucket/out")
