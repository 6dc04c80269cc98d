"""Choosing hyperparameters on validation data."""

import itertools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from ifr_jax import evaluate
from ifr_jax.data.sources.feature_files import NOTES, Notes
from ifr_jax.evaluation.scoring import Program
from ifr_jax.methods import NCC, URL
from ifr_jax.methods.registry import METHODS
from ifr_jax.reporting.report import write_report
from tests.samples import write_classes


@pytest.fixture
def others(tmp_path):
    return write_classes(tmp_path / "others", dict.fromkeys("abcd", 8), seed=1)


def test_a_grid_is_chosen_on_validation_data_and_then_tested(run, others, tmp_path, calls):
    grid = {"url": {"learning_rate": [0.01, 2.5, 40.0], "num_steps": [1, 3]}}
    evaluation = run("ncc,url", grid=grid, validation=others, workdir=tmp_path / "out")
    search = evaluation.summary["config"]["searches"]["url"]
    tried = {str(number): URL(**point["values"]) for number, point in enumerate(search["points"])}
    means = [entry["mean"] for entry in run(tried, others).summary["average"]["accuracy"].values()]
    assert [point["mean"] for point in search["points"]] == means and len(means) == 6 and len(set(means)) > 1
    assert URL(**search["chosen"]) == list(tried.values())[means.index(max(means))]
    assert evaluation.episodes == run({"ncc": METHODS["ncc"](), "url": URL(**search["chosen"])}).episodes
    assert "was the best of 6 on others" in str(evaluation)

    calls.clear()
    assert run("ncc,url", grid=grid, validation=others, workdir=tmp_path / "out") == evaluation
    assert not calls
    assert "was the best of 6 on others" in str(run("simpleshot", workdir=tmp_path / "out"))
    assert "was the best of 6 on others" in write_report([tmp_path / "out"])


def test_a_point_that_diverges_is_never_chosen(run, others, tmp_path):
    class Fragile(NCC):
        scale: float = 1.0

        def _predict(self, learned, features):
            return jnp.sqrt(self.scale - 1) * super()._predict(learned, features)

    options = {"methods": {"mine": Fragile()}, "validation": others}
    for _ in range(2):  # The second time, the points' results are the stored ones.
        evaluation = run(grid={"mine": {"scale": [0.5, 2.0]}}, workdir=tmp_path / "out", **options)
        search = evaluation.summary["config"]["searches"]["mine"]
        assert search["chosen"] == {"scale": 2.0} and [point["diverged"] for point in search["points"]] == [True, False]
        assert "of which 1 diverged" in str(evaluation)
    with pytest.raises(ValueError, match="Every point in the grid of mine diverged"):
        run(grid={"mine": {"scale": [0.25, 0.5]}}, **options)


def test_a_point_that_diverges_on_one_episode_loses_to_a_worse_one(run, others, monkeypatch):
    def fragile(self, method, *rest):
        scores = original(self, method, *rest)
        if method.learning_rate != 1:
            return scores._replace(num_correct=0 * scores.num_correct)
        return scores._replace(is_finite=scores.is_finite & (next(count) > 0))

    original, count = Program.run, itertools.count()
    monkeypatch.setattr(Program, "run", fragile)
    evaluation = run("url", grid={"url": {"learning_rate": [1.0, 2.0]}}, validation=others)
    search = evaluation.summary["config"]["searches"]["url"]
    assert search["points"][0]["mean"] > search["points"][1]["mean"] and search["chosen"] == {"learning_rate": 2.0}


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
