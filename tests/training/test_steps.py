"""Training's steps: their precision, the memory that they reuse, and how far the loop runs ahead of them."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.cli.config import load_config
from ifr_jax.cli.main import main
from ifr_jax.cli.train import training_arguments
from ifr_jax.evaluation import runner
from ifr_jax.training import loop
from ifr_jax.training.checkpoints import read_snapshot
from tests.products import FULL, ROUNDED, as_on_an_accelerator, imitating_rounding, products
from tests.samples import write_classes
from tests.training.test_loop import VALIDATED, command, scalars

RESNET = {"architecture": "resnet", "resnet__width": 2, "image_size": 32}
CROPS = {"batch_size": 8, "num_outputs": 16, "hidden_width": 64, "local_size": 16, "num_local": 1}
OBJECTIVES = {
    "supervised": RESNET,
    "distillation": RESNET | {"distillation__teachers": "teacher", "distillation__batch_size": 8},
    "self_supervised": {f"self_supervised__{key}": value for key, value in CROPS.items()},
    "meta": RESNET
    | {"meta__method": "url", "url__num_steps": 2, "meta__batch_size": jax.device_count()}
    | {"meta__ways": 2, "meta__shots": 2, "meta__queries": 2},
}
EXHAUSTED = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.\nBuffers:")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("steps")
    for seed, name in enumerate("ab"):
        write_classes(home / name, dict.fromkeys("uvwx", 6), seed)
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def run_of(**keys):
    (settings,) = load_config("train", command("unused", **keys)[3:], "train").values()
    return training_arguments(settings)


def first_step(**keys):
    """Returns a stepper, and the arguments of its first step."""
    stepper = loop._start(run_of(**keys), Path("unused")).stepper
    with ThreadPoolExecutor(1) as readers:
        return stepper, (stepper.replicate(stepper.start), stepper.batch(0, readers), np.int32(0))


def keys_of(objective):
    if objective == "distillation" and not Path("teacher").exists():
        assert main(command("teacher", num_steps=1, **RESNET)) == 0
    return {"objective": objective, **OBJECTIVES[objective]}


def test_bytes_become_the_same_fractions_on_the_device_as_on_the_host():
    levels = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(jax.jit(as_fractions)(levels), levels.astype(np.float32) / 255)


def test_an_unknown_precision_is_refused(capsys):
    assert main(command("new", precision="bfloat16")) == 2
    assert "Choose from: highest, tf32, mixed." in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["highest", "tf32", "mixed"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_precision_reaches_a_step_and_leaves_its_state_in_float32(objective, precision, change_policy):
    stepper, arguments = first_step(precision=precision, **keys_of(objective))
    change_policy(uses_cpu_kernels=False)  # Or the last layers, whose maps are small, would be no convolutions.
    with as_on_an_accelerator():
        found = products(stepper.step, *arguments)
        state, metrics = stepper.step.eval_shape(*arguments)
    wanted = ROUNDED.get(precision, FULL)
    assert {each for _, each in found} <= {wanted, FULL}  # Augmentations, CKA and a loss's sum are never rounded.
    assert ("dot_general", wanted) in found
    if objective != "self_supervised":
        convolutions = [each for name, each in found if name == "conv_general_dilated"]
        assert set(convolutions) == {wanted}
        assert len(convolutions) >= 3 * 20 - 1  # Each layer's output and two gradients, but for that of the pixels.
    assert jax.tree.structure(state) == jax.tree.structure(stepper.start)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state, metrics))} <= {"float32", "int32"}


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_mixed_step_is_near_a_full_one(objective):
    def metrics(precision):
        stepper, arguments = first_step(precision=precision, **keys)
        return jax.device_get(stepper.step(*arguments)[1])

    keys = keys_of(objective) | {"resnet__width": 8}
    full = metrics("highest")
    with imitating_rounding():
        mixed = metrics("mixed")
    assert mixed["gradient_norm"] != full["gradient_norm"]
    assert mixed["loss"] == pytest.approx(full["loss"], rel=0.05)
    assert mixed["gradient_norm"] == pytest.approx(full["gradient_norm"], rel=0.25)


@pytest.mark.slow
def test_a_step_takes_bytes_and_reuses_the_memory_of_its_state_alone():
    stepper, (state, batch, number) = first_step()
    assert batch.images.dtype == np.uint8
    fetched, expected = loop.copy_to_host(state), jax.tree.map(np.copy, stepper.start)
    jax.block_until_ready(stepper.step(state, batch, number))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    for kept in (fetched, stepper.start):
        jax.tree.map(np.testing.assert_array_equal, kept, expected)


@pytest.mark.slow
def test_training_leaves_the_callers_backbone_as_it_was(tmp_path):
    run = run_of(num_steps=4, **VALIDATED)
    expected = jax.tree.map(np.copy, to_tensors(run.backbone))
    loop.train(run, tmp_path / "run")
    jax.tree.map(np.testing.assert_array_equal, to_tensors(run.backbone), expected)


class Recorder:
    """Stands in for the log and the progress bar."""

    def __init__(self):
        self.logged, self.num_read = [], 0

    def __call__(self, step, values):
        self.logged.append(step)

    def set_postfix(self, **options):
        pass

    def update(self):
        self.num_read += 1


def test_metrics_are_read_a_bounded_number_of_steps_late():
    seen = Recorder()
    watcher = loop.Monitor(seen, seen, num_steps=25)
    for step in range(1, 26):
        watcher.add(step, {"loss": np.float32(step)})
        assert step - seen.num_read == min(step, loop.STEPS_IN_FLIGHT - 1)
    watcher.catch_up()
    assert (seen.num_read, seen.logged) == (25, [1, 10, 20, 25])


def change_steps(monkeypatch, change):
    """Passes each step's number and metrics through a function, on the host."""
    original = loop.Stepper.__init__

    def changed(self, *arguments):
        original(self, *arguments)
        real = self.step

        def step(state, batch, number):
            state, metrics = real(state, batch, number)
            return state, change(number + 1, metrics)

        self.step = step

    monkeypatch.setattr(loop.Stepper, "__init__", changed)


