"""The examples in the README and the docs of release 0.1.0 still work as they were printed."""

import json
import re
import shlex

import pytest

from ifr_jax.cli.arguments import evaluation_arguments
from ifr_jax.cli.config import load_config
from ifr_jax.cli.parser import parser
from tests.drawings import write_bars
from tests.samples import ROOT, write_classes

pytestmark = pytest.mark.slow

EXAMPLES = json.loads((ROOT / "tests/stored/v1_examples.json").read_text())
COMMANDS = [line for page in EXAMPLES.values() for line in page["commands"]]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names_after(page):
    """Runs a page's only Python example, and returns what it defines."""
    (program,) = EXAMPLES[page]["python"]
    exec(program, names := {"__name__": __name__})
    return names


def test_the_readme_runs(tmp_path, capsys):
    write_classes(tmp_path / "photos", dict.fromkeys("abcde", 6))
    names = names_after("README.md")
    assert "fast - slow" in capsys.readouterr().out
    assert names["logits"].shape == (6, 3)
    assert 0 < abs(names["gradient"].learning_rate) < float("inf")


def test_the_backbone_example_runs():
    assert names_after("docs/backbones.md")["maps"].max() > 0


def test_the_classifier_example_runs(tmp_path):
    write_bars(tmp_path / "photos", shots=2, names="ab")
    assert names_after("docs/classifying.md")["labels"][1] == "a"


def test_the_config_example_loads(tmp_path):
    (tmp_path / "example.py").write_text(*EXAMPLES["docs/evaluating.md"]["python"])
    arguments = evaluation_arguments(load_config("example.py", [])[""])
    assert arguments["methods"]["ifr_xavier"].init == "xavier"
    assert arguments["per_dataset"]["signs"]["ifr"].learning_rate == 1.0


def test_the_example_of_an_own_backbone_and_method_runs(tmp_path, capsys):
    write_classes(tmp_path / "photos", dict.fromkeys("abcde", 6))
    names_after("docs/extending.md")
    assert "nearest - ncc" in capsys.readouterr().out


def test_the_fewture_example_runs():
    names = names_after("docs/fewture.md")
    assert names["logits"].shape == (3, 2)
    assert names["weights"].shape == (3, 4, 4)


def test_the_pyramid_example_runs():
    assert names_after("docs/pyramid.md")["logits"].argmax(axis=1).tolist() == [0, 0, 1, 1]


def test_the_gradient_example_runs():
    assert 0 < abs(names_after("docs/training.md")["gradient"].learning_rate) < float("inf")


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_parses_with_real_configs_and_keys(line):
    """Nothing is run: some of these lines name a cluster or a bucket."""
    command = shlex.split(line.partition(" > ")[0], comments=True)[1:]
    known, flags = parser().parse_known_args(command)
    assert all(flag.startswith("--config.") for flag in flags)
    if re.match(r"ifr evaluate(?!.*json)", line):
        for settings in load_config(known.config, flags).values():
            assert evaluation_arguments(settings)["datasets"]
    elif line.startswith("ifr train"):
        assert load_config(known.config, flags, default="train")[""]["datasets"]
