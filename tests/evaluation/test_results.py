"""Scores, and the files that hold them."""

import csv
import json

import numpy as np
import pytest

from ifr_jax.evaluation.results import EpisodeResult, summarise
from ifr_jax.methods import NCC, URL
from tests.samples import write_classes


def test_intervals_and_paired_differences():
    scores = {("a", "x"): [0.2, 0.6], ("a", "y"): [0.3, 0.7], ("b", "x"): [0.5, 0.5], ("b", "y"): [0.5, 0.9]}
    results = [EpisodeResult(*key, i, 5, 5, 5, s, None) for key in scores for i, s in enumerate(scores[key])]
    summary, width = summarise(results), 1.96 * 0.2 / 2**0.5
    assert summary["results"]["a"]["accuracy"]["x"] == pytest.approx({"mean": 0.4, "ci95": width})
    pair = {"method": "y", "baseline": "x"}
    assert summary["results"]["a"]["differences"] == [pytest.approx({**pair, "mean": 0.1, "ci95": 0})]
    assert summary["average"]["differences"] == [pytest.approx({**pair, "mean": 0.15, "ci95": width / 2})]


def test_results_are_written_with_their_settings(run, shapes, tmp_path):
    formula = write_classes(tmp_path / "=1+1", dict.fromkeys("abc", 3))
    per_dataset = {"=1+1": {"url": URL(learning_rate=np.float32(0.25), num_steps=2)}}
    options = {"datasets": [shapes, formula], "per_dataset": per_dataset, "workdir": tmp_path / "out"}
    evaluation = run({"ncc": NCC(), "url": URL(num_steps=2)}, **options)

    header, *rows = csv.reader((tmp_path / "out" / "episodes.csv").read_text().splitlines())
    assert header == ["dataset", "method", "episode", "num_classes", "num_support", "num_query", "accuracy"]
    assert rows[5] == ["shapes", "url", "1", "3", "6", "12", str(evaluation.episodes[5].accuracy)]
    assert (len(rows), rows[-1][0]) == (16, "'=1+1")
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary == evaluation.summary
    assert (summary["format_version"], summary["precision"], summary["config"]["image_size"]) == (5, "highest", 16)
    assert summary["config"]["methods"]["url"] == {"method": "url", "revision": 1, "learning_rate": 1.0, "num_steps": 2}
    assert summary["config"]["per_dataset"]["=1+1"]["url"]["learning_rate"] == 0.25
    assert summary["results"]["shapes"]["accuracy"]["ncc"]["mean"] == np.mean([float(row[6]) for row in rows[:4]])


def test_kept_predictions_quote_a_name_at_which_a_spreadsheet_may_split(run, tmp_path):
    names = ["a\r=1", "b\t=1", "c;=1"]
    folder = write_classes(tmp_path / "odd", dict.fromkeys(names, 2))
    run("ncc", folder, protocol="allway1shot", num_episodes=1, keep_predictions=True, workdir=tmp_path / "out")
    with (tmp_path / "out" / "predictions.csv").open(newline="", encoding="utf-8") as file:
        assert sorted(row["label"] for row in csv.DictReader(file)) == names
        file.seek(0)
        text = file.read()
    assert all(f',"{name}",' in text for name in names)
