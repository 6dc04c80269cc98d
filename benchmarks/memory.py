"""The peak memory of whole processes: `python -m benchmarks.memory NAME`."""

import argparse
import resource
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

from benchmarks import run_one_of
from benchmarks.timing import run_ifr
from ifr_jax import Preprocessing, Support
from ifr_jax.methods import IFR, FewTURE


def peak_gigabytes() -> float:
    """Returns the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def dense_ifr(parser: argparse.ArgumentParser) -> None:
    """The peak memory of one 50-way episode of dense IFR."""
    parser.add_argument("size", type=int, help="of the support, up to 500")
    size = parser.parse_args().size
    maps, views, query = np.random.default_rng(0).random((3, 500, 6, 6, 512), np.float32)
    method = IFR(attention="dense", num_steps=2)  # Every step reuses the first one's buffers.
    state = method.fit(Support(maps[:size], np.arange(size) % 50, num_classes=50, views=views[None, :size]))
    method.predict(state, query).block_until_ready()
    peak = peak_gigabytes()
    print(f"A dense episode of {size} support images and 500 queries peaks at {peak:.2f} GB, whole process.")


def fewture(parser: argparse.ArgumentParser) -> None:
    """The peak memory of one 50-way 10-shot episode of FewTURE, at the size of ViT-S/16."""
    rng, method = np.random.default_rng(0), FewTURE()
    maps, query = (rng.standard_normal((size, 14, 14, 384), np.float32) for size in (500, 75))
    start = time.perf_counter()
    logits = method.predict(method.fit(Support(maps, np.arange(500) % 50, num_classes=50)), query)
    assert np.isfinite(logits).all()
    print(
        f"An episode of 500 support images and 75 queries peaks at {peak_gigabytes():.2f} GB, whole process, "
        f"and takes {time.perf_counter() - start:.0f} s with compilation."
    )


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
    """Evaluates from empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"datasets": dataset, "num_episodes": episodes, "cache_dir": f"{scratch}/cache"}
        flags = (f"--config.{key}={value}" for key, value in keys.items())
        return run_ifr("evaluate", f"--config={__file__}", f"--workdir={scratch}/out", *flags)


def evaluator(parser: argparse.ArgumentParser) -> None:
    """How the time and peak memory of `ifr evaluate` grow, with a backbone of one layer on small random images."""
    with tempfile.TemporaryDirectory() as scratch:
        for images in (10_000, 100_000):
            write_images(Path(scratch, str(images)), images)
        sizes = [(10_000, 600), (10_000, 6_000), (100_000, 600)]
        rows = [(images, episodes, *measure(Path(scratch, str(images)), episodes)) for images, episodes in sizes]
    headers = ("Images", "Episodes", "Time (s)", "CPU time (s)", "Peak memory (MB)")
    print(tabulate(rows, headers, tablefmt="pipe", floatfmt=",.0f", intfmt=","))


if __name__ == "__main__":
    run_one_of(dense_ifr, fewture, evaluator)
