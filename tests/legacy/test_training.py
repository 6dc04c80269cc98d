"""Converted backbones and training runs of every version load, and the runs go on."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from ifr_jax import Support, legacy, load_backbone
from ifr_jax.cli.main import main
from ifr_jax.methods import IFRRelease, Pyramid
from ifr_jax.methods.registry import describe_method, load
from tests.legacy.archives import MORE, STORED, V1, accuracies, cases, some_maps, unpack, unpacked

RUNS = {
    "2": json.loads((STORED / "later.json").read_text())["training"]["2"],
    "3": json.loads((STORED / "training_3.json").read_text()),
}
PYRAMID = {"ridge": 2.0, "prior_strength": 0.04, "learning_rate": 0.17, "num_steps": 20}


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


@pytest.mark.slow
@pytest.mark.parametrize("version", RUNS)
def test_a_run_and_its_config_load_and_the_run_goes_on(version, tmp_path, monkeypatch, capsys, caplog):
    for name in ("v1_more", "later", "training_3"):
        unpack(f"{name}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    probes = [np.asarray(Image.open(path), np.float32) / 255 for path in sorted(Path("probes").iterdir())]
    folder, expected = Path("later/runs", version), RUNS[version]

    np.testing.assert_allclose(some_maps(folder, probes), expected["maps_before"], atol=2e-4)
    assert main(expected["evaluation"]["command"]) == 0
    assert accuracies("results/new") == expected["evaluation"]["accuracies"]

    assert main(expected["command"]) == 0
    assert "Continuing from step 2" in caplog.text + capsys.readouterr().err
    np.testing.assert_allclose(some_maps(folder, probes), expected["maps_after"], atol=1e-3)
    config = json.loads((folder / "evaluate.json").read_text())
    assert config["pooling"] == "embedding"
    assert config["url"]["learning_rate"] == pytest.approx(expected["learning_rate_after"], rel=1e-4)


def method_of_checkpoint(method, version):
    metadata = {"experiment": {"datasets": [], "method": method}}
    return legacy.translate("training checkpoint", metadata, version)["experiment"]["method"]


def test_only_a_run_through_todays_pyramid_is_the_same_as_a_new_one():
    today = describe_method(Pyramid(ridge=2.0))
    assert method_of_checkpoint({"method": "pyramid", **PYRAMID, "recipe": 2}, version=2) == today
    assert method_of_checkpoint(PYRAMID, version=1) == today | {"revision": 1}


def test_a_run_through_the_first_ifr_release_goes_on_with_dense_attention():
    dense = describe_method(IFRRelease(attention="dense"))
    first = {name: value for name, value in dense.items() if name not in ("method", "revision", "attention")}
    assert method_of_checkpoint(first, version=1) == dense


def test_a_config_keeps_only_the_settings_that_pyramid_has():
    config = legacy.translate("evaluate.json", {"methods": "pyramid", "pyramid": PYRAMID | {"recipe": 2}}, 2)
    assert Pyramid(**config["pyramid"]) == Pyramid(ridge=2.0)


def test_a_trained_method_gives_its_logits(tmp_path):
    unpack("method_1.tar.xz", tmp_path)
    method, vectors = load(tmp_path / "later/runs/method_1"), np.eye(8, dtype=np.float32)
    logits = method.predict(method.fit(Support(vectors[:3], [0, 1, 2], 3)), vectors[3:5])
    np.testing.assert_allclose(logits, json.loads((STORED / "method_1.json").read_text())["logits"], atol=1e-5)
