"""Each format version since the first release's still opens, and gives the numbers of the commit that wrote it."""

import importlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from ifr_jax.cli.main import main
from ifr_jax.storage.formats import Format
from tests.legacy.test_stored import STORED, accuracies, unpacked
from tests.samples import ROOT

LATER = json.loads((STORED / "later.json").read_text())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """`later/`, beside the backbones and images that it was made from. Tests that write use `in_a_copy`."""
    folder = unpacked("v1_more.tar.xz", tmp_path_factory)
    shutil.move(unpacked("later.tar.xz", tmp_path_factory) / "later", folder)
    return folder


@pytest.fixture
def in_a_copy(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy", ignore=shutil.ignore_patterns("classifiers")))


def all_formats():
    """Returns every Format that a module of the library makes."""
    files = [path for path in (ROOT / "ifr_jax").rglob("*.py") if b"Format(" in path.read_bytes()]
    modules = [importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)) for path in files]
    return {value for module in modules for value in vars(module).values() if isinstance(value, Format)}


def versions_in(archive):
    """Yields the kind and the version of each stored thing, as its own files state them."""
    for member in archive:
        path, file = Path(member.name), archive.extractfile(member)
        if path.name == "_CHECKPOINT_METADATA":
            metadata = json.load(file)["custom_metadata"]
            yield metadata["format"].removeprefix("ifr_jax."), metadata["version"]
        elif path.name == "summary.json":
            yield "results", json.load(file)["format_version"]
        elif path.name == "evaluate.json":
            yield "evaluate.json", json.load(file)["format_version"]
        elif path.suffix == ".npz":
            yield "features", json.loads(np.load(file)["ifr_jax"].item())["format_version"]


def test_a_file_is_stored_of_every_version_of_every_format():
    found = set()
    for path in STORED.glob("*.tar.*"):
        with tarfile.open(path) as archive:
            found.update(versions_in(archive))
    expected = {(form.kind, version) for form in all_formats() for version in range(1, form.version + 1)}
    assert found == expected, "Store a file of each new version, as tests/stored/README.md says."


@pytest.mark.slow
@pytest.mark.usefixtures("in_a_copy")
def test_a_feature_file_gives_its_accuracies():
    expected = LATER["features"]["1"]["evaluation"]
    assert main(expected["command"]) == 0
    assert accuracies("results/new") == expected["accuracies"]
