"""What earlier releases stored still opens. Add an archive under stored/ for each new version; never rewrite one."""

import json
import tarfile

import numpy as np
import pytest

from ifr_jax import Classifier, load_backbone
from ifr_jax.cli.main import main
from ifr_jax.evaluation.workdir import read_runs
from tests.samples import ROOT

pytestmark = pytest.mark.usefixtures("quick_compilation")

EXPECTED = json.loads((ROOT / "tests/stored/v1.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/stored/v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_a_converted_backbone_gives_its_features():
    maps = load_backbone("backbone")(np.linspace(-1, 1, 768, dtype=np.float32).reshape(1, 16, 16, 3))
    np.testing.assert_allclose(maps, EXPECTED["maps"], atol=1e-4)


@pytest.mark.parametrize("method", EXPECTED["logits"])
def test_a_classifier_gives_its_logits(method):
    classifier = Classifier.load(f"classifiers/{method}")
    found = classifier.model_.logits([np.linspace(0, 1, 768, dtype=np.float32).reshape(16, 16, 3)])
    np.testing.assert_allclose(found, EXPECTED["logits"][method], rtol=1e-3)
    assert classifier.report_.class_sizes == {"flat": 3, "upright": 3}


def test_results_are_reported_and_resumed(embedded, capsys):
    assert [result.accuracy for result in read_runs("results")[0].results] == EXPECTED["accuracies"]
    assert main(["report", "results"]) == 0
    assert main(EXPECTED["evaluate"]) == 0
    assert not embedded


def test_a_training_run_loads_and_goes_on(capsys, caplog):
    assert load_backbone("training").architecture.channels == 8
    assert main(EXPECTED["train"]) == 0
    assert "Continuing from step 2" in caplog.text + capsys.readouterr().err
    np.testing.assert_allclose(load_backbone("training").cls_token[...], EXPECTED["trained"], atol=1e-4)