@pytest.mark.slow
@pytest.mark.parametrize("bad_step", [6, 9, 10])
def test_no_checkpoint_holds_a_divergence_that_was_read_late(bad_step, tmp_path, monkeypatch, capsys):
    change_steps(monkeypatch, lambda step, metrics: metrics | {"loss": np.nan} if step == bad_step else metrics)
    assert main(command(tmp_path / "run", num_steps=20, checkpoint_every=5)) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"At step {bad_step} the loss became non-finite" in message and "checkpoint of step 5 is kept" in message
    assert read_snapshot(tmp_path / "run").position.step == 5


@pytest.mark.slow
def test_a_run_that_ran_out_of_memory_says_so_and_may_go_on_at_another_precision(tmp_path, monkeypatch, capsys, caplog):
    def exhaust(step, metrics):
        if step == 3:
            raise EXHAUSTED
        return metrics

    folder = tmp_path / "run"
    with monkeypatch.context() as patch:
        change_steps(patch, exhaust)
        assert main(command(folder, num_steps=4)) == 2
    remedy = "The device ran out of memory; lower the objective's batch_size, or else image_size."
    assert capsys.readouterr().err.splitlines()[-1].endswith(remedy)

    stopped = read_snapshot(folder)
    caplog.set_level(logging.INFO)
    assert main(command(folder, num_steps=4, precision="mixed", device_memory_gb=1)) == 0
    assert "Continuing from step 2" in caplog.text + capsys.readouterr().err
    finished = read_snapshot(folder)
    assert finished.experiment == stopped.experiment and "precision" not in finished.experiment
    assert jax.tree.map(np.result_type, finished.arrays) == jax.tree.map(np.result_type, stopped.arrays)
    assert list(scalars(folder)["loss"]) == [1, 4]


@pytest.mark.slow
def test_validation_that_runs_out_of_memory_names_a_key_of_training(tmp_path, monkeypatch, capsys):
    def exhaust(*_):
        raise EXHAUSTED

    monkeypatch.setattr(runner.Program, "run", exhaust)
    assert main(command(tmp_path / "run", device_memory_gb=0.5, **VALIDATED)) == 2
    assert "lower device_memory_gb (now 0.5)" in capsys.readouterr().err.splitlines()[-1]
