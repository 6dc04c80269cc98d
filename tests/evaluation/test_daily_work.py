"""Adding to a work folder, grids, and the tables of a paper."""

import json
import shutil

import numpy as np
import pytest

from ifr_jax import evaluate
from ifr_jax.cli.config import load_config
from ifr_jax.cli.evaluate import evaluation_arguments
from ifr_jax.cli.main import main
from ifr_jax.data.sources.feature_files import NOTES, Notes
from ifr_jax.evaluation import runner
from ifr_jax.methods import TIM, URL, FewTURE
from ifr_jax.methods.registry import METHODS
from ifr_jax.reporting.documents import report
from tests.samples import untraced, write_classes

RATES = [0.01 * 2**power for power in range(16)]


@pytest.fixture
def calls(monkeypatch):
    """The methods of each call of a compiled program."""
    made, original = [], runner.Program.run
    monkeypatch.setattr(runner.Program, "run", lambda self, *rest: made.append(self._methods) or original(self, *rest))
    return made


@pytest.fixture
def others(tmp_path):
    return write_classes(tmp_path / "others", dict.fromkeys("abcd", 8), seed=1)


def kinds(calls):
    return {type(method).__name__ for methods in calls for method in methods}


@pytest.mark.parametrize("named", ["simpleshot", "ncc,url,simpleshot", "simpleshot,ncc"])
def test_a_method_is_added_to_a_work_folder(run, tmp_path, calls, named):
    run("ncc,url,simpleshot", steps=1, workdir=tmp_path / "whole")
    run("ncc,url", steps=1, workdir=tmp_path / "out")
    calls.clear()
    run(named, steps=1, workdir=tmp_path / "out")
    assert kinds(calls) == {"SimpleShot"}
    for name in ("episodes.csv", "summary.json"):
        assert (tmp_path / "out" / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert "simpleshot - url" in report([tmp_path / "out"])
    with pytest.raises(ValueError, match="different methods"):
        run({"url": URL(learning_rate=0.5)}, steps=1, workdir=tmp_path / "out")


def test_an_unfinished_method_is_kept_for_later(run, tmp_path, calls, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        original = runner.Program.run
        patch.setattr("ifr_jax.evaluation.runner.num_threads", lambda: 1)
        patch.setattr(runner.Program, "run", lambda *given: original(*given) if len(calls) < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("url", workdir=tmp_path / "out")
    assert list(run("ncc", workdir=tmp_path / "out").summary["config"]["methods"]) == ["ncc"]
    assert "url are unfinished" in caplog.text
    calls.clear()
    assert list(run("url", workdir=tmp_path / "out").summary["config"]["methods"]) == ["url", "ncc"]
    assert len(calls) == 2


def test_results_without_their_parts_are_not_overwritten(run, tmp_path):
    run("ncc", workdir=tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / "parts")
    with pytest.raises(ValueError, match="results of ncc would be overwritten"):
        run("url", workdir=tmp_path / "out")


def test_predictions_can_be_asked_for_later_and_then_stay(run, tmp_path, calls, caplog):
    before = run("ncc,url", workdir=tmp_path / "out")
    assert not before.predictions and not (tmp_path / "out" / "predictions.csv").exists()
    after = run("ncc", keep_predictions=True, workdir=tmp_path / "out")
    assert after.episodes == before.episodes and {row.method for row in after.predictions} == {"ncc"}
    assert "No predictions were kept of url" in caplog.text
    assert run("ncc", workdir=tmp_path / "out").predictions == after.predictions
    calls.clear()
    assert run("ncc", keep_predictions=True, workdir=tmp_path / "out").predictions == after.predictions
    assert not calls


@pytest.mark.parametrize(("method", "together"), [(URL(num_steps=3), 16), (FewTURE(num_steps=2), 1)])
def test_sixteen_rates_compile_once_and_give_what_each_gives_alone(run, calls, monkeypatch, method, together):
    method, compiled = untraced(method), []
    monkeypatch.setattr(runner, "Program", lambda *given: compiled.append(1) or runner.Program(*given))
    methods = {str(rate): method.replace(learning_rate=rate) for rate in RATES}
    episodes = run(methods).episodes
    assert len(compiled) == 1 and set(map(len, calls)) == {together}
    for name in (str(RATES[0]), str(RATES[9])):
        assert [episode for episode in episodes if episode.method == name] == run({name: methods[name]}).episodes
    assert len({episode.accuracy for episode in episodes if episode.episode == 0}) > 1


def test_a_grid_is_chosen_on_validation_data_and_then_tested(run, others, tmp_path, calls):
    grid = {"url": {"learning_rate": RATES[::4], "num_steps": [1, 5]}}
    evaluation = run("ncc,url", grid=grid, validation=others, workdir=tmp_path / "out")
    search = evaluation.summary["config"]["searches"]["url"]
    tried = {str(number): URL(**point["values"]) for number, point in enumerate(search["points"])}
    means = [entry["mean"] for entry in run(tried, others).summary["average"]["accuracy"].values()]
    assert [point["mean"] for point in search["points"]] == means and len(means) == 8 and len(set(means)) > 1
    assert URL(**search["chosen"]) == list(tried.values())[means.index(max(means))]
    assert evaluation.episodes == run({"ncc": METHODS["ncc"](), "url": URL(**search["chosen"])}).episodes
    assert "was the best of 8 on others" in str(evaluation)

    calls.clear()
    assert run("ncc,url", grid=grid, validation=others, workdir=tmp_path / "out") == evaluation
    assert not calls
    assert "was the best of 8 on others" in str(run("simpleshot", workdir=tmp_path / "out"))
    assert "was the best of 8 on others" in report([tmp_path / "out"])


def test_a_grid_takes_the_valid_split_by_default(run, tmp_path):
    for seed, split in enumerate(("val", "test")):
        write_classes(tmp_path / "split" / split, {f"{split}{k}": 5 + seed for k in range(3)}, seed)
    run("url", tmp_path / "split", grid={"url": {"learning_rate": [0.1, 1]}}, workdir=tmp_path / "out")
    summary = json.loads((tmp_path / "out/validation/summary.json").read_text())
    assert summary["datasets"]["split"]["description"].startswith("15 images")


def test_a_grid_is_never_chosen_on_the_test_images(run, shapes, tmp_path):
    for first in shutil.copytree(shapes, tmp_path / "some").glob("*/[01].png"):
        first.unlink()
    for validation in ((), shapes, tmp_path / "some"):
        with pytest.raises(ValueError, match="that are also tested"):
            run("url", grid={"url": {"learning_rate": [0.1]}}, validation=validation)


def test_a_grid_is_chosen_on_the_features_that_are_tested(shapes, tmp_path):
    for seed, name in enumerate(("a", "b")):
        features, notes = np.random.default_rng(seed).random((20, 4)), Notes({"backbone": name}).as_array()
        np.savez(tmp_path / f"{name}.npz", features=features, labels=np.arange(20) % 2, **{NOTES: notes})
    for validation, message in ((tmp_path / "b.npz", "differ in their backbone"), (shapes, "both be images")):
        with pytest.raises(ValueError, match=message):
            evaluate(tmp_path / "a.npz", "url", grid={"url": {"num_steps": [1]}}, validation=validation)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"tim": {"learning_rate": [1]}}, "Unknown method in the grid: 'tim'"),
        ({"url": {"learning_rat": [1]}}, "Did you mean 'learning_rate'"),
        ({"url": {"learning_rate": 1}}, "needs a list of values"),
        ({"url": {"learning_rate": []}}, "needs a list of values"),
        ({"url": {"learning_rate": [-1]}}, "at least 0"),
        ({"url": {"learning_rate": range(40), "num_steps": range(40)}}, "1,600 points"),
        ({}, "give a grid"),
    ],
)
def test_a_bad_grid_is_refused(run, others, grid, message):
    with pytest.raises(ValueError, match=message):
        run("url", grid=grid, validation=others)


