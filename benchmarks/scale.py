"""How the time and peak memory of `ifr evaluate` grow with episodes and with images.

The images are small and random, and the backbone is one layer, so that the evaluator's own costs show.
"""

import os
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


def measure(dataset: Path, episodes: int) -> tuple[float, float, float]:
    """Returns the seconds, CPU seconds and peak megabytes of a whole process, from empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"datasets": dataset, "num_episodes": episodes, "cache_dir": f"{scratch}/cache"}
        flags = [f"--config={__file__}", f"--workdir={scratch}/out", *(f"--config.{k}={v}" for k, v in keys.items())]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "ifr_jax", "evaluate", *flags], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The evaluation failed.")
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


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
