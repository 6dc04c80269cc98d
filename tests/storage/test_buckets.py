"""Weights and results in a simulated bucket."""

import shutil

import pytest

from ifr_jax import load_backbone
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.storage.arrays import digest
from tests.records import Bucket


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    return Bucket(tmp_path / "bucket", monkeypatch).folder


@pytest.mark.slow
def test_weights_load_from_a_file_or_a_folder(bucket, url_weights, url_tensors):
    shutil.copy(url_weights, bucket)
    backbone = load_backbone(f"gs://bucket/{url_weights.name}")
    write_converted(backbone, bucket / "converted")
    assert digest(to_tensors(backbone)) == digest(to_tensors(load_backbone(url_weights)))
    assert digest(to_tensors(load_backbone("gs://bucket/converted/"))) == digest(to_tensors(backbone))


def test_errors_name_the_bucket(bucket):
    (bucket / "notes.pth").write_text("not weights")
    with pytest.raises(ValueError, match=r"^gs://bucket/notes.pth is neither"):
        load_backbone("gs://bucket/notes.pth")
    with pytest.raises(ValueError, match=r"Cannot copy gs://bucket/missing.pth \(No such"):
        load_backbone("gs://bucket/missing.pth")


@pytest.mark.slow
def test_a_run_is_stored_resumed_and_reported(bucket, run, embedded, tmp_path, capsys):
    first = run(workdir="gs://bucket/out")
    expected = (bucket / "out/episodes.csv").read_bytes()
    (bucket / "out/episodes.csv").unlink()
    embedded.clear()
    assert run(workdir="gs://bucket/out", cache_dir=tmp_path / "empty").episodes == first.episodes
    assert not embedded
    assert (bucket / "out/episodes.csv").read_bytes() == expected
    assert main(["report", "gs://bucket/out"]) == 0
    assert "shapes" in (bucket / "out/report/report.html").read_text()
