"""Reads and writes the files of a work folder, on a disk or in a bucket. The docstring of `results.py` has their form.

While a run goes on, its results are stored as parts: small files that are written once, since a bucket cannot append to
a file and hosts cannot share one. Gzip's checksum shows a part that was cut short.
"""

import contextlib
import csv
import dataclasses
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ifr_jax.errors import InputError
from ifr_jax.evaluation.experiment import KEYS, Experiment, complete_experiment, differences
from ifr_jax.evaluation.results import EpisodeResult, Prediction
from ifr_jax.legacy.outputs import is_run_file
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath, Location, as_path, is_remote
from ifr_jax.storage.folders import sole_writer
from ifr_jax.storage.formats import Format, to_json
from ifr_jax.storage.outputs import FOLDER_RECEIPTS, Writer
from ifr_jax.text import as_text, csv_line

FORMAT = Format("results", 5, "Give the --workdir of `ifr evaluate`.")
"""Of a whole work folder. What is translated from one version to the next is its experiment."""

PARTS = "parts"

_EPISODES, _SUMMARY, _PREDICTIONS = "episodes.csv", "summary.json", "predictions.csv"
_PART = re.compile(r"\d+-\d+-\d{6,}\.json\.gz")
_COLUMNS = EpisodeResult._fields[:7]  # Up to the accuracy.

_log = logging.getLogger(__name__)


class Run(NamedTuple):
    """What one work folder holds, finished or not."""

    folder: str
    name: str
    experiment: Experiment
    results: list[EpisodeResult]


class Part(NamedTuple):
    """Some results, with their experiment, what `describe_code` gave for it, and any predicted labels by key."""

    experiment: Experiment
    code: Mapping[str, Any]
    results: list[EpisodeResult]
    predictions: Mapping[tuple, np.ndarray]


def hold_workdir(folder: AnyPath | None) -> contextlib.AbstractContextManager[None]:
    """Locks the folder against other commands. Process 0 holds the lock for all, and a bucket has no locks."""
    if folder is None or is_remote(folder) or jax.process_index() != 0:
        return contextlib.nullcontext()
    return sole_writer(Path(folder))


def workdir_writer(folder: AnyPath, overwrite: bool = False) -> Writer:
    """Returns the writer of a work folder's files. In one that has no receipts, it knows them by their content."""

    def is_ours(path: AnyPath) -> bool:
        return is_run_file(path.name, lambda name: files.read(folder / name).decode())

    if files.is_file(folder / FOLDER_RECEIPTS):
        return Writer.in_folder(folder, overwrite)
    return Writer.in_folder(folder, overwrite, is_ours)


def results_writer(folder: AnyPath, overwrite: bool, has_predictions: bool) -> Writer:
    """Returns the writer of a run's final files, or refuses a folder in which they would replace a user's file."""
    writer = workdir_writer(folder, overwrite)
    writer.check(*(folder / name for name in (_SUMMARY, _EPISODES, *[_PREDICTIONS] * has_predictions)))
    return writer


def write_results(
    folder: AnyPath,
    overwrite: bool,
    episodes: Sequence[EpisodeResult],
    summary: Mapping[str, Any],
    predictions: Sequence[Prediction],
) -> None:
    """Writes the final files of a run, each whole or not at all."""

    def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
        return "".join(map(csv_line, [header, *rows])).encode(errors="backslashreplace")

    # The tables vouch for each other where there are no receipts, so all are checked before any is replaced.
    writer = dataclasses.replace(results_writer(folder, overwrite, bool(predictions)), overwrite=True)
    if predictions:
        writer.write(folder / _PREDICTIONS, as_csv(Prediction._fields, predictions))
    writer.write(folder / _SUMMARY, to_json(summary, indent=2))
    writer.write(folder / _EPISODES, as_csv(_COLUMNS, (episode[: len(_COLUMNS)] for episode in episodes)))


def part_path(folder: AnyPath, attempt: int, process: int, number: int) -> AnyPath:
    """Returns the path of a process's part of this number. `attempt` is the time at which the command began."""
    return folder / PARTS / f"{attempt}-{process}-{number:06}.json.gz"


def write_part(path: AnyPath, part: Part) -> None:
    """Stores a part, with the predictions of its own results only."""
    keys = [result.key for result in part.results]
    content = {
        "format_version": FORMAT.version,
        "experiment": part.experiment,
        "code": part.code,
        "columns": EpisodeResult._fields,
        "results": part.results,
        "predictions": [[row, part.predictions[key]] for row, key in enumerate(keys) if key in part.predictions],
    }
    Writer().write(path, gzip.compress(to_json(content), compresslevel=6))


def remove_leftovers(folder: AnyPath, merged_parts: Iterable[AnyPath]) -> None:
    """Removes the parts that have been merged, and those that a killed command was writing."""
    with files.explaining_failure(folder):
        for path in merged_parts:
            files.remove(path)
        for name in files.list_names(folder / PARTS):
            if name.startswith(files.PARTIAL_START) and name.endswith(files.PARTIAL):
                files.remove(folder / PARTS / name)


