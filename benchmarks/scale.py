"""How the time and peak memory of `ifr evaluate` grow with episodes and with images.

The images are small and random, and the backbone is one layer, so that the evaluator's own costs show.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL import Image
from tabulate import tabulate

from ifr_jax import Preprocessing

_CLASSES = 100
_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class OneLayer(nnx.Module):
    """Gives maps of 2 x 2 x 512, whose moments are as large as ResNet-18's."""

    def __init__(self) -> None:
        self.preprocessing = Preprocessing(16, (0.5,) * 3, (0.5,) * 3, "bilinear")
        self.conv = nnx.Conv(3, 512, (8, 8), 8, rngs=nnx.Rngs(0))

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.conv(images)


def get_config() -> ConfigDict:
    """This file is also the config of the runs that it starts."""
    return ConfigDict({"backbone": OneLayer(), "methods": "ncc,ifr", "ifr": {"num_steps": 0}})


def write_images(folder: Path, count: int) -> None:
    rng = np.random.default_rng(count)
    for index in range(count):
        path = folder / str(index % _CLASSES) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(path)


def run_ifr(*arguments: str) -> tuple[float, float, float]:
    """Returns the seconds, CPU seconds and peak megabytes of a whole `ifr` process."""
    # A child's peak starts at its parent's, so a small process stands between.
    start, command = time.perf_counter(), [sys.executable, "-m", "ifr_jax", *arguments]
    cpu_seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", _WATCHER, *command]).split())
    return time.perf_counter() - start, cpu_seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(dataset: Path, episodes: int) -> tuple[float, float, float]:
    """Evaluates from empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"datasets": dataset, "num_episodes": episodes, "cache_dir": f"{scratch}/cache"}
        flags = (f"--config.{key}={value}" for key, value in keys.items())
        return run_ifr("evaluate", f"--config={__file__}", f"--workdir={scratch}/out", *flags)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for images in (10_000, 100_000):
            write_images(Path(scratch, str(images)), images)
        sizes = [(10_000, 600), (10_000, 6_000), (100_000, 600)]
        rows = [(images, episodes, *measure(Path(scratch, str(images)), episodes)) for images, episodes in sizes]
    headers = ("Images", "Episodes", "Time (s)", "CPU time (s)", "Peak memory (MB)")
    print(tabulate(rows, headers, tablefmt="pipe", floatfmt=",.0f", intfmt=","))


if __name__ == "__main__":
    main()
