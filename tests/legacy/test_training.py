"""Training runs of the later versions go on, and what they recorded of a method is translated."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ifr_jax import legacy
from ifr_jax.cli.main import main
from ifr_jax.methods import IFRRelease, Pyramid
from ifr_jax.methods.registry import describe_method
from tests.legacy.test_stored import STORED, accuracies, some_maps

RUNS = {
    "2": json.loads((STORED / "later.json").read_text())["training"]["2"],
    "3": json.loads((STORED / "training_3.json").read_text()),
}
PYRAMID = {"ridge": 2.0, "prior_strength": 0.04, "learning_rate": 0.17, "num_steps": 20}


@pytest.mark.slow
@pytest.mark.parametrize("version", RUNS)
def test_a_run_and_its_config_load_and_the_run_goes_on(version, tmp_path, monkeypatch, capsys, caplog):
    for name in ("v1_more", "later", "training_3"):
        with tarfile.open(STORED / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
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
