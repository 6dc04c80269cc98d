"""Work folders of every format version: finished ones stay finished, and all of them are reported."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ifr_jax.cli.main import main
from ifr_jax.data.sources import name_sources
from ifr_jax.evaluation import features
from ifr_jax.evaluation.scoring import Program
from ifr_jax.evaluation.workdir import read_runs
from ifr_jax.reporting.report import as_markdown, compose
from ifr_jax.reporting.sections import merge
from tests.legacy.archives import STORED, accuracies, unpack
from tests.samples import slow_except

V1, MORE, LATER, FIFTH = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("v1", "v1_more", "later", "results_5")
)
FINISHED = {
    "results": {
        "command": V1["evaluate"],
        "accuracies": {"bars ncc": V1["accuracies"][:3], "bars url": V1["accuracies"][3:]},
    },
    **{f"results/{name}": run for name, run in MORE["results"].items()},
    **{f"later/results/{name}": run for name, run in LATER["results"].items()},
    "later/results/5": FIFTH,
}
REVISED = {"results/resnet": ["birds pyramid", "birds fewture"], "later/results/2": ["birds pyramid"]}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Unpacks a work folder beside its images and backbone, and goes there."""
    vectors = LATER["results"]["4"]["text_vectors"]
    monkeypatch.setattr(features, "text_vectors", lambda texts, *_: np.float32([vectors[text] for text in texts]))
    monkeypatch.chdir(tmp_path)

    def enter(workdir):
        for name in ["v1.tar.gz"] if workdir == "results" else ["v1_more.tar.xz", "later.tar.xz", "results_5.tar.xz"]:
            unpack(name, tmp_path)
        return Path(workdir)

    return enter


def evaluate(run):
    """Pyramid no longer takes steps."""
    return main([flag for flag in run["command"] if not flag.startswith("--config.pyramid.num_steps")])


def figures(workdir):
    summary = json.loads((workdir / "summary.json").read_text())
    return summary["results"], summary["average"]


@pytest.mark.parametrize("name", slow_except(FINISHED, "results", "later/results/2", "later/results/5"))
def test_a_finished_run_stays_finished(name, enter, embedded, monkeypatch):
    monkeypatch.delattr(Program, "run")
    before = figures(workdir := enter(name))
    for _ in range(2):  # The second time, the folder has today's format.
        assert evaluate(FINISHED[name]) == 0
        assert not embedded
        assert accuracies(workdir) == FINISHED[name]["accuracies"]
        assert figures(workdir) == before


@pytest.mark.parametrize("name", [*FINISHED, "results/unfinished"])
def test_a_run_is_reported_with_its_figures(name, enter):
    markdown = as_markdown(compose(merge(read_runs(workdir := enter(name))), None))
    assert ("is unfinished" in markdown) == (name not in FINISHED)
    for result in figures(workdir)[0].values() if name in FINISHED else ():
        for score in result["accuracy"].values():
            assert f"{100 * score['mean']:.2f} ± {100 * score['ci95']:.2f}" in markdown


def test_the_report_lists_the_settings_that_an_earlier_revision_had(enter):
    markdown = as_markdown(compose(merge(read_runs(enter("results/resnet"))), None))
    assert "ridge=1.0 prior_strength=0.04 revision=1 learning_rate=0.17 num_steps=2" in markdown
    assert "attention=" not in next(line for line in markdown.splitlines() if line.startswith("- method ifr_release"))


@pytest.mark.slow
def test_an_unfinished_run_is_finished_alike(enter):
    workdir = enter("results/unfinished")
    assert evaluate(MORE["unfinished"]) == 0
    assert accuracies(workdir) == MORE["unfinished"]["accuracies"]


def test_an_unfinished_run_of_pyramids_first_recipe_asks_for_a_new_folder(enter, capsys):
    (part,) = (enter("later/results/2") / "parts").iterdir()
    content = json.loads(gzip.decompress(part.read_bytes()))
    content["results"].remove(next(row for row in content["results"] if row[1] == "pyramid"))
    part.write_bytes(gzip.compress(json.dumps(content).encode()))
    assert evaluate(LATER["results"]["2"]) == 2
    assert "another revision of pyramid, to which this one cannot add; choose a new" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["results/resnet", *(name for name in FINISHED if name.startswith("later"))])
def test_a_new_folder_gives_the_stored_accuracies_of_methods_that_have_the_same_revision(name, enter):
    shutil.rmtree(workdir := enter(name))
    assert evaluate(FINISHED[name]) == 0
    revised = dict.fromkeys(REVISED.get(name, ()))
    assert accuracies(workdir) | revised == FINISHED[name]["accuracies"] | revised


def test_a_new_report_of_an_old_run_names_no_folder(enter, tmp_path):
    workdir = enter("later/results/3").resolve()
    assert main(["report", str(workdir)]) == 0
    for file in (workdir / "report").iterdir():
        assert b"/data/example" not in file.read_bytes() and bytes(tmp_path) not in file.read_bytes()
    assert evaluate(FINISHED["later/results/3"]) == 0
    assert "/data/example" not in (workdir / "summary.json").read_text()


@pytest.mark.parametrize("name", ["predictions.csv", "episodes.csv"])
def test_an_old_runs_table_that_the_user_has_added_to_is_kept(name, enter, capsys):
    table = enter("later/results/5") / name
    table.write_text(text := table.read_text() + table.read_text().splitlines()[-1] + "\n")
    assert evaluate(FIFTH) == 2
    assert "--overwrite" in capsys.readouterr().err and table.read_text() == text


def test_a_report_with_no_receipts_is_replaced_unless_it_was_edited(enter):
    command, report = ["report", str(workdir := enter("results"))], workdir / "report"
    for _ in range(2):
        assert main(command) == 0
        (report / ".ifr-written").unlink()
    (report / "methods.tex").write_text(text := (report / "methods.tex").read_text().replace("Method", "Approach"))
    os.utime(report / "methods.tex", (later := (report / "settings.csv").stat().st_mtime + 1, later))
    assert main(command) == 2
    assert (report / "methods.tex").read_text() == text


def test_an_old_run_drops_the_users_name_and_its_claim_about_imagenet(enter, monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    (part,) = (enter("results") / "parts").iterdir()
    content = json.loads(gzip.decompress(part.read_bytes()).replace(b'"bars"', b'"alice/test"'))
    content["experiment"]["config"] |= {"datasets": ["/home/alice/test"], "backbone": "/home/alice/clip+best"}
    content["experiment"]["datasets"]["alice/test"]["warning"] = "The backbone was trained on all of ImageNet"
    part.write_bytes(gzip.compress(json.dumps(content).encode()))
    markdown = as_markdown(compose(merge(runs := read_runs("results")), None))
    assert "alice" not in markdown and "ImageNet" not in markdown and "clip+best" in markdown
    assert {result.dataset for result in runs[0].results} == set(name_sources(["/home/alice/test"])) == {"~/test"}
