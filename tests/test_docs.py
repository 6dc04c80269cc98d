"""The examples in the README and the docs work as printed."""

import re
import shlex

import pytest
from PIL import Image

from ifr_jax.cli.arguments import evaluation_arguments
from ifr_jax.cli.config import load_config
from ifr_jax.cli.main import main
from ifr_jax.cli.parser import parser
from tests.drawings import bar, write_bars
from tests.samples import ROOT, write_classes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"ifr evaluate(?!.*json)", line)]


@pytest.mark.slow
def test_the_readme_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", dict.fromkeys("abcde", 6))
    (command,), (program,) = commands(PAGES[0]), blocks(PAGES[0], "python")
    assert main([*command, "--config.num_episodes=2"]) == 0
    exec(program, {})
    printed = capsys.readouterr().out
    assert "ifr - url" in printed and "fast - slow" in printed
    assert float(printed.splitlines()[-1]) != 0


@pytest.mark.slow
def test_the_readmes_classifier_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_bars(tmp_path / "photos", shots=2)
    (tmp_path / "unlabelled").mkdir()
    Image.fromarray(bar("upright")).save("unlabelled/7.jpg")
    _, fit, *others = (shlex.split(line.partition(" > ")[0])[1:] for line in blocks(PAGES[0], "sh")[0].splitlines())
    assert [main(command) for command in ([*fit, "--image-size=56"], *others)] == [0, 0, 0]
    assert "path,label,probability\nunlabelled/7.jpg,upright," in capsys.readouterr().out
    assert Image.open("why.png").format == "PNG"


@pytest.mark.slow
def test_the_classifier_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bars(tmp_path / "photos", shots=2, names="ab")
    exec(*blocks(ROOT / "docs/classifying.md", "python"), names := {})
    assert names["labels"][1] == "a"


@pytest.mark.slow
def test_the_pyramid_example_runs():
    exec(*blocks(ROOT / "docs/pyramid.md", "python"), names := {})
    assert names["logits"].argmax(axis=1).tolist() == [0, 0, 1, 1]


@pytest.mark.slow
def test_the_gradient_example_runs():
    exec(*blocks(ROOT / "docs/training.md", "python"), names := {})
    assert 0 < abs(names["gradient"].learning_rate) < float("inf")


@pytest.mark.slow
def test_the_backbone_example_runs():
    (program,), names = blocks(ROOT / "docs/backbones.md", "python"), {}
    exec(program, names)
    assert names["maps"].max() > 0


def test_the_example_of_an_own_backbone_and_method_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", dict.fromkeys("abcde", 6))
    exec(*blocks(ROOT / "docs/extending.md", "python"), {"__name__": __name__})
    assert "nearest - ncc" in capsys.readouterr().out


def test_the_config_example_loads(tmp_path):
    (tmp_path / "example.py").write_text(blocks(ROOT / "docs/evaluating.md", "python")[0])
    arguments = evaluation_arguments(load_config(str(tmp_path / "example.py"), [])[""])
    assert arguments["methods"]["ifr_xavier"].init == "xavier"
    assert arguments["per_dataset"]["signs"]["ifr"].learning_rate == 1.0


@pytest.mark.parametrize("command", [command for page in PAGES for command in commands(page)], ids=" ".join)
def test_commands_use_real_configs_and_keys(command):
    known, flags = parser().parse_known_args(command)
    for settings in load_config(known.config, flags).values():
        assert evaluation_arguments(settings)["datasets"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / (file or page.name)).read_text(encoding="utf-8", errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_the_fewture_example_runs():
    exec(*blocks(ROOT / "docs/fewture.md", "python"), names := {})
    assert names["weights"].shape == (3, 4, 4)


def test_the_episodes_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", dict.fromkeys("abcde", 6))
    exec(blocks(ROOT / "docs/evaluating.md", "python")[1], {})
    assert capsys.readouterr().out.count(" 25\n") == 2
