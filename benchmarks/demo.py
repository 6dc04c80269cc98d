"""Times the demo's whole process in this checkout and in another, from empty caches and then from warm ones.

git worktree add ../released 19b2ac5
python -m benchmarks.demo --other ../released

Both run this checkout's `configs/demo.py`, so they have the same methods, episodes, backbone and image size.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from ifr_jax import load_backbone
from ifr_jax.runtime.devices import num_cores

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / "configs" / "demo.py"
CACHES = ("empty", "warm")


class Run(NamedTuple):
    """Seconds on the clock and of all processors, and each method's accuracy."""

    wall: float
    processor: float
    accuracies: dict[str, float]


def processor_seconds() -> float:
    """Returns the user and system time of the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def run_demo(checkout: Path, cache: Path, workdir: Path) -> Run:
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(checkout), "IFR_JAX_CACHE": str(cache)}
    command = [sys.executable, "-m", "ifr_jax", "evaluate", f"--config={CONFIG}", f"--workdir={workdir}"]

    start, used = time.perf_counter(), processor_seconds()
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)
    wall, processor = time.perf_counter() - start, processor_seconds() - used
    if done.returncode:
        sys.exit(f"The demo failed in {checkout}:\n{done.stderr}")
    return Run(wall, processor, read_accuracies(workdir))


def read_accuracies(workdir: Path) -> dict[str, float]:
    with (workdir / "episodes.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    methods = dict.fromkeys(row["method"] for row in rows)
    return {name: statistics.fmean(float(row["accuracy"]) for row in rows if row["method"] == name) for name in methods}


def run_twice(checkout: Path) -> dict[str, Run]:
    """Returns a run with each of `CACHES`. The second has its own work folder, so it adapts every episode again."""
    with tempfile.TemporaryDirectory() as folder:
        return {caches: run_demo(checkout, Path(folder, "cache"), Path(folder, caches)) for caches in CACHES}


def print_times(theirs: list[dict[str, Run]], ours: list[dict[str, Run]]) -> None:
    rows = []
    for caches in CACHES:
        for clock in ("wall", "processor"):
            other, own = (statistics.median(getattr(runs[caches], clock) for runs in side) for side in (theirs, ours))
            rows.append((caches, clock, other, own, own / other))
    headers = ("Caches", "Time", "Other (s)", "This (s)", "This / other")
    print(tabulate(rows, headers, tablefmt="pipe", floatfmt=("", "", ".1f", ".1f", ".2f")))


def print_accuracies(theirs: Run, ours: Run) -> None:
    rows = [(method, 100 * theirs.accuracies[method], 100 * own) for method, own in ours.accuracies.items()]
    print(tabulate(rows, ("Method", "Other (%)", "This (%)"), tablefmt="pipe", floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--other", type=Path, required=True, help="the folder of the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=1, help="the checkouts take turns, and medians are printed")
    flags = parser.parse_args()
    if not (flags.other / "ifr_jax" / "__main__.py").is_file():  # Python would quietly run the installed package.
        parser.error(f"{flags.other} is no checkout of ifr_jax")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")

    load_backbone()  # So that neither side is timed while the weights download.
    theirs, ours = [], []
    for _ in range(flags.rounds):
        theirs.append(run_twice(flags.other.resolve()))
        ours.append(run_twice(ROOT))
    print(f"The demo on {num_cores()} CPU cores, against {flags.other}.\n")
    print_times(theirs, ours)
    print()
    print_accuracies(theirs[0]["empty"], ours[0]["empty"])


if __name__ == "__main__":
    main()
