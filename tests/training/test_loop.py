"""`ifr train`: every config at a tiny size, and runs that are killed, shared between processes or diverge."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from ifr_jax import load_backbone
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.registry import create
from ifr_jax.cli.config import load_config
from ifr_jax.cli.main import main
from ifr_jax.cli.train import _objective, training_arguments
from ifr_jax.training.checkpoints import read_snapshot
from tests.evaluation.test_processes import joining
from tests.samples import ROOT, write_classes

VIT = {"width": 8, "depth": 1, "num_heads": 1, "mlp_width": 8, "patch_size": 8, "grid_size": 2}
TINY = {"datasets": "a", "validation_datasets": "", "image_size": 16, "num_steps": 2, "checkpoint_every": 2}
TINY |= {"architecture": "vit", **{f"vit.{key}": value for key, value in VIT.items()}, "supervised.batch_size": 8}
VALIDATED = {"validation_datasets": "b", "validation_protocol": "3way1shot", "validation_episodes": 4}


def command(workdir, config="train", **keys):
    flags = (f"--config.{key.replace('__', '.')}={value}" for key, value in (TINY | keys).items())
    return ["train", f"--config={config}", f"--workdir={workdir}", *flags]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("training")
    for seed, name in enumerate("ab"):
        write_classes(home / name, dict.fromkeys("uvwx", 6), seed)
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.fixture(scope="module")
def teacher(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("IFR_JAX_CACHE", "cache")
        assert main(command("teacher", "train_supervised_small", num_steps=40, checkpoint_every=20, **VALIDATED)) == 0
    return "teacher"


def scalars(folder):
    found = {}
    for file in sorted((folder / "metrics").iterdir()):
        data = file.read_bytes()
        while data:
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def test_a_run_learns_logs_and_keeps_its_best_backbone(teacher, home):
    logged = scalars(home / teacher)
    assert logged["loss"][40] < logged["loss"][1] and list(logged["validation_accuracy"]) == [0, 20, 40]
    flags = ["--config.datasets=b", "--config.protocol=3way1shot", "--config.num_episodes=4"]
    assert main(["evaluate", f"--config={teacher}/evaluate.json", *flags, "--workdir=evaluated"]) == 0
    accuracy = json.loads((home / "evaluated/summary.json").read_text())["average"]["accuracy"]["ncc"]["mean"]
    assert accuracy == pytest.approx(max(logged["validation_accuracy"].values()))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "title"), [("resnet12", "ResNet-12"), ("conv4", "Conv-4")])
def test_the_few_shot_networks_train_from_random_weights(name, title):
    keys = {"architecture": name, f"{name}__widths": "4,4,8,8", "image_size": 32, "num_steps": 30}
    assert main(command(name, checkpoint_every=30, **keys)) == 0
    trained = load_backbone(name)
    assert (str(trained.architecture), trained.architecture.widths) == (title, (4, 4, 8, 8))
    start, end = to_tensors(create(trained.architecture, trained.preprocessing)), to_tensors(trained)
    assert not any(np.allclose(start[tensor], end[tensor]) for tensor in end)


EPISODES = {"backbone": "teacher", "meta__ways": 2, "meta__shots": 2, "meta__queries": 2}
CROPS = {f"self_supervised__{k}": v for k, v in {"batch_size": 2, "num_outputs": 4, "hidden_width": 8}.items()}
OVERRIDES = {
    "train_distillation_small": {
        "datasets": "a,b",
        "distillation__teachers": "teacher,teacher",
        "distillation__batch_size": 4,
    },
    "train_self_supervised": CROPS | {"self_supervised__local_size": 16, "self_supervised__num_local": 1},
    "train_meta": EPISODES | {"fewture__num_steps": 2},
    "train_attention": EPISODES | {"ifr__num_steps": 2, "ifr__augmentations": "flip"},
}


@pytest.mark.slow
@pytest.mark.parametrize("config", OVERRIDES)
def test_an_objective_changes_what_it_trains(config, teacher, home):
    arguments = command(config, config, **OVERRIDES[config])
    (settings,) = load_config(config, arguments[3:], "train").values()
    start = to_tensors(training_arguments(settings).backbone)
    assert main(arguments) == 0
    result = load_backbone(config)
    assert all(np.isfinite(list(values.values())).all() for values in scalars(home / config).values())
    stayed = all(np.allclose(tensor, start[name], rtol=1e-6, atol=0) for name, tensor in to_tensors(result).items())
    assert stayed == (config == "train_attention")
    evaluated = load_config(f"{config}/evaluate.json", [])[""]
    if config == "train_meta":
        assert result.temperature == evaluated["fewture"]["temperature"] != pytest.approx(384**-0.5)
    if config == "train_attention":
        assert evaluated["methods"] == "ifr" and evaluated["ifr"]["alpha"] != pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("train_*.py")), ids=lambda path: path.stem)
def test_every_config_names_an_objective(path):
    for settings in load_config(path.stem, [], "train").values():
        assert _objective(settings).batch_size > 0 and settings["datasets"]


def weights(folder):
    return read_snapshot(folder).arrays


@pytest.mark.slow
def test_killed_and_shared_runs_end_as_an_unbroken_one(home):
    keys = {
        "architecture": "resnet",
        "resnet__width": 2,
        "image_size": 32,
        "num_steps": 4,
        "supervised__color_jitter": 0,
    }
    keys["supervised__learning_rate"] = 1e-4  # At the usual rate, so narrow a network magnifies rounding.

    def start(name, *flags, **environment):
        environment |= {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
        arguments = [sys.executable, "-m", "tests.killable", *command(name, **keys), *flags]
        return subprocess.Popen(arguments, env=os.environ | environment)

    assert start("unbroken").wait(300) == 0
    assert start("killed", KILL_AT="evaluate:3").wait(300) == -signal.SIGKILL
    assert read_snapshot(home / "killed").position.step == 2
    assert start("killed").wait(300) == 0
    assert [host.wait(300) for host in [start("two", *flags) for flags in joining()]] == [0, 0]

    expected, resumed, shared = (weights(home / name) for name in ("unbroken", "killed", "two"))
    for name, values in expected.items():
        np.testing.assert_array_equal(resumed[name], values)
        np.testing.assert_allclose(shared[name], values, atol=1e-3 * max(1, np.abs(values).max()))


@pytest.mark.slow
def test_a_run_that_took_no_step_may_start_again_with_other_settings(caplog, capsys):
    assert main(command("again", supervised__learning_rate=1e30)) == 2
    assert main(command("again", meta__ways=3)) == 0
    assert "keys under meta have no effect" in caplog.text + capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_diverges_stops_and_keeps_its_checkpoint(home, capsys):
    assert main(command("diverged", num_steps=50, checkpoint_every=1, supervised__learning_rate=1e9)) == 2
    assert "non-finite; lower the learning rate. The checkpoint of step" in capsys.readouterr().err
    assert all(np.isfinite(values).all() for values in weights(home / "diverged").values())
    load_backbone("diverged")


@pytest.mark.parametrize(
    ("folder", "keys", "message"),
    [
        ("teacher", {}, "holds a run with a different num_steps"),
        ("a", {}, "holds no training run"),
        ("new", {"num_stesp": 1}, "Did you mean 'num_steps'"),
        ("new", {"supervised__learning_rate": -1}, "must be finite and at least 0"),
        ("new", {"supervised__batch_size": 99}, "24 images, fewer than a batch of 99"),
        ("new", {"datasets": "a,b"}, "trains on one dataset"),
        ("new", {"objective": "distillation"}, "Give 1 teachers"),
        ("new", {"objective": "meta", "meta__learn": "alpha"}, "Unknown hyperparameter to learn"),
        ("new", {"objective": "meta"}, "lower shots or queries"),
        ("new", {"objective": "meta", "meta__shots": 1, "meta__queries": 1}, "lower meta.ways"),
        ("new", {"objective": "distillation", "distillation__periods": 0}, "must be above 0"),
        ("new", {"objective": "distillation", "distillation__teachers": "b"}, "b holds no training run"),
        ("new", {"sweep__x__seed": 1, "sweep__y__data_dir": "gone"}, "does not exist"),
        ("teacher", {"backbone": "teacher", "datasets": "b"}, "different datasets"),
        ("teacher", {"backbone": "teacher"}, ", backbone"),
        ("new", {"validation_datasets": "gone"}, "gone does not exist"),
    ],
)
def test_a_mistake_is_named(teacher, home, folder, keys, message, capsys):
    assert main(command(folder, **keys)) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (home / "new").exists()
