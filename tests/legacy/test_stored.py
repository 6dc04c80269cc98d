"""What earlier releases stored still opens, and gives the same numbers. stored/README.md describes the archives."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from ifr_jax import load_backbone
from ifr_jax.cli.main import main
from tests.samples import ROOT

STORED = ROOT / "tests/stored"
V1, MORE = (json.loads((STORED / f"{name}.json").read_text()) for name in ("v1", "v1_more"))


def cases(names, quick):
    """Returns the names as parameters, all slow but these."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def unpacked(name, tmp_path_factory):
    with tarfile.open(STORED / name) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


@pytest.fixture(scope="module")
def v1(tmp_path_factory):
    """Tests that write use `in_a_copy_of`."""
    return unpacked("v1.tar.gz", tmp_path_factory)


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    """Tests that write use `in_a_copy_of`."""
    return unpacked("v1_more.tar.xz", tmp_path_factory)


@pytest.fixture
def in_a_copy_of(tmp_path, monkeypatch):
    def enter(folder):
        monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("classifiers")))

    return enter


@pytest.fixture(scope="module")
def probes(more):
    """The pixels of one new image of each class, then of three that mix two classes."""
    return [np.asarray(Image.open(path), np.float32) / 255 for path in sorted((more / "probes").iterdir())]


def some_maps(folder, probes):
    """Returns up to 16 channels of the two right-hand corners of two images' maps."""
    backbone = load_backbone(folder)
    maps = jax.jit(lambda b, x: b(x))(backbone, backbone.preprocessing.normalise(np.stack(probes[:2])))
    return np.asarray(maps)[:, [0, -1], -1, :16]


def accuracies(workdir):
    """Returns each episode's accuracy, by dataset and method."""
    found = {}
    for row in csv.DictReader(Path(workdir, "episodes.csv").read_text().splitlines()):
        found.setdefault(f"{row['dataset']} {row['method']}", []).append(round(float(row["accuracy"]), 6))
    return found


def assert_same_logits(found, expected):
    """The gaps between classes are compared too, since they can be tiny beside the logits themselves."""
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3 * np.ptp(expected))
    gaps = np.diff(expected)
    np.testing.assert_allclose(np.diff(found), gaps, rtol=0, atol=5e-3 * np.abs(gaps).max())


def test_the_first_backbone_gives_its_features(v1):
    images = np.linspace(-1, 1, 768, dtype=np.float32).reshape(1, 16, 16, 3)
    np.testing.assert_allclose(
        jax.jit(lambda b, x: b(x))(load_backbone(v1 / "backbone"), images), V1["maps"], atol=1e-4
    )


@pytest.mark.parametrize("name", cases(MORE["backbones"], quick=["vit"]))
def test_a_converted_backbone_gives_its_features(name, more, probes):
    np.testing.assert_allclose(some_maps(more / "backbones" / name, probes), MORE["backbones"][name], atol=2e-4)


def test_a_stored_training_runs_backbone_pools_by_the_mean_under_either_path(v1):
    poolings = [load_backbone(v1 / name).facts.pooling for name in ("training", "training/backbone", "backbone")]
    assert poolings == ["mean", "mean", "embedding"]


@pytest.mark.slow
def test_the_first_training_run_loads_and_goes_on(v1, in_a_copy_of, capsys, caplog):
    in_a_copy_of(v1)
    assert load_backbone("training").pooled_width() == 8
    assert main(V1["train"]) == 0
    assert "Continuing from step 2" in caplog.text + capsys.readouterr().err
    np.testing.assert_allclose(load_backbone("training").cls_token[...], V1["trained"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE["training"])
def test_a_training_run_loads_and_goes_on(name, more, in_a_copy_of, probes, capsys, caplog):
    in_a_copy_of(more)
    folder, expected = Path("runs", name), MORE["training"][name]
    np.testing.assert_allclose(some_maps(folder, probes), expected["maps_before"], atol=2e-4)

    assert main(expected["command"]) == 0
    printed = capsys.readouterr()
    assert "Continuing from step 2" in caplog.text + printed.err
    assert expected["printed"] in printed.out
    np.testing.assert_allclose(some_maps(folder, probes), expected["maps_after"], atol=1e-3)

    config, method = json.loads((folder / "evaluate.json").read_text()), expected["config_after"]["methods"]
    assert config["methods"] == method
    for field, value in expected["config_after"][method].items():
        assert config[method][field] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, run in MORE["training"].items() if "evaluation" in run])
def test_a_training_runs_config_gives_its_accuracies(name, more, in_a_copy_of):
    in_a_copy_of(more)
    expected = MORE["training"][name]["evaluation"]
    assert main(expected["command"]) == 0
    assert accuracies("results/new") == expected["accuracies"]
