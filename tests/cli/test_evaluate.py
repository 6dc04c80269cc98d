"""`ifr evaluate`: its output, its refusals, and the keys of its configs."""

import json
import os
import subprocess
import sys

import pytest

from ifr_jax.cli.config import load_config
from ifr_jax.cli.evaluate import evaluation_arguments
from ifr_jax.cli.main import main
from ifr_jax.evaluation.scoring import Program
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import IFR, URL
from ifr_jax.methods.registry import METHODS
from tests.samples import without_notes, write_classes


@pytest.fixture
def command(shapes, url_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"datasets": shapes, "backbone": url_weights, "image_size": 16, "protocol": "3way2shot", "num_episodes": 3}
    return ["evaluate", "--config=default", "--workdir=out", *(f"--config.{key}={keys[key]}" for key in keys)]


@pytest.mark.slow
def test_the_command_prints_its_table_and_another_process_agrees(command, tmp_path, capsys):
    command += ["--config.methods=ncc,ifr", "--config.ifr.num_steps", "3"]
    assert main(command) == 0
    printed = capsys.readouterr()
    mean, interval = json.loads((tmp_path / "out/summary.json").read_text())["average"]["accuracy"]["ncc"].values()
    assert f"{100 * mean:.2f} ± {100 * interval:.2f}" in printed.out
    for text in ("ifr - ncc", "36 images of 6 classes, read as CLASS/IMAGE", "ifr path: shortcut (3 episodes)"):
        assert text in printed.out

    environment = os.environ | {"PYTHONHASHSEED": "123", "IFR_JAX_CACHE": "other", "PYTHONIOENCODING": "utf-8"}
    del environment["JAX_COMPILATION_CACHE_DIR"], environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"]
    compiled = []
    for workdir in ("again", "once more"):
        arguments = [sys.executable, "-m", "ifr_jax", *command, f"--workdir={workdir}"]
        assert subprocess.check_output(arguments, env=environment).decode() == printed.out
        compiled.append(set((tmp_path / "other" / "compiled").iterdir()))
    assert compiled[0] == compiled[1] != set()  # The second process compiled nothing new.


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.datasets=nowhere", "nowhere does not exist"),
        ("--config.datasets=", "No dataset was given"),
        ("--config.datasets=file.txt", "Cannot find the files and labels"),
        ("--config.datasets=shapes/class0/0.png", "is not a folder"),
        ("--config.protocol=7way1shot", "has 6 classes, and protocol 7way1shot needs 7"),
        ("--config.protocol=5way6shot", "has 6 images, and protocol 5way6shot needs 7"),
        ("--config.methods=ncc,irf", "Unknown method 'irf'. Did you mean 'ifr'?"),
        ("--config.methods=", "No method was given"),
        ("--config.num_epsiodes=3", "Did you mean 'num_episodes'?"),
        ("--config.ifr.alpah=1", "Did you mean 'ifr.alpha'?"),
        ("--config.ncc.alpha=1", "has no settings"),
        ("--config.ifr=1", "ifr must be a section"),
        ("--config.seed.x=1", "seed must be a whole number"),
        ("--config.ifr.alpha=0,5", "ifr.alpha must be a number, not '0,5'"),
        ("--config.ifr.alpha=nan", "alpha must be a finite number"),
        ("--config.ifr.batch_norm=maybe", "must be true or false"),
        ("--config.ifr.attention=sparse", "In config section ifr: Unknown attention 'sparse'"),
        ("--config.num_episodes=0", "num_episodes must be a whole number from 1"),
        ("--config.seed=-1", "seed must be a whole number from 0"),
        ("--config.image_size=9999", "image_size must be a whole number from 16 to 1024"),
        ("--config.backbone=file.txt", "neither a safetensors file"),
        ("--config.cache_dir=file.txt", "Cannot use the feature cache"),
        ("--config.variants.mine.alpha=1", "variants.mine.method"),
        ("--config.per_dataset.shapes.ifr.alpah=1", "Did you mean 'per_dataset.shapes.ifr.alpha'?"),
        ("--config.datasets=~photos", "~photos does not exist"),
        ("--config.backbone=~weights", "~weights does not exist"),
        ("--workdir=shapes/results", "would count as a class"),
        ("--config.seed", "has no value"),
        ("config.seed=1", "Unknown argument 'config.seed=1'"),
        ("--config=demoo", "Did you mean 'demo'?"),
        ("--config=missing.py", "missing.py does not exist"),
        ("--config=file.txt", "failed with SyntaxError"),
        ("--workdir=file.txt", "is a file; choose a folder"),
        ("--workdir=file.txt/out", "Cannot write"),
        ("--config.cache_dir=gs://bucket/cache", "cannot be in a bucket"),
        ("--config.steps=1,x", "steps must be a whole number, not 'x'"),
        ("--config.num_seeds=0", "num_seeds must be a whole number from 1"),
        ("--config.runs=a", "has no sweep"),
        ("--config.sweep.a/b.seed=1", "names a folder"),
        ("--config.sweep.a.sed=1", "Did you mean 'seed'"),
        ("--num-processes=2", "Give all of --coordinator"),
        ("--workdir=", "the path is empty"),
    ],
)
def test_a_mistake_gives_one_line_before_any_work(command, flag, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(Embedder, "__call__")
    (tmp_path / "file.txt").write_text("not what was wanted!")
    assert main([*command, flag]) == 2
    printed = capsys.readouterr()
    (line,) = without_notes(printed.err)
    assert not printed.out and message in line


def test_an_unreadable_image_gives_one_line_before_any_episode(command, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(Program, "run")
    (write_classes(tmp_path / "unreadable", dict.fromkeys("abc", 3)) / "a/1.png").write_text("broken")
    assert main([*command, "--config.datasets=unreadable"]) == 2
    printed = capsys.readouterr()
    description, line = without_notes(printed.err)
    assert not printed.out and "9 images" in description and "unreadable/a/1.png" in line


def test_a_config_file_defines_variants_and_settings_for_one_dataset(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from ifr_jax.configs import default\n"
        "def get_config():\n"
        "    config = default.get_config()\n"
        "    config.methods = 'url, plain'\n"
        "    config.variants.plain = dict(method='ifr', batch_norm=False, augmentations=['flip'])\n"
        "    config.per_dataset.signs = dict(plain=dict(learning_rate=1), ifr=dict(alpha=2))\n"
        "    return config\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    flags = ["--config.ifr.alpha=0.5", "--config.variants.plain.num_steps=7", "--config.datasets=a, b,"]
    arguments = evaluation_arguments(load_config(str(tmp_path / "mine.py"), flags)[""])
    plain = IFR(alpha=0.5, num_steps=7, batch_norm=False, augmentations=("flip",))
    assert arguments["methods"] == {"url": URL(), "plain": plain}
    assert arguments["per_dataset"] == {"signs": {"plain": plain.replace(learning_rate=1.0, alpha=2.0)}}
    assert arguments["datasets"] == ["a", "b"]


def test_a_mistyped_key_in_a_file_is_an_error(tmp_path):
    (tmp_path / "mine.py").write_text("import ml_collections as m\nget_config = lambda: m.ConfigDict({'sed': 1})")
    with pytest.raises(ValueError, match="Did you mean 'seed'"):
        evaluation_arguments(load_config(str(tmp_path / "mine.py"), [])[""])


def test_a_folder_with_a_comma_is_one_dataset(tmp_path):
    (folder := tmp_path / "birds, 2024").mkdir()
    settings = load_config("default", [f"--config.datasets={folder}"])[""]
    assert evaluation_arguments(settings)["datasets"] == [str(folder)]


@pytest.mark.slow
def test_imports_are_light_and_change_no_setting():
    program = """
import sys, ifr_jax.cli.main
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from ifr_jax import *
assert {key: jax.config.values[key] for key in before} == before
assert not {"torch", "tensorflow", "matplotlib", "mlxtend"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def arguments_of(*flags):
    return evaluation_arguments(load_config("default", [f"--config.{flag}" for flag in flags])[""])


def test_flags_give_a_grid_its_fields_types():
    grid = arguments_of("grid.url.learning_rate=1,0.1", "grid.url.num_steps=5")["grid"]
    assert repr(grid) == "{'url': {'learning_rate': [1.0, 0.1], 'num_steps': [5]}}"


def test_a_variant_keeps_a_name_that_a_method_has_since_taken():
    arguments = arguments_of("methods=probe", "variants.probe.method=url", "per_dataset.a.probe.learning_rate=2")
    assert (arguments["methods"], arguments["per_dataset"]) == ({"probe": URL()}, {"a": {"probe": URL(2.0)}})


@pytest.mark.parametrize("command", [[], ["evaluate"], ["fit"]])
def test_help_lists_the_methods_and_protocols(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert f"Methods: {', '.join(sorted(METHODS))}." in text
    assert ("allway5shot" in text and "dirichlet" in text) == (command != ["fit"])
