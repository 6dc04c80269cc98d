"""Times ifr_jax against PyTorch, side by side in one run on the CPU: `make benchmark`."""

import argparse
import functools
import sys

import jax
import torch
from tabulate import tabulate

from benchmarks.speed import embedding, heads, transductive, tuning, whole
from benchmarks.speed.episode import Episode
from benchmarks.timing import medians
from ifr_jax.data.sources.benchmarks import DIGITS
from ifr_jax.runtime.devices import num_cores

PARTS = ("embedding", "heads", "dense", "release", "tsa", "transductive", "finetune", "whole")


def peaks(size: int = 2048) -> list[float]:
    """Returns the GFLOP/s of a large float32 matrix product in PyTorch and in JAX."""
    theirs = torch.rand(size, size)
    ours = jax.device_put(theirs.numpy())
    return [2e-9 * size**3 / time for time in medians(lambda: theirs @ theirs, lambda: ours @ ours, repeats=15)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default=DIGITS, help="needs 10 classes of more than 50 images")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    episode = functools.cache(functools.partial(Episode.fixed, flags.dataset))
    peak, table = peaks(), []
    parts = {
        "embedding": embedding.rows,
        "heads": lambda: [
            *heads.shortcut(episode(10, 10)),
            *(r for n in (10, 36) for r in heads.linear(episode(10, n))),
        ],
        "dense": lambda: [*heads.dense_step(episode(10, 10), 5, 3), *heads.dense_step(episode(10, 36), 2, 1)],
        "release": lambda: heads.release(episode(10, 10)),
        "tsa": lambda: heads.tsa(episode(5, 5)),
        "transductive": lambda: transductive.rows(flags.dataset, peak[1]),
        "finetune": lambda: tuning.rows(episode(5, 5)),
        "whole": lambda: whole.rows(flags.dataset),
    }
    for part in flags.only:
        for row in parts[part]():
            print(row, file=sys.stderr)
            table.append((row.work, row.baseline, row.ours, row.baseline / row.ours, row.note))
    print(f"{flags.dataset} on {num_cores()} CPU cores, JAX {jax.__version__}, PyTorch {torch.__version__}.")
    print(f"A large matrix product reaches {peak[0]:.0f} GFLOP/s in PyTorch and {peak[1]:.0f} in JAX.\n")
    headers = ("Work", "Baseline (s)", "ifr_jax (s)", "Ratio", "")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", ".3g", ".3g", ",.2f", "")))


if __name__ == "__main__":
    main()
