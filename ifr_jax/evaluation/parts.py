"""Results as they come: files under `parts/` that are written once, and each say whose results they hold.

A bucket cannot append to a file, and hosts cannot share one. Gzip's checksum shows a part that was cut short.
"""

import gzip
import json
import logging
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.evaluation.experiment import FORMAT, Experiment
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.writing import write_whole
from ifr_jax.storage import files
from ifr_jax.storage.descriptions import to_json
from ifr_jax.storage.paths import AnyPath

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