def read_runs(location: Location) -> list[Run]:
    """Returns the run in a work folder, or else those in its subfolders."""
    folder = as_path(location)
    with files.explaining_failure(location):
        if files.kind(folder) != "directory":
            raise InputError(f"{location} is not a folder. {FORMAT.remedy}")
        if run := _read_run(folder):
            return [run]
        children = [folder / name for name, is_folder in sorted(files.list_names(folder).items()) if is_folder]
        if runs := [run for child in children if (run := _read_run(child))]:
            return runs
    raise InputError(f"{location} holds no results that can be read. {FORMAT.remedy}")


def read_parts(folder: AnyPath, known: Container[AnyPath] = ()) -> dict[AnyPath, Part | None]:
    """Returns what `read_part` gives for every part but the known ones, oldest first."""

    def list_parts() -> list[AnyPath]:
        names = files.list_names(folder / PARTS) if files.kind(folder / PARTS) == "directory" else {}
        return [folder / PARTS / name for name in sorted(names) if _PART.fullmatch(name)]

    paths = list_parts()
    try:
        return {path: read_part(path) for path in paths if path not in known}
    except FileNotFoundError:
        if list_parts() == paths:
            raise
        return read_parts(folder, known)  # The run has just finished, and merged its parts.


def read_part(path: AnyPath) -> Part | None:
    """Returns the part, or None if it is damaged."""
    try:
        content = json.loads(gzip.decompress(files.read(path)))
        experiment = FORMAT.upgrade(content.get("experiment"), content["format_version"], path)
        rows = [EpisodeResult(**dict(zip(content["columns"], row, strict=True))) for row in content["results"]]
        names = dict(zip(content["experiment"]["datasets"], experiment["datasets"], strict=True))  # As upgraded.
        rows = [row._replace(dataset=names[row.dataset]) for row in rows]
        predictions = {rows[row].key: np.array(labels, np.int32) for row, labels in content.get("predictions", ())}
        return Part({key: experiment[key] for key in KEYS}, content.get("code", {}), rows, predictions)
    except (EOFError, gzip.BadGzipFile, zlib.error, json.JSONDecodeError, AttributeError, KeyError, TypeError):
        _log.warning("%s is damaged, so its results count as not yet computed.", path)
        return None


def read_summary(folder: AnyPath) -> Experiment | None:
    """Returns the experiment in `summary.json`, or None if there is no such file or it is damaged."""
    try:
        summary = json.loads(files.read(folder / _SUMMARY))
        summary = FORMAT.upgrade(summary, summary["format_version"], folder / _SUMMARY)
        return {key: summary[key] for key in KEYS}
    except (FileNotFoundError, NotADirectoryError, UnicodeError, json.JSONDecodeError, KeyError, TypeError):
        return None


def _read_run(folder: AnyPath) -> Run | None:
    if parts := [part for part in read_parts(folder).values() if part]:
        filled = [part for part in parts if part.results]
        experiment = complete_experiment((filled or parts)[-1].experiment)
        if any(differences(experiment, complete_experiment(part.experiment)) for part in filled):
            raise InputError(f"{folder} holds results of two experiments; run each in a workdir of its own.")
        results = {result.key: result for part in filled for result in part.results}
        return Run(str(folder), folder.name, experiment, list(results.values()))
    if (summarised := read_summary(folder)) and files.kind(folder / _EPISODES):
        results_in_table = _read_episodes(folder / _EPISODES, summarised)
        return Run(str(folder), folder.name, complete_experiment(summarised), results_in_table)
    return None


def _read_episodes(path: AnyPath, experiment: Experiment) -> list[EpisodeResult]:
    """Reads `episodes.csv`, for a folder that was copied without its parts."""
    config = experiment["config"]
    names = {as_text(name): name for name in (*experiment["datasets"], *config["methods"])}
    expected = len(experiment["datasets"]) * len(config["methods"]) * config["num_episodes"] * config["num_seeds"]
    try:
        text = files.read(path).decode("utf-8-sig")
        header, *rows = filter(None, csv.reader(io.StringIO(text, newline="")))
        if tuple(header) != _COLUMNS or len(rows) != expected or not text.endswith("\n"):
            raise ValueError
        names = dict(zip(dict.fromkeys(row[0] for row in rows), experiment["datasets"], strict=True)) | names
        return [
            EpisodeResult(names[dataset], names[method], int(e), int(k), int(n), int(q), float(accuracy))
            for dataset, method, e, k, n, q, accuracy in rows
        ]
    except (ValueError, KeyError, csv.Error) as error:
        raise InputError(f"{path} was cut short or edited; restore it, or evaluate again with --overwrite.") from error
