"""Every version of every format has a stored example, and a file of features gives the numbers that it gave."""

import importlib
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from ifr_jax.cli.main import main
from ifr_jax.storage.formats import Format
from tests.legacy.archives import STORED, accuracies, unpacked
from tests.samples import ROOT

LATER = json.loads((STORED / "later.json").read_text())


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
def test_a_feature_file_gives_its_accuracies(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(unpacked("later.tar.xz", tmp_path_factory))
    expected = LATER["features"]["1"]["evaluation"]
    assert main(expected["command"]) == 0
    assert accuracies("results/new") == expected["accuracies"]
