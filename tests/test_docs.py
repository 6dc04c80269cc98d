"""The examples in the README and the manual work as printed."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from ifr_jax.cli.config import load_config
from ifr_jax.cli.evaluate import evaluation_arguments
from ifr_jax.cli.main import main, parser
from ifr_jax.methods import NCC
from tests.drawings import bar, write_bars
from tests.samples import ROOT, write_classes

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
MAX_WORDS = 12_000
RUN_BY_CI_ITSELF = ("make demo", "make test")
IFR_LINE = re.compile(r"(?:(?P<source>.*) \| )?ifr (?P<arguments>.*?)(?: > (?P<target>\S+))?")
NUMBER = re.compile(r"([-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
POINTS, PROBABILITY = 0.3, 0.01  # How far another machine's rounding may move a figure, by deciding a near tie.


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def shell_lines(block):
    return [line.partition(" #")[0].strip() for line in block.replace("\\\n", "").splitlines()]


def bash(line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(["bash", "-ec", line], env=os.environ | {"PATH": path}, stdout=subprocess.PIPE, check=True)


def is_same_line(shown, printed):
    """Words, labels and counts must be equal, and figures near. Spacing and a table's rules may differ."""
    ours, theirs = (NUMBER.split(re.sub(r"\s+|-{2,}", " ", line)) for line in (shown, printed))
    if [text.split() for text in ours[::2]] != [text.split() for text in theirs[::2]]:
        return False
    return all(abs(float(a) - float(b)) <= tolerance(a) for a, b in zip(ours[1::2], theirs[1::2], strict=True))


def tolerance(shown):
    """A probability is printed with more decimals than an accuracy, and a count with none."""
    decimals = len(shown.partition(".")[2])
    return PROBABILITY if decimals > 2 else POINTS if decimals else 0


def missing_lines(block, output):
    """Returns the lines of a block that the output lacks."""
    shown = filter(None, block.splitlines())
    return [line for line in shown if not any(is_same_line(line, printed) for printed in output.splitlines())]


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("7.png,two,0.968  81.27 ± 4.2 of 20", True),
        ("7.png,one,0.96772 81.20 ± 4.21 of 20", False),
        ("7.png,two,0.94772 81.20 ± 4.21 of 20", False),
        ("7.png,two,0.96772 80.20 ± 4.21 of 20", False),
        ("7.png,two,0.96772 -81.20 ± 4.21 of 20", False),
        ("7.png,two,0.96772 81.20 ± 4.21 of 21", False),
    ],
)
def test_a_wrong_label_or_figure_would_be_found(printed, is_same):
    assert is_same_line("7.png,two,0.96772 81.20 ± 4.21 of 20", printed) == is_same


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Follows a page as its reader would, and returns the names that its Python left and all that was printed.

    A Python block that starts with a file's name is saved. A text block shows part of what the last block printed.
    """
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        if not (command := IFR_LINE.fullmatch(line)):
            print(bash(line).stdout.decode())
            return
        if command["source"]:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(bash(command["source"]).stdout)))
        with contextlib.ExitStack() as stack:  # In this process, which spares each command the import of JAX.
            if command["target"]:
                target = stack.enter_context(open(command["target"], "w", encoding="utf-8"))
                stack.enter_context(contextlib.redirect_stdout(target))
            assert main(shlex.split(command["arguments"])) == 0, line

    def follow(page):
        names, printed = {"__name__": __name__}, []
        for language, block in blocks(page):
            if language == "text":
                assert not missing_lines(block, printed[-1]), printed[-1]
                continue
            if language == "sh":
                for line in shell_lines(block):
                    if line not in RUN_BY_CI_ITSELF:
                        run_line(line)
            elif file := re.match(r"# (\w+\.py)\n", block):
                Path(file[1]).write_text(block, encoding="utf-8")
            elif language == "python":
                exec(block, names)
            printed.append("".join(capsys.readouterr()))
        return names, "".join(printed)

    return follow


@pytest.mark.slow
def test_the_readme_runs(follow, tmp_path):
    write_bars(tmp_path / "photos", shots=2)
    (tmp_path / "unlabelled").mkdir()
    Image.fromarray(bar("upright")).save("unlabelled/7.jpg")
    _, printed = follow(README)
    assert Path("labels.csv").read_text().startswith("path,label,probability\nunlabelled/7.jpg,upright,")
    assert "['upright']" in printed and "pyramid - ncc" in printed


@pytest.mark.slow
def test_the_walk_through_classifying_runs(follow, full_compilation):
    follow(DOCS / "index.md")
    follow(DOCS / "classifying.md")


@pytest.mark.slow
def test_the_walk_through_defects_runs(follow, full_compilation):
    follow(DOCS / "defects.md")
    assert Path("maps/scratched/0_heatmap.png").exists()


@pytest.mark.slow
def test_the_walk_through_evaluating_runs(follow, full_compilation):
    follow(DOCS / "index.md")
    names, printed = follow(DOCS / "evaluating.md")
    assert "ifr_xavier - ifr" in printed and "fast - slow" in printed
    assert Path("results/digits/report/report.html").exists()
    assert names["logits"].shape == (6, 3)


@pytest.mark.slow
def test_the_gradient_example_runs():
    exec(dict(blocks(DOCS / "training.md"))["python"], names := {})
    assert 0 < abs(names["gradient"].learning_rate) < float("inf")


def test_the_example_of_an_own_backbone_and_method_runs(follow, tmp_path):
    write_classes(tmp_path / "digits", dict.fromkeys("abcde", 6))
    _, printed = follow(DOCS / "extending.md")
    assert "nearest - ncc" in printed


def evaluations_of_shipped_configs():
    lines = [line for page in PAGES for kind, block in blocks(page) if kind == "sh" for line in shell_lines(block)]
    return [line for line in lines if re.match(r"ifr evaluate(?!.*\.(json|py) )", line)]


@pytest.mark.parametrize("line", evaluations_of_shipped_configs())
def test_commands_use_real_configs_and_keys(line, monkeypatch):
    monkeypatch.setattr("ifr_jax.cli.evaluate.load", lambda folder: NCC())  # No training run is made here.
    known, flags = parser().parse_known_args(shlex.split(line)[1:])
    for settings in load_config(known.config, flags).values():
        assert evaluation_arguments(settings)["datasets"]


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """`make docs` checks those of the other pages."""
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (ROOT / (file or page)).read_text(encoding="utf-8", errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_the_manual_is_short():
    words = [word for page in PAGES if page.name != "results.md" for word in page.read_text(encoding="utf-8").split()]
    assert len(words) < MAX_WORDS
