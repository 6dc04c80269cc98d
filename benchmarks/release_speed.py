"""Times `ifr_release` against PyTorch, side by side on the CPU: `python -m benchmarks.release_speed`."""

import argparse
import os
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import torch
from tabulate import tabulate

from benchmarks.baseline import fit_release
from benchmarks.speed.episode import Episode, channels_last
from benchmarks.speed.heads import compiled
from benchmarks.timing import Row, timed
from ifr_jax.data.sources.benchmarks import DIGITS
from ifr_jax.methods import IFRRelease
from ifr_jax.runtime.devices import num_cores

WAYS = 10
NUM_STEPS = IFRRelease().num_steps


class Case(NamedTuple):
    """A size of episode. PyTorch takes only `baseline_steps`, which all cost the same; we take every step."""

    shots: int
    attentions: tuple[str, ...]
    baseline_steps: int
    repeats: int


CASES = {
    50: Case(shots=5, attentions=("auto", "dense"), baseline_steps=NUM_STEPS, repeats=3),
    360: Case(shots=36, attentions=("linear",), baseline_steps=2, repeats=1),
}


def run_baseline(episode: Episode, num_steps: int) -> tuple[np.ndarray, float]:
    """Returns PyTorch's logits after some steps, and the seconds in which it would take them all and predict."""
    predict, fitting = timed(lambda: fit_release(episode.maps, episode.targets, episode.views, num_steps))
    logits, predicting = timed(lambda: predict(episode.query))
    return logits.numpy(), fitting * NUM_STEPS / num_steps + predicting


def compare(dataset: str, case: Case) -> Iterator[Row]:
    episode = Episode.fixed(dataset, WAYS, case.shots)
    support, query = episode.support(IFRRelease()), channels_last(episode.query)
    programs = [compiled(IFRRelease(attention=attention), support, query)[0] for attention in case.attentions]
    fit_release(episode.maps[:1], episode.targets[:1], episode.views[:1], 1)  # The first step imports modules.

    rounds = [[run_baseline(episode, case.baseline_steps), *map(timed, programs)] for _ in range(case.repeats)]
    expected, *logits = (result for result, _ in rounds[-1])
    theirs, *ours = (statistics.median(time for _, time in runs) for runs in zip(*rounds, strict=True))
    for attention, found, time in zip(case.attentions, logits, ours, strict=True):
        if case.baseline_steps == NUM_STEPS:
            note = f"Logits within {np.abs(found - expected).max():.0e}"
        else:
            note = f"PyTorch's from {case.baseline_steps} steps"
        yield Row(f"`{attention}`, {len(episode.labels)} images", theirs, time, note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default=DIGITS, help="needs 10 classes of more than 50 images")
    parser.add_argument("--images", type=int, nargs="+", choices=CASES, default=list(CASES))
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    table = []
    for size in flags.images:
        for row in compare(flags.dataset, CASES[size]):
            print(row, f"with a load average of {os.getloadavg()[0]:.1f}", file=sys.stderr)
            table.append((row.work, row.baseline, row.ours, row.baseline / row.ours, row.note))
    print(f"{flags.dataset} on {num_cores()} CPU cores, JAX {jax.__version__}, PyTorch {torch.__version__}.\n")
    headers = ("Fit and predict", "PyTorch (s)", "ifr_jax (s)", "Ratio", "")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", ".3g", ".3g", ".1f", "")))


if __name__ == "__main__":
    main()
