"""What the host spends on each episode and each image of an evaluation: `python -m benchmarks.host DATA/cifar100`."""

import argparse
import functools
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx

import ifr_jax
from benchmarks.synthetic import write_dataset, write_records
from ifr_jax.data.sources import open_dataset
from ifr_jax.evaluation import scoring
from ifr_jax.features.decoding import DatasetSources

FEW, MANY = 300, 800  # Both runs are long enough to be padded alike, so that they differ only in their episodes.
HEADS = ("ncc", "url", "ifr", "pyramid", "fewture")
CHANNELS, NUM_CLASSES = 512, 10
QUERIES = 15  # For each class, in a flat protocol.

_HALF = (0.5, 0.5, 0.5)
PREPROCESSING = {
    "URL's": ifr_jax.Preprocessing(84, _HALF, _HALF, "aligned"),
    "ResNet-18's": ifr_jax.Preprocessing(168, _HALF, _HALF, "bilinear"),
    "DINOv2's": ifr_jax.Preprocessing(224, _HALF, _HALF, "bicubic", crop_fraction=0.875, keep_aspect_ratio=True),
}


class NextToNothing(nnx.Module):
    """Takes a real backbone's pixels, gives as many channels as ResNet-18, and leaves the processor to the host."""

    def __init__(self, preprocessing: ifr_jax.Preprocessing) -> None:
        self.preprocessing = preprocessing

    def __call__(self, images: jax.Array) -> jax.Array:
        return images[:, :2].reshape(len(images), 1, 1, -1)[..., np.arange(CHANNELS) % images.shape[2]]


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


def answer(program: scoring.Program, *_: Any) -> Any:
    """Stands for a compiled head."""
    shape = (program.batch_size,)
    return scoring.Scores(np.zeros(shape, int), np.ones(shape, bool), np.zeros((*shape, 1), int))


def without_programs(dataset: str, method: str) -> float:
    """Returns the same, with every call of a compiled head answered at once."""

    with mock.patch.object(scoring.Program, "run", answer):
        return one_more(dataset, method)


def preparing(dataset: Path, per_class: int, style: str, repeats: int = 2) -> tuple[float, float]:
    """Returns the main process's processor seconds for an image, from its file to the table: new, and then cached.

    Workers decode, as they do for an accelerator. One episode has every image, and its program answers at once.
    """
    backbone, num_images = NextToNothing(PREPROCESSING[style]), NUM_CLASSES * per_class
    options: dict[str, Any] = {"backbone": backbone, "protocol": f"{NUM_CLASSES}way{per_class - QUERIES}shot"}

    def run(cache: str) -> float:
        work = functools.partial(ifr_jax.evaluate, dataset, "ncc", num_episodes=1, cache_dir=cache, **options)
        return seconds(work, time.process_time) / num_images

    times = []
    with mock.patch.dict(os.environ, IFR_JAX_POLICY="accelerator"), mock.patch.object(scoring.Program, "run", answer):
        for _ in range(1 + repeats):
            with tempfile.TemporaryDirectory() as cache:
                times.append((run(cache), run(cache)))
    cold, warm = np.median(times[1:], axis=0)  # The first run compiles.
    return cold, warm


def decoding(dataset: Path, style: str, count: int = 500) -> float:
    """Returns the processor seconds in which a worker reads, hashes, decodes and resizes an image."""
    source = DatasetSources(open_dataset(str(dataset)))

    def work() -> None:
        for original in (source(image).original() for image in range(count)):
            original.hash(), PREPROCESSING[style].resize_compactly(original.decoded())

    work()
    return seconds(work, time.process_time) / count


def rows(dataset: str, heads: Sequence[str], scratch: Path) -> Iterator[tuple[str, float]]:
    """Yields each kind of work with its seconds."""
    yield "One more `ncc` episode, with warm caches", one_more(dataset, "ncc")
    for method in heads:
        yield f"The host's part of one more `{method}` episode", without_programs(dataset, method)

    write_dataset(photos := scratch / "photos", NUM_CLASSES, per_class=5)
    write_dataset(icons := scratch / "icons", NUM_CLASSES, per_class=500, size=(32, 32))
    write_records(photo_records := scratch / "photo_records", sorted(photos.glob("*/*")), NUM_CLASSES, 50)
    write_records(icon_records := scratch / "icon_records", sorted(icons.glob("*/*")), NUM_CLASSES, 2000)
    for style in PREPROCESSING:
        yield f"A worker, on a 500 x 375 JPEG with {style} preprocessing", decoding(photo_records, style)
    yield "A worker, on a 32 x 32 JPEG with URL's preprocessing", decoding(icon_records, "URL's")
    for title, source, per_class in (("20,000 records", icon_records, 2000), ("5,000 files", icons, 500)):
        cold, warm = preparing(source, per_class, "URL's")
        yield f"The main process, on a new image among {title}", cold
        yield f"The main process, on a cached image among {title}", warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="episodes are timed on this")
    parser.add_argument("--heads", nargs="*", choices=HEADS, default=HEADS)
    flags = parser.parse_args()
    logging.disable(logging.INFO)
    print("| Work | Time (ms) |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for work, duration in rows(flags.dataset, flags.heads, Path(scratch)):
            print(f"| {work} | {1000 * duration:.3g} |", flush=True)


if __name__ == "__main__":
    main()
