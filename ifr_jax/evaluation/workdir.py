"""The files that an evaluation leaves: `episodes.csv` and `summary.json`."""

import csv
import io
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ifr_jax.core.errors import InputError
from ifr_jax.evaluation.results import EpisodeResult

FORMAT_VERSION = 1

_EPISODES, _SUMMARY = "episodes.csv", "summary.json"
_COLUMNS = ("dataset", "method", "episode", "num_classes", "num_support", "num_query", "accuracy")


def make_workdir(folder: Path, sources: Iterable[str]) -> None:
    """Makes the folder, and refuses one that cannot be written or would be read as part of a dataset."""
    for source in sources:
        if folder.resolve().parent.is_relative_to(Path(source).resolve()):
            raise InputError(f"Workdir {folder} is inside dataset {source} and would count as a class; choose another.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to workdir {folder} ({error.strerror}); choose another.") from error


def check_same_experiment(folder: Path, experiment: Mapping[str, Any]) -> None:
    """Refuses a folder that holds results of other settings, weights or images than these entries of a summary."""
    if not (folder / _SUMMARY).exists() and not (folder / _EPISODES).exists():
        return
    remedy = "choose another workdir, or remove this one"
    try:
        stored = _identity(json.loads((folder / _SUMMARY).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Workdir {folder} holds results that this version cannot read; {remedy}.") from error
    if changed := [key for key, value in _identity(as_json(experiment)).items() if stored.get(key) != value]:
        raise InputError(f"Workdir {folder} holds results with different {', '.join(changed)}; {remedy}.")


def _identity(summary: Mapping[str, Any]) -> dict[str, Any]:
    images = [dataset["sha256"] for dataset in summary["datasets"].values()]
    return {**summary["config"], "weights": summary["weights_sha256"], "images": images}


def write_results(folder: Path, episodes: Sequence[EpisodeResult], summary: Mapping[str, Any]) -> None:
    """Writes both files, each whole or not at all."""
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows([_as_text(getattr(episode, column)) for column in _COLUMNS] for episode in episodes)
    # The summary goes first, since it is what shows a later run whose results these are.
    _replace(folder / _SUMMARY, _json(summary))
    _replace(folder / _EPISODES, table.getvalue())


def as_json(value: Any) -> Any:
    """Returns the value as it reads back from a file: with lists for tuples, and Python's own numbers."""
    return json.loads(_json(value))


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, default=lambda scalar: scalar.item()) + "\n"


def _as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
