"""Each file in examples/ adds what it says, to a library that does not know of it."""

import importlib
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from ifr_jax import Classifier, Preprocessing, Queries, Support, episode_loss, load_backbone
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.cli.config import import_file
from ifr_jax.cli.main import main
from tests.backbones.test_contract import check_contract
from tests.drawings import bar
from tests.samples import ROOT, logits_of

EXAMPLES = ROOT / "examples"
QUERIES = [bar("flat"), bar("upright", 7)]
PIXELS = np.random.default_rng(0).random((3, 16, 16, 3), np.float32)


def example(name):
    import_file(EXAMPLES / f"{name}.py")
    return importlib.import_module(name)


@pytest.fixture
def mixer_folder(tmp_path):
    module, folder = example("conv_mixer"), tmp_path / "mixer"
    network = module.ConvMixer(module.ConvMixerArchitecture(8, 2), Preprocessing(16), rngs=nnx.Rngs(1))
    folder.mkdir()
    safetensors.numpy.save_file(to_tensors(network), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "conv_mixer", "dim": 8, "depth": 2, "image_size": 16})
    )
    return folder


def test_the_family_loads_and_keeps_the_contract(mixer_folder, tmp_path):
    backbone = load_backbone(mixer_folder)
    assert (type(backbone).__name__, backbone.architecture.depth, backbone.pooled_width()) == ("ConvMixer", 2, 4)
    check_contract(backbone, tmp_path)


def test_the_config_runs_all_of_them(mixer_folder, shapes, tmp_path):
    flags = [f"--config.datasets={shapes}", f"--config.backbone={mixer_folder}", "--config.num_episodes=3"]
    flags += ["--config.image_size=16", "--config.soft_k_means.num_steps=2", f"--workdir={tmp_path / 'out'}"]
    assert main(["evaluate", f"--config={EXAMPLES / 'compare.py'}", *flags]) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["config"]["methods"]["peaks"] == {"method": "peaks", "revision": 1, "peak_weight": 0.25}
    assert summary["config"]["methods"]["soft_k_means"]["num_steps"] == 2
    assert list(summary["average"]["accuracy"]) == ["ncc", "peaks", "soft_k_means", "tune_biases"]
    assert str(EXAMPLES) not in sys.path


@pytest.mark.parametrize("name", ["peaks", "soft_k_means", pytest.param("tune_biases", marks=pytest.mark.slow)])
def test_a_classifier_of_them_is_saved(name, mixer_folder, bars, tmp_path):
    example(name)
    fitted = Classifier(name, mixer_folder).fit(bars, unlabelled=QUERIES * 2 if name == "soft_k_means" else None)
    fitted.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.model_.logits(PIXELS), fitted.model_.logits(PIXELS), rtol=1e-5)
    assert np.ptp(loaded.model_.held_out) > 0 and (loaded.model_.num_unlabelled > 0) == (name == "soft_k_means")


@pytest.mark.slow
def test_another_process_needs_the_files_and_says_so(mixer_folder, bars, tmp_path):
    imports = [f"--import={EXAMPLES / name}" for name in ("conv_mixer.py", "soft_k_means.py")]
    fit = ["fit", str(bars), f"--output={tmp_path / 'model'}", f"--backbone={mixer_folder}", "--method=soft_k_means"]
    assert main([*fit, f"--unlabelled={bars}", *imports]) == 0

    def predict(*flags):
        command = [sys.executable, "-m", "ifr_jax", "predict", tmp_path / "model", bars / "flat/0.png", *flags]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)

    assert "0.png,flat," in predict(*imports).stdout
    refused = predict(imports[0])
    assert refused.returncode == 2 and "No method 'soft_k_means' is registered" in refused.stderr


def test_unlabelled_images_move_the_centres_and_their_padding_does_not():
    method = example("soft_k_means").SoftKMeans()
    angles = np.radians([0, 90, 30, 35, 40, 100, 110, 52])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    support, pool, query = Support(vectors[:2], [0, 1], 2), vectors[2:7], vectors[7:]

    def logits(unlabelled):
        return np.asarray(method.predict(method.fit(support, unlabelled=unlabelled), query))

    assert (logits(None).argmax(), logits(Queries(pool)).argmax()) == (1, 0)
    padded = Queries(np.insert(pool[::-1], 2, np.nan, axis=0), mask=[True, True, False, True, True, True])
    np.testing.assert_allclose(logits(padded), logits(Queries(pool)), atol=1e-5)
    np.testing.assert_allclose(logits(Queries(pool[:0])), logits(None))
    for wrong, message in ((pool, "as Queries"), (Queries(pool[:, :1]), "1 channels"), (Queries(pool, [True]), "mask")):
        with pytest.raises(ValueError, match=message):
            logits(wrong)


@pytest.mark.slow
def test_tuning_lowers_the_supports_loss_and_leaves_the_backbone_alone(vit):
    method, before = example("tune_biases").TuneBiases(), to_tensors(vit)
    pixels, labels = np.random.default_rng(0).random((4, 32, 32, 3), np.float32), np.array([0, 0, 1, 1])
    losses = [
        jax.jit(episode_loss)(method.replace(learning_rate=rate), vit, Support(pixels, labels, 2), pixels, labels)
        for rate in (0.0, 0.01)
    ]
    assert losses[1] < losses[0] - 1e-3
    np.testing.assert_equal(to_tensors(vit), before)


def test_a_backbones_outputs_serve_a_method_with_its_own_readout(vit):
    module = example("peaks")
    outputs = jax.jit(type(vit).outputs)(vit, np.random.default_rng(0).normal(size=(3, 32, 32, 3)).astype(np.float32))
    kept = module.MEAN_AND_PEAK.of(outputs)
    found, expected = (logits_of(module.Peaks(), Support(x, [0, 1, 2], 3), x) for x in (outputs, kept))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert found.argmax(axis=1).tolist() == [0, 1, 2]
