"""A stored folder that has changed is refused, in one line."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones.saving import write_converted
from ifr_jax.storage.folders import METADATA
from ifr_jax.training.checkpoints import Position, read_snapshot, write_snapshot
from tests.samples import ROOT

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
