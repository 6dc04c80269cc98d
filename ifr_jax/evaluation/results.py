"""Episode accuracies, with their means, intervals and paired differences, and the files that hold them.

A score is the mean of the episodes' accuracies. Its 95% interval is 1.96 s / sqrt(n), where s is their standard
deviation with divisor n, as in Meta-Dataset. A paired difference has the same interval over the episodes' differences.
An interval reflects only the draw of episodes from these images, and means little for a few episodes. The average over
datasets is the plain mean of their scores.

## episodes.csv

It is UTF-8, with the columns `dataset`, `method`, `episode`, `num_classes`, `num_support`, `num_query` and `accuracy`,
which is from 0 to 1. With several seeds, episode e has the seed `seed + e // num_episodes`. A name that a spreadsheet
would run as a formula gets a leading apostrophe.

## summary.json

- `format_version` is that of the whole folder.
- `config` has every setting that decides the results, but of an absolute path only the last part. In it, each
  method has its `revision`, `transductive` lists the methods that read the queries, and `searches` has each grid's
  points and choice.
- `weights_sha256`, `network`, `preprocessing` and `pooled` describe the backbone. The hash is the same in every file
  format. With given features all four are null, and each dataset has a `features_sha256`.
- `precision`, `versions` and `hardware` describe how the run was finished.
- `datasets` has each one's `description`, a hash of its class sizes and groups, its `meta_dataset` name if it is one of
  that benchmark's, and the `levels` of any images of more than 8 bits. It has a `warning` if the classes are ImageNet's
  and the backbone was or may have been trained on them, since that result is not few-shot.
- `results` has each dataset's `differences`, and its `accuracy` by method: `mean`, `ci95`, and any `paths` and
  `by_step`.
- `average` has the same over all datasets.

## predictions.csv

With `keep_predictions`, it has a line for each query of each episode and method, with the columns `dataset`, `method`,
`episode`, `image`, `label` and `prediction`. An image is named from its dataset's folder. Asking a finished work folder
for it runs the named methods again. All the lines are held in memory as it is written.

## parts/

Those files are written when the run ends. Until then results go to `parts/*.json.gz`, which are merged into one at the
end. Each is gzipped JSON with `format_version`, the `experiment`, and `results` as rows under `columns`. These are the
columns of `episodes.csv`, then the method's `path`, a hash of the episode's `images`, and the `steps` at which it was
stopped early. `predictions` pairs a row's number with any predicted labels, in the order of `ifr_jax.episodes`.
`code` has hashes of the programs of your own methods, by which an edit is noticed.
"""

import collections
import itertools
import logging
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from ifr_jax.data.sampler import BALANCED
from ifr_jax.evaluation.schedule import NamedEpisode

_TRANSDUCTIVE_MARK = "*"
TRANSDUCTIVE_NOTE = f"{_TRANSDUCTIVE_MARK} Transductive: it also reads the episode's queries, without their labels."
NAMES_NOTE = "Every method is helped by the classes' names."
DIVERGED = "diverged"
"""The `path` of an episode on which a point of a grid gave logits that are not finite. Its accuracy counts as 0."""

_ERRORS_IN_CI95 = 1.96  # Standard errors on each side of a mean.
_MAX_METHODS_ACROSS = 4  # More methods than this go down the page, and each is compared only with the first.

_log = logging.getLogger(__name__)


class EpisodeResult(NamedTuple):
    """One method's accuracy, from 0 to 1, on one episode.

    Attributes:
        episode: Its number in the run, which counts on through the seeds.
        path: Which computation ran, for a method that has several.
        images: A hash of the episode's images and labels.
        steps: Where adaptation was stopped, if not after the method's own number of steps.
    """

    dataset: str
    method: str
    episode: int
    num_classes: int
    num_support: int
    num_query: int
    accuracy: float
    path: str | None = None
    images: str | None = None
    steps: int | None = None

    @property
    def key(self) -> tuple[str, str, int | None, int]:
        """Which result this is, within its experiment."""
        return self.dataset, self.method, self.steps, self.episode


