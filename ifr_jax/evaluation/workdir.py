"""A work folder's files, `episodes.csv` and `summary.json`; and reading a folder back, finished or not."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from ifr_jax.core.errors import InputError
from ifr_jax.core.text import as_text
from ifr_jax.evaluation import parts
from ifr_jax.evaluation.files import to_json, write_whole
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.features.execution import PRECISION
from ifr_jax.storage.paths import Location, as_path

EPISODES, SUMMARY = "episodes.csv", "summary.json"

_COLUMNS = ("dataset", "method", "episode", "num_classes", "num_support", "num_query", "accuracy")
_EXPERIMENT = ("config", "weights_sha256", "preprocessing", "datasets")


class Run(NamedTuple):
    """What one work folder holds. `experiment` is the part of a summary that is known before any result."""

    folder: str
    name: str
    experiment: dict[str, Any]
    results: list[EpisodeResult]


def write_results(folder: epath.Path, episodes: Sequence[EpisodeResult], summary: Mapping[str, Any]) -> None:
    """Writes both files, each whole or not at all."""
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows([as_text(getattr(episode, column)) for column in _COLUMNS] for episode in episodes)
    write_whole(folder / SUMMARY, to_json(summary, indent=2))
    write_whole(folder / EPISODES, table.getvalue().encode(errors="backslashreplace"))


def precision_of(experiment: Mapping[str, Any]) -> str:
    """Returns the precision of the features. A config that names none had the highest."""
    return experiment["config"].get("precision", PRECISION)


def differences(experiment: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Names what keeps two experiments from being the same one. Where the files lie is not among it."""

    def identity(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **entries["config"],
            "precision": precision_of(entries),
            "backbone": entries["weights_sha256"],
            "preprocessing": entries["preprocessing"],
            "datasets": {name: dataset["classes_sha256"] for name, dataset in entries["datasets"].items()},
            "trained_on": None,  # It only sorts the results into seen and unseen.
        }

    theirs = identity(other)
    return [key for key, value in identity(experiment).items() if theirs.get(key) != value]


def read_summary(folder: epath.Path) -> dict[str, Any] | None:
    """Returns the experiment in `summary.json`, or None if there is no such file or it is damaged."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        parts.check_version(summary, folder / SUMMARY)
        return {key: summary[key] for key in _EXPERIMENT}
    except (FileNotFoundError, NotADirectoryError, UnicodeError, json.JSONDecodeError, KeyError, TypeError):
        return None


def distinct(found: Iterable[parts.Part]) -> list[EpisodeResult]:
    """Returns the parts' results, each once."""
    return list({result.key: result for part in found for result in part.results}.values())


def read_runs(location: Location) -> list[Run]:
    """Returns the run in a work folder, or else those in its subfolders."""
    folder = as_path(location)
    if not folder.is_dir():
        raise InputError(f"{location} is not a folder; give the --workdir of `ifr evaluate`.")
    if run := _read_run(folder):
        return [run]
    if runs := [run for child in sorted(folder.iterdir()) if child.is_dir() and (run := _read_run(child))]:
        return runs
    raise InputError(f"{location} holds no results that can be read; give the --workdir of `ifr evaluate`.")


def _read_run(folder: epath.Path) -> Run | None:
    if found := [part for part in parts.read_parts(folder).values() if part]:
        experiment = ([part for part in found if part.results] or found)[-1].experiment
        if any(part.results and differences(experiment, part.experiment) for part in found):
            raise InputError(f"{folder} holds results of two experiments; run each in a workdir of its own.")
        return Run(str(folder), folder.name, experiment, distinct(found))
    if (summarised := read_summary(folder)) and (folder / EPISODES).exists():
        return Run(str(folder), folder.name, summarised, _read_episodes(folder / EPISODES, summarised))
    return None


def _read_episodes(path: epath.Path, experiment: Mapping[str, Any]) -> list[EpisodeResult]:
    """Reads the table of a folder that was copied without its parts."""
    config = experiment["config"]
    names = {as_text(name): name for name in (*experiment["datasets"], *config["methods"])}
    expected = len(experiment["datasets"]) * len(config["methods"]) * config["num_episodes"] * config["num_seeds"]
    remedy = "restore it, or run the same evaluation again"
    try:
        text = path.read_bytes().decode("utf-8-sig")
        header, *rows = filter(None, csv.reader(io.StringIO(text, newline="")))
        if tuple(header) != _COLUMNS or len(rows) != expected or not text.endswith("\n"):
            raise ValueError
        return [
            EpisodeResult(names[dataset], names[method], int(e), int(k), int(n), int(q), float(accuracy))
            for dataset, method, e, k, n, q, accuracy in rows
        ]
    except (ValueError, KeyError, csv.Error) as error:
        raise InputError(f"{path} was cut short or edited; {remedy}.") from error
