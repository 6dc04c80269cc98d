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
- `config` has every setting that decides the results. In it, `transductive` lists the methods that read the queries,
  and `searches` has each grid's points and choice.
- `weights_sha256`, `network`, `preprocessing` and `pooled` describe the backbone. The hash is the same in every file
  format. With given features all four are null, and each dataset has a `features_sha256`.
- `precision`, `versions` and `hardware` describe how the run was finished.
- `datasets` has each one's `description`, a hash of its class sizes and groups, its `meta_dataset` name if it is one of
  that benchmark's, and the `levels` of any images of more than 8 bits. It has a `warning` if the classes are ImageNet's
  and the backbone was trained on them, since that result is not few-shot.
- `results` has each dataset's `differences`, and its `accuracy` by method: `mean`, `ci95`, and any `paths` and
  `by_step`.
- `average` has the same over all datasets.

## predictions.csv

With `keep_predictions`, it has a line for each query of each episode and method, with the columns `dataset`, `method`,
`episode`, `image`, `label` and `prediction`. Asking a finished work folder for it runs the named methods again. All the
lines are held in memory as it is written.

## parts/

Those files are written when the run ends. Until then results go to `parts/*.json.gz`, which are merged into one at the
end. Each is gzipped JSON with `format_version`, the `experiment`, and `results` as rows under `columns`. These are the
columns of `episodes.csv`, then the method's `path`, a hash of the episode's `images`, and the `steps` at which it was
stopped early. `predictions` pairs a row's number with any predicted labels, in the order of `ifr_jax.episodes`.
"""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_ERRORS_IN_CI95 = 1.96  # Standard errors on each side of a mean.


class EpisodeResult(NamedTuple):
    """One method's accuracy, from 0 to 1, on one episode.

    Attributes:
        episode: With several seeds, each one's episodes are numbered on from the last one's.
        path: The method's, if it has several.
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


def finished_series(results: Mapping[tuple, EpisodeResult], experiment: Mapping[str, Any]) -> list[EpisodeResult]:
    """Returns the results of each method, and each of its earlier stops, that has every episode, in order."""
    config = experiment["config"]
    numbers, counts = range(config["num_episodes"] * config["num_seeds"]), collections.Counter(k[1:3] for k in results)
    finished = {series for series, count in counts.items() if count == len(experiment["datasets"]) * len(numbers)}
    series = [
        (name, steps) for name in config["methods"] if (name, None) in finished for steps in (None, *config["steps"])
    ]
    return [results[d, *one, n] for d in experiment["datasets"] for one in series if one in finished for n in numbers]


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
