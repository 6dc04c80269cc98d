"""A sweep refuses a mistake in any run before it starts the first."""

import shutil

import pytest

from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.training import loop


@pytest.fixture(autouse=True)
def home(shapes, vit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_converted(vit, tmp_path / "vit")
    for path in shutil.copytree(shapes, tmp_path / "damaged").glob("class0/*"):
        path.write_text("no image")


def sweep(command, mistake, **keys):
    flags = [f"--config.sweep.{run}.{key}={value}" for run in ("first", "last") for key, value in keys.items()]
    config = "default" if command == "evaluate" else command
    return main([command, f"--config={config}", "--workdir=out", *flags, f"--config.sweep.last.{mistake}"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("datasets=nowhere", "nowhere does not exist"),
        ("datasets=damaged", "damaged/class0/0.png"),
        ("protocol=7way1shot", "needs 7"),
        ("backbone=nowhere.pth", "nowhere.pth does not exist"),
        ("methods=tsa", "TSA adapts"),
    ],
)
def test_a_later_evaluation_is_checked_first(mistake, message, embedded, tmp_path, capsys):
    assert sweep("evaluate", mistake, datasets="shapes", backbone="vit", protocol="3way2shot", num_episodes=2) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("ifr: error: In run last: ") and message in error
    assert not embedded and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("datasets=nowhere", "nowhere does not exist"),
        ("validation_datasets=damaged", "damaged/class0/0.png"),
        ("validation_protocol=7way1shot", "needs 7"),
    ],
)
def test_a_later_training_is_checked_first(mistake, message, monkeypatch, capsys):
    monkeypatch.delattr(loop, "train")
    assert sweep("train", mistake, datasets="shapes", validation_datasets="shapes", backbone="vit") == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("ifr: error: In run last: ") and message in error
