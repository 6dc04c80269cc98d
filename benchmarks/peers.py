"""`Classifier` against what users would pick instead, on the same tasks: `python -m benchmarks.peers DATA`.

A task has 5 labelled images of every class of a domain. Each contender runs in a new process, reads the images from
their files, and has no stored features or compiled programs. Its weights must have been downloaded before. Those
processes import this module before their clocks start, so it imports nothing slow at its top.
"""

import argparse
import functools
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ifr_jax

TEST_DOMAINS = ("clothing", "blood_cells", "colon_histology", "pacs_cartoon", "seedlings")
NETWORKS = {"fast": "ResNet-18 (`fast`)", "accurate": "DINOv2-small (`accurate`)", "best": "SigLIP (`best`)"}
OURS, LINEAR = "`Classifier`", "PyTorch features, `LogisticRegression`"
FINE_TUNING = {"late": "PyTorch, last two stages fine-tuned", "whole": "PyTorch, whole network fine-tuned"}
PROTOCOL, MAX_QUERIES = "allway5shot", 15

_HEADERS = ("Network", "Contender", "Accuracy (%)", "Against Classifier")
_SPEED_HEADERS = ("First fit (s)", "New domain (s)", "Same domain (s)", "Images a second")
_KEY = """\
Intervals are 95%, by Student's t over the tasks of each domain. "Against Classifier" is the paired difference on the
same network. "First fit" is a new process's first task, with imports, loading the weights and compiling. The other
fits keep the loaded network: "New domain" is the mean over each later domain's first task, which may compile for its
number of classes, and "Same domain" the mean over the remaining tasks. Images a second are from files to labels, on
those remaining tasks. `Classifier` runs ResNet-18 at 168 pixels, its default; every other row is at 224."""

Predict = Callable[[Sequence[str]], np.ndarray]
Fit = Callable[[Sequence[str], Sequence[int]], Predict]


class Contender(NamedTuple):
    """`network` is a short name, whose weights are at a revision of a repository. Only fine-tuning has a `recipe`."""

    name: str
    network: str
    repository: str
    revision: str
    recipe: str | None = None


class Task(NamedTuple):
    support: list[str]
    support_labels: list[int]
    query: list[str]
    query_labels: list[int]


class Outcome(NamedTuple):
    """Each field is [domains, tasks]."""

    accuracy: np.ndarray
    num_queries: np.ndarray
    fit_seconds: np.ndarray
    predict_seconds: np.ndarray


def draw_tasks(folder: Path, count: int, queries: int, seed: int) -> list[Task]:
    """Returns the evaluator's episodes, with only the first few queries of each class."""
    tasks = []
    for episode in ifr_jax.episodes(folder, PROTOCOL, num_episodes=count, seed=seed):
        labels = episode.query_labels
        kept = [place for place, label in enumerate(labels) if labels[:place].count(label) < queries]
        query, query_labels = [episode.query[place] for place in kept], [labels[place] for place in kept]
        tasks.append(Task(episode.support, episode.support_labels, query, query_labels))
    return tasks


def list_contenders(networks: Sequence[str], recipes: Sequence[str]) -> Iterator[Contender]:
    """Yields `Classifier` on each network, followed by its peers."""
    from ifr_jax.backbones.hub import PINNED_REVISIONS, SHORT_NAMES

    for network in networks:
        weights = (network, SHORT_NAMES[network], PINNED_REVISIONS[SHORT_NAMES[network]])
        yield Contender(OURS, *weights)
        yield Contender(LINEAR, *weights)
        if network == "fast":
            yield from (Contender(FINE_TUNING[recipe], *weights, recipe) for recipe in recipes)


def load(contender: Contender) -> Fit:
    """Imports the contender's framework, and loads its weights."""
    if contender.name == OURS:
        backbone = ifr_jax.load_backbone(contender.network)
        return lambda paths, labels: ifr_jax.Classifier(backbone=backbone).fit(paths, labels).predict

    from benchmarks import peer_baseline

    network = peer_baseline.load_network(contender.network, contender.repository, contender.revision)
    if contender.recipe is None:
        return functools.partial(peer_baseline.fit_linear, network)
    return functools.partial(peer_baseline.fine_tune, peer_baseline.RECIPES[contender.recipe], network)


