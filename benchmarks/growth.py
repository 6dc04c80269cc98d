"""How the time of `ifr fit` grows with images and with classes: `python -m benchmarks.growth [--backbone NAME]`."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from tabulate import tabulate

from benchmarks.scale import run_ifr

_SIDE, _COARSE_SIDE = 128, 8
_FACTOR = 10

Drawing = Callable[[int, np.random.Generator], np.ndarray]


def varied(label: int, rng: np.random.Generator) -> np.ndarray:
    """Returns blotches that are partly the class's and partly the image's own."""
    shape = (_COARSE_SIDE, _COARSE_SIDE, 3)
    coarse = np.random.default_rng(label).integers(0, 128, shape) + rng.integers(0, 128, shape)
    return np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize((_SIDE, _SIDE)))


def fixed_camera(label: int, rng: np.random.Generator) -> np.ndarray:
    """Returns one scene under a sensor's noise, with a small scratch somewhere, which is longer in later classes."""
    pixels = varied(0, np.random.default_rng(0)) + rng.normal(0, 2, (_SIDE, _SIDE, 3))
    row, column = rng.integers(0, _SIDE - 32, 2)
    pixels[row : row + 3, column : column + 4 + 2 * label] -= 60
    return pixels.clip(0, 255).astype(np.uint8)


CASES = {
    "Images": (varied, (10, 50), (10, 50 * _FACTOR)),
    "Images from a fixed camera": (fixed_camera, (10, 50), (10, 50 * _FACTOR)),
    "Classes of two images": (varied, (100, 2), (100 * _FACTOR, 2)),
}
"""A drawing, and the classes and shots of the smaller and of the larger task."""


def measure(drawing: Drawing, num_classes: int, shots: int, backbone: str) -> tuple[float, float]:
    """Returns the seconds of a whole process with empty caches, and of a second one, which only fits."""
    rng = np.random.default_rng(num_classes * shots)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, IFR_JAX_CACHE=f"{scratch}/cache"):
        for label in range(num_classes):
            (folder := Path(scratch, "images", f"class{label}")).mkdir(parents=True)
            for shot in range(shots):
                Image.fromarray(drawing(label, rng)).save(folder / f"{shot}.png", compress_level=1)
        command = ("fit", f"{scratch}/images", f"--output={scratch}/model", f"--backbone={backbone}")
        return run_ifr(*command)[0], run_ifr(*command)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="fast")
    flags = parser.parse_args()

    rows = []
    for name, (drawing, *sizes) in CASES.items():
        small, large = (measure(drawing, *size, flags.backbone) for size in sizes)
        counts = " to ".join(f"{num_classes * shots:,}" for num_classes, shots in sizes)
        rows.append(
            [name, counts, *(f"{a:.0f} s to {b:.0f} s ({b / a:.1f} x)" for a, b in zip(small, large, strict=True))]
        )
    print(tabulate(rows, ("Ten times the", "Images", "First fit", "Second fit"), tablefmt="pipe"))


if __name__ == "__main__":
    main()
