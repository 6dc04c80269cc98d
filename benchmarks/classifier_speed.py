"""How long fitting and predicting take: `python -m benchmarks.classifier_speed NAME`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from tabulate import tabulate

from benchmarks import run_one_of
from benchmarks.timing import medians, run_ifr
from ifr_jax import Classifier
from ifr_jax.methods import Representation
from ifr_jax.runtime.devices import chunks, in_threads, num_threads

_NUM_IMAGES = 12


def latency_row(backbone: str, photos: Path, model: Path, repeats: int) -> str:
    """Returns a row of the table."""
    paths = sorted(photos.glob("*/*"))
    classifier = Classifier(backbone=backbone).fit(photos)
    classifier.save(model)

    def run(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    def in_bulk() -> None:
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, IFR_JAX_CACHE=empty):
            classifier.predict(paths)

    def add() -> None:
        (new := model.parent / "new" / "0" / "new.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng().integers(0, 256, (16, 16, 3), np.uint8)).save(new)
        run("-m", "ifr_jax", "add", model, new.parents[1])

    works = (
        lambda: [classifier.predict([path]) for path in paths].clear(),
        in_bulk,
        lambda: run("-m", "ifr_jax", "predict", model, paths[0]),
        add,
        lambda: run("-c", "import jax, flax.nnx, orbax.checkpoint"),
    )
    medians(*works, repeats=1)  # Compiles.
    alone, bulk, *commands, imports = medians(*works, repeats=repeats)
    warm = f"{1000 * alone / len(paths):.0f} | {1000 * bulk / len(paths):.0f} | {imports:.1f}"
    return f"| `{backbone}` | {warm} | " + "".join(f"{own:.1f} ({own / imports:.2f} x) | " for own in commands)


def latency(parser: argparse.ArgumentParser) -> None:
    """How long one image takes: in a warm process against an image in bulk, and as a command against its imports."""
    parser.add_argument("backbones", nargs="*", default=["fast", "accurate", "best"])
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    print("| Backbone | Alone (ms) | In bulk (ms) | Imports (s) | `predict` (s) | `add` (s) |\n|---|" + "--:|" * 5)
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(photos := Path(scratch, "photos"), _NUM_IMAGES)
        for backbone in flags.backbones:
            print(latency_row(backbone, photos, Path(scratch, "model"), flags.repeats), flush=True)


_PHOTO_SIDE = 256


def write_photos(folder: Path, count: int) -> None:
    """Writes smooth random JPEGs into four folders."""
    rng = np.random.default_rng(count)
    for index in range(count):
        (path := folder / str(index % 4) / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).resize((_PHOTO_SIDE, _PHOTO_SIDE)).save(path)


def backbone_speed(classifier: Classifier, count: int) -> float:
    """Returns images a second for pixels that are already in memory, with as many batches in flight."""
    embedder = classifier.model_.embedder
    pixels = [np.zeros((embedder.preprocessing.image_size,) * 2 + (3,), np.float32)] * count

    def embed(batch: list[np.ndarray]) -> None:
        embedder(batch, (Representation.POOLED,))

    embed(pixels[:1])
    start = time.perf_counter()
    list(in_threads(embed, map(list, chunks(pixels, embedder.batch_size)), max(2, num_threads())))
    return count / (time.perf_counter() - start)


def prediction(parser: argparse.ArgumentParser) -> None:
    """How `ifr predict` compares with its backbone alone, and how its memory grows."""
    parser.add_argument("--backbone", default="fast")
    backbone = parser.parse_args().backbone
    with tempfile.TemporaryDirectory() as scratch:
        for count in (20, 1_000, 10_000):
            write_photos(Path(scratch, str(count)), count)
        classifier = Classifier(backbone=backbone).fit(f"{scratch}/20")
        classifier.save(f"{scratch}/model")
        run_ifr("predict", f"{scratch}/model", f"{scratch}/20")  # Fills the compilation cache.
        speeds = [backbone_speed(classifier, 640)]
        for count in (1_000, 10_000):
            seconds, _, megabytes = run_ifr("predict", f"{scratch}/model", f"{scratch}/{count}")
            print(f"{count:,} images: {count / seconds:.1f} a second, start-up included; peak {megabytes:.0f} MB")
            speeds.append(backbone_speed(classifier, 640))
    print("The backbone alone, before, between and after:", ", ".join(f"{speed:.1f}" for speed in speeds), "a second")


_DRAWING_SIDE, _COARSE_SIDE = 128, 8
_FACTOR = 10

Drawing = Callable[[int, np.random.Generator], np.ndarray]


def varied(label: int, rng: np.random.Generator) -> np.ndarray:
    """Returns blotches that are partly the class's and partly the image's own."""
    shape = (_COARSE_SIDE, _COARSE_SIDE, 3)
    coarse = np.random.default_rng(label).integers(0, 128, shape) + rng.integers(0, 128, shape)
    return np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize((_DRAWING_SIDE, _DRAWING_SIDE)))


def fixed_camera(label: int, rng: np.random.Generator) -> np.ndarray:
    """Returns one scene under a sensor's noise, with a small scratch somewhere, which is longer in later classes."""
    pixels = varied(0, np.random.default_rng(0)) + rng.normal(0, 2, (_DRAWING_SIDE, _DRAWING_SIDE, 3))
    row, column = rng.integers(0, _DRAWING_SIDE - 32, 2)
    pixels[row : row + 3, column : column + 4 + 2 * label] -= 60
    return pixels.clip(0, 255).astype(np.uint8)


CASES = {
    "Images": (varied, (10, 50), (10, 50 * _FACTOR)),
    "Images from a fixed camera": (fixed_camera, (10, 50), (10, 50 * _FACTOR)),
    "Classes of two images": (varied, (100, 2), (100 * _FACTOR, 2)),
}
"""A drawing, and the classes and shots of the smaller and of the larger task."""


def fit_seconds(drawing: Drawing, num_classes: int, shots: int, backbone: str) -> tuple[float, float]:
    """Returns the seconds of a whole process with empty caches, and of a second one, which only fits."""
    rng = np.random.default_rng(num_classes * shots)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, IFR_JAX_CACHE=f"{scratch}/cache"):
        for label in range(num_classes):
            (folder := Path(scratch, "images", f"class{label}")).mkdir(parents=True)
            for shot in range(shots):
                Image.fromarray(drawing(label, rng)).save(folder / f"{shot}.png", compress_level=1)
        command = ("fit", f"{scratch}/images", f"--output={scratch}/model", f"--backbone={backbone}")
        return run_ifr(*command)[0], run_ifr(*command)[0]


def growth(parser: argparse.ArgumentParser) -> None:
    """How the time of `ifr fit` grows with images and with classes."""
    parser.add_argument("--backbone", default="fast")
    flags = parser.parse_args()

    rows = []
    for name, (drawing, *sizes) in CASES.items():
        small, large = (fit_seconds(drawing, *size, flags.backbone) for size in sizes)
        counts = " to ".join(f"{num_classes * shots:,}" for num_classes, shots in sizes)
        rows.append(
            [name, counts, *(f"{a:.0f} s to {b:.0f} s ({b / a:.1f} x)" for a, b in zip(small, large, strict=True))]
        )
    print(tabulate(rows, ("Ten times the", "Images", "First fit", "Second fit"), tablefmt="pipe"))


if __name__ == "__main__":
    run_one_of(latency, prediction, growth)
