"""Times this checkout beside another commit, each in its own process, and compares their results.

python -m benchmarks.host COMMIT DATA/cifar100 DATA/omniglot
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.host.worker import PREPROCESSING
from benchmarks.synthetic import write_dataset

ROOT = Path(__file__).parents[2]
PARTS = ("warm", "host", "images", "whole")
HEADS = ("ncc", "url", "ifr", "pyramid", "fewture")


def measure(checkout: Path, scratch: Path, *arguments: str) -> Any:
    environment = {"PYTHONPATH": str(checkout), "IFR_JAX_CACHE": str(scratch / f"cache of {checkout.name}")}
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def print_row(work: str, theirs: float, ours: float, note: str = "") -> None:
    print(f"| {work} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.3g} | {note} |", flush=True)


def compare(other: Path, scratch: Path, datasets: list[str], parts: list[str]) -> None:
    def both(*arguments: str) -> list[Any]:
        return [measure(checkout, scratch, *arguments) for checkout in (other, ROOT)]

    print("| Work | Theirs (s) | Ours (s) | Ratio | |\n|---|--:|--:|--:|---|")
    if "warm" in parts:
        print_row("One more warm `ncc` episode", *both("one_more", datasets[0], "ncc"))
    for method in HEADS if "host" in parts else ():
        seconds = measure(ROOT, scratch, "without_programs", datasets[0], method)
        print(f"| The host's part of one more `{method}` episode | | {seconds:.3g} | | |", flush=True)
    if "images" in parts:
        write_dataset(scratch / "photos", num_classes=10, per_class=100)
        for style in PREPROCESSING:
            theirs, ours = both("preparing", str(scratch / "photos"), style)
            print_row(f"A new 500 x 375 JPEG, with {style} preprocessing", theirs["cold"], ours["cold"])
        write_dataset(scratch / "icons", num_classes=10, per_class=500, size=(32, 32))
        theirs, ours = both("preparing", str(scratch / "icons"), "URL's")
        print_row("A new 32 x 32 JPEG, with URL's preprocessing", theirs["cold"], ours["cold"])
        print_row("The same once it is in the cache", theirs["warm"], ours["warm"])
        left = measure(ROOT, scratch, "beside_workers", str(scratch / "icons"), "URL's")["cold"]
        print(f"| What workers leave to the main process of a new one | | {left:.3g} | | |", flush=True)
    for dataset in datasets if "whole" in parts else ():
        theirs, ours = both("whole", dataset)
        gaps = np.abs(np.subtract(theirs["correct"], ours["correct"]))
        note = f"{np.count_nonzero(gaps)} of {len(gaps)} results differ, by at most {gaps.max()} queries"
        print_row(f"Four methods on {Path(dataset).name}, from empty caches", theirs["seconds"], ours["seconds"], note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("datasets", nargs="+", help="single episodes are timed on the first")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, "other")
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, other], check=True)
        subprocess.run(["git", "-C", other, "checkout", "--quiet", "--detach", flags.commit], check=True)
        compare(other, Path(folder), flags.datasets, flags.parts)


if __name__ == "__main__":
    main()
