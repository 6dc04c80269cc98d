"""Tells the files that earlier releases wrote, which have no receipts, from a user's own of the same names."""

import collections
import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Read = Callable[[str], str]
"""Returns the text of a folder's file by its name, or raises an `OSError`."""

_EPISODE_COLUMNS = ["dataset", "method", "episode", "num_classes", "num_support", "num_query", "accuracy"]
_PREDICTION_COLUMNS = ["dataset", "method", "episode", "image", "label", "prediction"]
_REPORT_STARTS = {
    "report.md": b"## 1. ",
    "report.tex": b"\\documentclass{article}\n\\usepackage[T1]{fontenc}\n\\usepackage[margin=2cm]{geometry}\n",
    "methods.tex": b"\\begin{table}\n\\centering\n\\caption{Accuracy (\\%) with 95\\% intervals over ",
    "report.html": b'<!doctype html>\n<html lang="en">\n',
    "report.csv": b"section,backbone,protocol,table,row,",
    "settings.csv": b"section,setting,value\n1,protocol,",
}
_SECONDS_TO_WRITE = 60
_MISREAD = (OSError, ValueError, LookupError, TypeError, AttributeError, csv.Error)


def is_run_file(name: str, read: Read) -> bool:
    """Tells whether a work folder's summary, table or config has just the rows or the keys that a run gave it."""
    try:
        if name == "evaluate.json":
            config = json.loads(read(name))
            return config.keys() - {"pooling"} == {"format_version", "backbone", "methods", config["methods"]}
        summary = json.loads(read("summary.json"))
        if name == "summary.json":
            return {"format_version", "config", "results"} <= summary.keys()
        config, episodes = summary["config"], _rows(read("episodes.csv"), _EPISODE_COLUMNS)
        if name == "episodes.csv":
            per_method = len(summary["datasets"]) * config["num_episodes"] * config["num_seeds"]
            return len(episodes) == per_method * len(config["methods"])
        counts = collections.Counter(tuple(row[:3]) for row in _rows(read(name), _PREDICTION_COLUMNS))
        methods = {method for _, method, _ in counts}
        return bool(counts) and counts == {tuple(row[:3]): int(row[5]) for row in episodes if row[1] in methods}
    except _MISREAD:
        return False


def is_report_file(path: Path) -> bool:
    """Tells whether a file starts as a report's did, and was last changed just before `settings.csv`, the last one."""

    def starts_right(name: str) -> bool:
        return path.with_name(name).read_bytes().startswith(_REPORT_STARTS[name])

    def changed(name: str) -> float:
        return path.with_name(name).stat().st_mtime

    try:
        if path.name in _REPORT_STARTS:
            is_of_report = starts_right(path.name)
        else:
            is_of_report = f"({path.stem}.png)".encode() in path.with_name("report.md").read_bytes()
        before_last = changed("settings.csv") - changed(path.name)
        all_at_once = changed("settings.csv") - changed("report.csv") <= _SECONDS_TO_WRITE
        return is_of_report and starts_right("settings.csv") and all_at_once and 0 <= before_last <= _SECONDS_TO_WRITE
    except OSError:
        return False


def is_features_file(notes: Any) -> bool:
    """Tells from its notes whether a file of `ifr embed` is from before receipts, when they had no hash of weights."""
    try:
        return "weights_sha256" not in json.loads(notes.item())["settings"]
    except _MISREAD:
        return False


def _rows(text: str, columns: list[str]) -> list[list[str]]:
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    if header != columns or any(len(row) != len(columns) for row in rows):
        raise ValueError("These are other columns.")
    return rows
