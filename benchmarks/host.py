"""What the host spends on each episode and each image of an evaluation: `python -m benchmarks.host DATA/cifar100`."""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx

import ifr_jax
from benchmarks.synthetic import write_dataset
from ifr_jax.evaluation import scoring

FEW, MANY = 300, 800  # Both runs are long enough to be padded alike, so that they differ only in their episodes.
HEADS = ("ncc", "url", "ifr", "pyramid", "fewture")
QUERIES = 15  # For each class, in a flat protocol.

_HALF = (0.5, 0.5, 0.5)
PREPROCESSING = {
    "URL's": ifr_jax.Preprocessing(84, _HALF, _HALF, "aligned"),
    "ResNet-18's": ifr_jax.Preprocessing(168, _HALF, _HALF, "bilinear"),
    "DINOv2's": ifr_jax.Preprocessing(224, _HALF, _HALF, "bicubic", crop_fraction=0.875, keep_aspect_ratio=True),
}


class NextToNothing(nnx.Module):
    """Takes a real backbone's pixels, and leaves the processor to the host."""

    def __init__(self, preprocessing: ifr_jax.Preprocessing) -> None:
        self.preprocessing = preprocessing

    def __call__(self, images: jax.Array) -> jax.Array:
        return images[:, :2, :2]


def seconds(work: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def one_more(dataset: str, method: str) -> float:
    """Returns the seconds that one more episode takes with warm caches."""
    backbone = ifr_jax.load_backbone("timm/resnet18.a1_in1k")

    def run(count: int) -> float:
        return seconds(lambda: ifr_jax.evaluate(dataset, method, backbone=backbone, num_episodes=count))

    run(FEW), run(MANY)
    return float(np.median([run(MANY) - run(FEW) for _ in range(3)]) / (MANY - FEW))


def without_programs(dataset: str, method: str) -> float:
    """Returns the same, with every call of a compiled head answered at once."""

    def answer(program: scoring.Program, *_: Any) -> Any:
        shape = (program.batch_size,)
        return scoring.Scores(np.zeros(shape, int), np.ones(shape, bool), np.zeros((*shape, 1), int))

    with mock.patch.object(scoring.Program, "run", answer):
        return one_more(dataset, method)


def preparing(dataset: str, style: str, clock: Callable[[], float] = time.perf_counter) -> dict[str, float]:
    """Returns an image's seconds, from its file to the table, with an empty cache and with a full one."""
    backbone = NextToNothing(PREPROCESSING[style])
    classes = list(Path(dataset).iterdir())
    per_class = len(list(classes[0].iterdir()))
    protocol = f"{len(classes)}way{per_class - QUERIES}shot"  # One episode with every image.

    def run(cache: str) -> float:
        options: dict[str, Any] = {"backbone": backbone, "protocol": protocol, "num_episodes": 1, "cache_dir": cache}
        return seconds(lambda: ifr_jax.evaluate(dataset, "ncc", **options), clock) / (len(classes) * per_class)

    times = []
    for _ in range(4):
        with tempfile.TemporaryDirectory() as cache:
            times.append((run(cache), run(cache)))
    cold, warm = np.median(times[1:], axis=0)  # The first run compiles.
    return {"cold": cold, "warm": warm}


def beside_workers(dataset: str, style: str) -> dict[str, float]:
    """Returns the same in this process's own processor time, while workers decode as they do for an accelerator."""
    with mock.patch.dict(os.environ, IFR_JAX_POLICY="accelerator"):
        return preparing(dataset, style, time.process_time)


def rows(dataset: str, scratch: Path) -> Iterator[tuple[str, float]]:
    """Yields each kind of work with its seconds."""
    yield "One more `ncc` episode, with warm caches", one_more(dataset, "ncc")
    for method in HEADS:
        yield f"The host's part of one more `{method}` episode", without_programs(dataset, method)

    write_dataset(photos := str(scratch / "photos"), num_classes=10, per_class=100)
    for style in PREPROCESSING:
        yield f"A new 500 x 375 JPEG, with {style} preprocessing", preparing(photos, style)["cold"]

    write_dataset(icons := str(scratch / "icons"), num_classes=10, per_class=500, size=(32, 32))
    times = preparing(icons, "URL's")
    yield "A new 32 x 32 JPEG, with URL's preprocessing", times["cold"]
    yield "What decoding workers leave of that to the main process", beside_workers(icons, "URL's")["cold"]
    yield "An image that is in the cache", times["warm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="episodes are timed on this")
    dataset = parser.parse_args().dataset
    logging.disable(logging.INFO)
    print("| Work | Time (ms) |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for work, duration in rows(dataset, Path(scratch)):
            print(f"| {work} | {1000 * duration:.3g} |", flush=True)


if __name__ == "__main__":
    main()
