"""A work folder: who may write to it, and the files of a finished one."""

import contextlib
import csv
import io
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ifr_jax.errors import InputError
from ifr_jax.evaluation.experiment import FORMAT, KEYS, Experiment
from ifr_jax.evaluation.kept_predictions import Prediction
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.writing import write_whole
from ifr_jax.storage import files
from ifr_jax.storage.descriptions import to_json
from ifr_jax.storage.locks import sole_writer
from ifr_jax.storage.paths import AnyPath, is_remote
from ifr_jax.text import as_text, csv_line

EPISODES, SUMMARY, PREDICTIONS = "episodes.csv", "summary.json", "predictions.csv"

_COLUMNS = ("dataset", "method", "episode", "num_classes", "num_support", "num_query", "accuracy")


def hold_workdir(folder: AnyPath | None) -> contextlib.AbstractContextManager[None]:
    """Keeps other commands out. The first process holds the lock for all of a run's, and a bucket has no locks."""
    if folder is None or is_remote(folder) or jax.process_index() != 0:
        return contextlib.nullcontext()
    return sole_writer(Path(folder))


def write_results(
    folder: AnyPath, episodes: Sequence[EpisodeResult], summary: Mapping[str, Any], predictions: Sequence[Prediction]
) -> None:
    """Writes the summary, the episodes and any predictions, each file whole or not at all."""
    if predictions:
        write_whole(folder / PREDICTIONS, _as_csv(Prediction._fields, predictions))
    write_whole(folder / SUMMARY, to_json(summary, indent=2))
    write_whole(folder / EPISODES, _as_csv(_COLUMNS, map(operator.attrgetter(*_COLUMNS), episodes)))


def _as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    return "".join(map(csv_line, [header, *rows])).encode(errors="backslashreplace")


def read_summary(folder: AnyPath) -> Experiment | None:
    """Returns the experiment in `summary.json`, or None if there is no such file or it is damaged."""
    try:
        summary = json.loads(files.read(folder / SUMMARY))
        summary = FORMAT.upgrade(summary, summary["format_version"], folder / SUMMARY)
        return {key: summary[key] for key in KEYS}
    except (FileNotFoundError, NotADirectoryError, UnicodeError, json.JSONDecodeError, KeyError, TypeError):
        return None


def read_episodes(path: AnyPath, experiment: Mapping[str, Any]) -> list[EpisodeResult]:
    """Reads the table of a folder that was copied without its parts."""
    config = experiment["config"]
    names = {as_text(name): name for name in (*experiment["datasets"], *config["methods"])}
    expected = len(experiment["datasets"]) * len(config["methods"]) * config["num_episodes"] * config["num_seeds"]
    remedy = "restore it, or run the same evaluation again"
    try:
        text = files.read(path).decode("utf-8-sig")
        header, *rows = filter(None, csv.reader(io.StringIO(text, newline="")))
        if tuple(header) != _COLUMNS or len(rows) != expected or not text.endswith("\n"):
            raise ValueError
        return [
            EpisodeResult(names[dataset], names[method], int(e), int(k), int(n), int(q), float(accuracy))
            for dataset, method, e, k, n, q, accuracy in rows
        ]
    except (ValueError, KeyError, csv.Error) as error:
        raise InputError(f"{path} was cut short or edited; {remedy}.") from error