def arguments_of(*flags):
    return evaluation_arguments(load_config("default", [f"--config.{flag}" for flag in flags])[""])


def test_flags_give_a_grid_its_fields_types():
    grid = arguments_of("grid.url.learning_rate=1,0.1", "grid.url.num_steps=5")["grid"]
    assert repr(grid) == "{'url': {'learning_rate': [1.0, 0.1], 'num_steps': [5]}}"


def test_a_variant_keeps_a_name_that_a_method_has_since_taken():
    arguments = arguments_of("methods=probe", "variants.probe.method=url", "per_dataset.a.probe.learning_rate=2")
    assert (arguments["methods"], arguments["per_dataset"]) == ({"probe": URL()}, {"a": {"probe": URL(2.0)}})


def test_tables_mark_transductive_methods_and_keep_kinds_of_queries_apart(run, tmp_path):
    for shots, queries in ((2, "balanced"), (1, "balanced"), (1, "half")):
        options = {"protocol": f"3way{shots}shot", "queries": queries}
        evaluation = run({"t_m": TIM(num_steps=1), "url": URL()}, **options, workdir=tmp_path / f"out/{queries}{shots}")
    assert "t_m*" in str(evaluation) and "* Transductive" in str(evaluation) and "half queries" in str(evaluation)
    markdown = report([tmp_path / "out"])
    assert markdown.count("## 3.") == 1 and r"t_m\* - url" in markdown

    balanced, half = (tmp_path / "out/report/methods.tex").read_text().split(r"\begin{table}")[1:]
    assert r"\multicolumn{2}{c}{shapes}" in balanced and r"Method & 1-shot & 2-shot \\" in balanced
    cells = [evaluation.summary["average"]["accuracy"][name] for name in ("url", "t_m")]
    url, tim = (f"{100 * cell['mean']:.1f} ± {100 * cell['ci95']:.1f}" for cell in cells)
    assert f"url & {url} \\\\\n\\midrule\nt\\_m{{*}} & {tim} \\\\" in half


@pytest.mark.parametrize("command", [[], ["evaluate"], ["fit"]])
def test_help_lists_the_methods_and_protocols(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert f"Methods: {', '.join(sorted(METHODS))}." in text
    assert ("allway5shot" in text and "dirichlet" in text) == (command != ["fit"])