class Prediction(NamedTuple):
    """What one method said of one query. The last two are names of classes."""

    dataset: str
    method: str
    episode: int
    image: str
    label: str
    prediction: str


def summarise(results: Sequence[EpisodeResult]) -> dict[str, Any]:
    """Returns the `results` (by dataset) and `average` entries of a summary.

    Every method must have the same episodes of a dataset, in the same order.
    """
    accuracies: dict[str, dict[str, list[float]]] = {}
    stopped: dict[tuple[str, str, int], list[float]] = collections.defaultdict(list)
    paths: dict[tuple[str, str], collections.Counter] = collections.defaultdict(collections.Counter)
    for result in results:
        if result.steps is not None:
            stopped[result.dataset, result.method, result.steps].append(result.accuracy)
            continue
        accuracies.setdefault(result.dataset, {}).setdefault(result.method, []).append(result.accuracy)
        if result.path is not None:
            paths[result.dataset, result.method][result.path] += 1

    by_dataset = {dataset: _compare([methods]) for dataset, methods in accuracies.items()}
    for (dataset, method), counts in paths.items():
        by_dataset[dataset]["accuracy"][method]["paths"] = dict(counts)
    for (dataset, method, steps), sample in stopped.items():
        by_dataset[dataset]["accuracy"][method].setdefault("by_step", {})[steps] = estimate([np.array(sample)])
    return {"results": by_dataset, "average": _compare(list(accuracies.values()))}


def estimate(samples: Sequence[np.ndarray]) -> dict[str, Any]:
    """Returns the plain mean of independent samples' means, and half the width of its 95% interval.

    For one sample of n that is 1.96 s / sqrt(n), with n as the divisor in s, as Meta-Dataset reports it.
    """
    error = math.sqrt(sum(sample.var() / len(sample) for sample in samples)) / len(samples)
    return {"mean": float(np.mean([sample.mean() for sample in samples])), "ci95": _ERRORS_IN_CI95 * error}


def _compare(datasets: Sequence[Mapping[str, Sequence[float]]]) -> dict[str, Any]:
    """Returns scores and paired differences, averaged over datasets. Each dataset has its accuracies by method."""
    methods = list(datasets[0])
    return {
        "accuracy": {method: estimate([np.array(d[method]) for d in datasets]) for method in methods},
        "differences": [
            {
                "method": method,
                "baseline": baseline,
                **estimate([np.subtract(d[method], d[baseline]) for d in datasets]),
            }
            for baseline, method in itertools.combinations(methods, 2)
        ],
    }


def list_predictions(
    results: Sequence[EpisodeResult], kept: Mapping[tuple, np.ndarray], episodes: Mapping[str, Sequence[NamedEpisode]]
) -> list[Prediction]:
    """Returns the rows of `predictions.csv`, given the predicted labels by a result's key, and episodes by dataset."""
    if lacking := {result.method for result in results if result.key not in kept}:
        _log.warning(
            "No predictions were kept of %s; to have them, run those with keep_predictions.", ", ".join(sorted(lacking))
        )
    rows = []
    for result in (result for result in results if result.method not in lacking):
        episode, place = episodes[result.dataset][result.episode], (result.dataset, result.method, result.episode)
        for image, label, predicted in zip(episode.query, episode.query_labels, kept[result.key].tolist(), strict=True):
            rows.append(Prediction(*place, image, episode.classes[label], episode.classes[predicted]))
    return rows