def measure(contender: Contender, domains: Sequence[Sequence[Task]]) -> Outcome:
    """Runs every task. It is meant for a process of its own, whose environment it changes."""
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    load_once = functools.cache(load)

    def run(task: Task) -> tuple[float, int, float, float]:
        with tempfile.TemporaryDirectory() as empty:
            os.environ["IFR_JAX_CACHE"] = empty
            start = time.perf_counter()
            predict = load_once(contender)(task.support, task.support_labels)
            fitted = time.perf_counter()
            accuracy = np.mean(predict(task.query) == np.array(task.query_labels))
            return float(accuracy), len(task.query), fitted - start, time.perf_counter() - fitted

    figures = np.array([[run(task) for task in tasks] for tasks in domains])
    return Outcome(*np.moveaxis(figures, -1, 0))


def with_interval(shares: np.ndarray, sign: str = "") -> str:
    """Returns the mean of [domains, tasks] in points, with a 95% interval for other tasks of the same domains."""
    import scipy.stats

    num_domains, num_tasks = shares.shape
    error = math.sqrt(shares.var(axis=1, ddof=1).mean() / shares.size)
    half_width = scipy.stats.t.ppf(0.975, num_domains * (num_tasks - 1)) * error
    return f"{100 * shares.mean():{sign}.1f} ± {100 * half_width:.1f}"


def speeds(outcome: Outcome) -> list[str]:
    """Returns the cells under `_SPEED_HEADERS`."""
    seconds = outcome.fit_seconds
    fits = [f"{part.mean():.1f}" if part.size else "" for part in (seconds[0, :1], seconds[1:, 0], seconds[:, 1:])]
    return [*fits, f"{outcome.num_queries[:, 1:].sum() / outcome.predict_seconds[:, 1:].sum():.1f}"]


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(names: Sequence[str]) -> None:
    print()
    print_row(names)
    print_row(["---"] * 2 + ["--:"] * (len(names) - 2))


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA", help="holds a folder of class folders for each domain")
    parser.add_argument("--domains", nargs="+", default=TEST_DOMAINS, help="by default, the five test domains")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--fine-tune", nargs="*", choices=FINE_TUNING, default=["late"], help="which recipes (late)")
    parser.add_argument("--tasks", type=int, default=2, help="of each domain (%(default)s)")
    parser.add_argument("--queries", type=int, default=5, help=f"of each class, up to {MAX_QUERIES} (%(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if flags.tasks < 2:
        parser.error("an interval needs 2 tasks or more")
    if not 1 <= flags.queries <= MAX_QUERIES:
        parser.error(f"--queries must be from 1 to {MAX_QUERIES}")
    return flags


def main() -> None:
    flags = parse_flags()
    domains = [draw_tasks(flags.data / name, flags.tasks, flags.queries, flags.seed) for name in flags.domains]
    tasks = [task for own in domains for task in own]
    num_support, num_queries = np.mean([len(task.support) for task in tasks]), sum(len(task.query) for task in tasks)
    print(f"{len(tasks)} tasks, with {num_support:.0f} labelled images on average and {num_queries} queries in all.")

    print_header([*_HEADERS, *_SPEED_HEADERS])
    accuracies = {}
    for contender in list_contenders(flags.networks, flags.fine_tune):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcome = process.submit(measure, contender, domains).result()
        title = NETWORKS[contender.network]
        accuracies[title, contender.name] = outcome.accuracy
        difference = "" if contender.name == OURS else with_interval(outcome.accuracy - accuracies[title, OURS], "+")
        print_row([title, contender.name, with_interval(outcome.accuracy), difference, *speeds(outcome)])
    print(f"\n{_KEY}\n\nAccuracy (%) by domain:")

    print_header([*_HEADERS[:2], *flags.domains])
    for names, accuracy in accuracies.items():
        print_row([*names, *(f"{100 * mean:.1f}" for mean in accuracy.mean(axis=1))])


if __name__ == "__main__":
    main()
