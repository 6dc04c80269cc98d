"""A work folder: who may write to it, and the files of a finished one.

Writing results, to a disk or a bucket.

Results as they come: files under `parts/` that are written once, and each say whose results they hold.

A bucket cannot append to a file, and hosts cannot share one. Gzip's checksum shows a part that was cut short.

Reads work folders back, finished or not.
"""

import contextlib
import csv
import gzip
import io
import json
import logging
import operator
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ifr_jax.errors import InputError
from ifr_jax.evaluation.experiment import FORMAT, KEYS, Experiment, complete_experiment, differences
from ifr_jax.evaluation.results import EpisodeResult, Prediction
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath, Location, as_path, is_remote
from ifr_jax.storage.folders import sole_writer
from ifr_jax.storage.formats import to_json
from ifr_jax.text import as_text, csv_line


def write_whole(path: AnyPath, content: bytes) -> None:
    """Writes a file that appears whole or not at all, and makes its folder."""
    try:
        files.write(path, content)
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({files.cause(error)}). Results stored so far are kept; "
            "free some space or check the permissions, and run the same command again."
        ) from error


FOLDER, _SUFFIX = "parts", ".json.gz"

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """Some results, the entries of a summary that describe their experiment, and any predicted labels by key."""

    experiment: Experiment
    results: list[EpisodeResult]
    predictions: dict[tuple, np.ndarray]


def part_path(workdir: AnyPath, name: str) -> AnyPath:
    """Returns where the part of this name is kept."""
    return workdir / FOLDER / (name + _SUFFIX)


def write_part(
    path: AnyPath,
    experiment: Mapping[str, Any],
    results: Sequence[EpisodeResult],
    predictions: Mapping[tuple, np.ndarray],
) -> None:
    """Stores results under a path from `part_path`."""
    content = {
        "format_version": FORMAT.version,
        "experiment": experiment,
        "columns": EpisodeResult._fields,
        "results": results,
        "predictions": [[row, predictions[one.key]] for row, one in enumerate(results) if one.key in predictions],
    }
    write_whole(path, gzip.compress(to_json(content), compresslevel=6))


def read_part(path: AnyPath) -> Part | None:
    """Returns the part, or None if it is damaged."""
    try:
        content = json.loads(gzip.decompress(files.read(path)))
        experiment = FORMAT.upgrade(content.get("experiment"), content["format_version"], path)
        rows = [EpisodeResult(**dict(zip(content["columns"], row, strict=True))) for row in content["results"]]
        predictions = {rows[row].key: np.array(labels, np.int32) for row, labels in content.get("predictions", ())}
        return Part(experiment, rows, predictions)
    except (EOFError, gzip.BadGzipFile, zlib.error, json.JSONDecodeError, AttributeError, KeyError, TypeError):
        _log.warning("%s is damaged, so its results count as not yet computed.", path)
        return None


def read_parts(workdir: AnyPath, known: Container[AnyPath] = ()) -> dict[AnyPath, Part | None]:
    """Returns every part but the known ones, oldest first."""

    def list_parts() -> list[AnyPath]:
        names = files.list_names(workdir / FOLDER) if files.kind(workdir / FOLDER) == "directory" else {}
        return [workdir / FOLDER / name for name in sorted(names) if name.endswith(_SUFFIX) and name[0] != "."]

    paths = list_parts()
    try:
        return {path: read_part(path) for path in paths if path not in known}
    except FileNotFoundError:
        if list_parts() == paths:
            raise
        return read_parts(workdir, known)  # The run has just finished, and merged its parts.


def distinct_results(parts: Iterable[Part]) -> list[EpisodeResult]:
    """Returns the parts' results, each once."""
    return list({result.key: result for part in parts for result in part.results}.values())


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


class Run(NamedTuple):
    """What one work folder holds. Its experiment is described as this release would describe it."""

    folder: str
    name: str
    experiment: Experiment
    results: list[EpisodeResult]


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


def _read_run(folder: AnyPath) -> Run | None:
    if parts := [part for part in read_parts(folder).values() if part]:
        filled = [part for part in parts if part.results]
        experiment = complete_experiment((filled or parts)[-1].experiment)
        if any(differences(experiment, complete_experiment(part.experiment)) for part in filled):
            raise InputError(f"{folder} holds results of two experiments; run each in a workdir of its own.")
        return Run(str(folder), folder.name, experiment, distinct_results(filled))
    if (summarised := read_summary(folder)) and files.kind(folder / EPISODES):
        results = read_episodes(folder / EPISODES, summarised)
        return Run(str(folder), folder.name, complete_experiment(summarised), results)
    return None