def format_summary(summary: Mapping[str, Any]) -> str:
    """Returns the tables of accuracies and paired differences, then how each dataset was read and run."""
    config, rows = summary["config"], list(summary["results"].items())
    if len(rows) > 1:
        rows.append(("average", summary["average"]))
    methods = list(summary["average"]["accuracy"])
    transductive = config["transductive"]
    marked = {name: format_method(name, transductive) for name in methods}
    are_many = len(methods) > _MAX_METHODS_ACROSS
    shown = slice(len(methods) - 1 if are_many else None)
    pairs = [
        f"{marked[pair['method']]} - {marked[pair['baseline']]}" for pair in summary["average"]["differences"][shown]
    ]
    seeds = f" for each of {config['num_seeds']} seeds" if config["num_seeds"] > 1 else ""

    blocks = [
        f"Accuracy (%) with 95% intervals: {config['num_episodes']} {format_episodes(config)}{seeds}, "
        f"{format_backbone(config)}",
        _format_results(
            list(marked.values()),
            [[name, *(_format_cell(row["accuracy"][m]) for m in methods)] for name, row in rows],
            are_many,
        ),
    ]
    if pairs:
        cells = [[name, *(_format_cell(d, "+") for d in row["differences"][shown])] for name, row in rows]
        blocks += ["Paired differences (points), on the same episodes", _format_results(pairs, cells, are_many)]

    notes = [TRANSDUCTIVE_NOTE] if transductive else []
    notes += [NAMES_NOTE] if config["names"] else []
    notes += [format_search(*item) for item in config["searches"].items()]
    for dataset, row in summary["results"].items():
        notes.append(f"{dataset}: {summary['datasets'][dataset]['description']}")
        if warning := summary["datasets"][dataset]["warning"]:
            notes.append(f"  Warning: {warning}")
        for method, entry in row["accuracy"].items():
            if "paths" in entry:
                counts = ", ".join(f"{path} ({count} episodes)" for path, count in entry["paths"].items())
                notes.append(f"  {method} path: {counts}")
    return "\n\n".join([*blocks, "\n".join(notes)])


def format_method(name: str, transductive: Container[str]) -> str:
    """Marks a method that is among the transductive ones."""
    return name + _TRANSDUCTIVE_MARK if name in transductive else name


def format_episodes(config: Mapping[str, Any]) -> str:
    """Says what kind of episodes a run has."""
    queries = config["queries"]
    return f"{config['protocol']} episodes" + ("" if queries == BALANCED else f" with {queries} queries")


def format_search(method: str, search: Mapping[str, Any]) -> str:
    """Says what a grid chose."""
    chosen, count = format_values(search["chosen"]), len(search["points"])
    diverged = sum(point.get(DIVERGED, False) for point in search["points"])
    left_out = f", of which {diverged} diverged" if diverged else ""
    return f"{method}: {chosen} was the best of {count} on {', '.join(search['validation'])} (validation){left_out}."


def format_values(values: Mapping[str, Any]) -> str:
    """Writes settings as `learning_rate=0.1 num_steps=20`."""
    return " ".join(f"{k}={','.join(map(str, v)) if isinstance(v, list | tuple) else v}" for k, v in values.items())


def format_backbone(config: Mapping[str, Any]) -> str:
    """Says where a run's features came from. Given ones have no image size."""
    return config["backbone"] + (f" at {config['image_size']} px" if config["image_size"] else "")


def format_estimate(mean: float, ci95: float | None, sign: str = "", decimals: int = 2) -> str:
    """Writes fractions as percentages, such as `61.20 ± 0.85`. `sign` is that of a format specification."""
    text = f"{100 * mean:{sign}.{decimals}f}"
    return text if ci95 is None else f"{text} ± {100 * ci95:.{decimals}f}"


def format_grid(grid: Sequence[Sequence[str]], style: str = "simple") -> str:
    """Lays out a header and its rows in one of `tabulate`'s styles, with names to the left and figures to the right."""
    header, *rows = grid
    alignment = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(rows, header, style, disable_numparse=True, colalign=alignment)


def _format_cell(estimate: Mapping[str, float], sign: str = "") -> str:
    return format_estimate(estimate["mean"], estimate["ci95"], sign)


def _format_results(columns: Sequence[str], rows: Sequence[Sequence[str]], transposed: bool) -> str:
    grid = [["method" if transposed else "dataset", *columns], *rows]
    return format_grid(list(zip(*grid, strict=True)) if transposed else grid)
