"""Whether 16-bit images get the same labels in any band of their range: `python -m benchmarks.levels FOLDER ...`."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from benchmarks.classifier import SHOTS, draw
from ifr_jax import Classifier

BANDS = [(0, 65535), (0, 4095), (0, 1023), (0, 255), (29000, 29600), (61440, 65535)]
"""The values that stand for black and white. The others are compared with the first."""


def store_in_band(files: np.ndarray, black: int, white: int, folder: Path) -> np.ndarray:
    """Writes the images as grey 16-bit PNGs, and returns the new paths in the same shape."""
    paths = np.array([folder / f"{index}.png" for index in range(files.size)])
    for file, path in zip(files.ravel(), paths, strict=True):
        with Image.open(file) as image:
            grey = np.asarray(image.convert("RGB")).mean(axis=2) / 255
        Image.fromarray(np.rint(black + (white - black) * grey).astype(np.uint16)).save(path, compress_level=1)
    return paths.reshape(files.shape)


def predictions_in_band(files: np.ndarray, labels: np.ndarray, band: tuple[int, int], backbone: str) -> np.ndarray:
    """Returns the queries' labels from a classifier that has been saved and loaded."""
    with tempfile.TemporaryDirectory() as scratch:
        paths, model = store_in_band(files, *band, Path(scratch)), Path(scratch, "model")
        Classifier(backbone=backbone).fit(paths[:, :SHOTS].ravel(), labels[:, :SHOTS].ravel()).save(model)
        return Classifier.load(model).predict(paths[:, SHOTS:].ravel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--backbone", default="accurate")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    columns = {"Band": [f"{black:,} to {white:,}" for black, white in BANDS]}
    for folder in flags.folders:
        files, labels = draw(folder, flags.seed)
        found = np.array([predictions_in_band(files, labels, band, flags.backbone) for band in BANDS])
        agreements, accuracies = (found == found[0]).mean(axis=1), (found == labels[:, SHOTS:].ravel()).mean(axis=1)
        columns[Path(folder).name] = [f"{a:.0%} / {b:.0%}" for a, b in zip(agreements, accuracies, strict=True)]
    print("The same label as over the whole range / the right label\n")
    print(tabulate(columns, "keys", tablefmt="pipe"))


if __name__ == "__main__":
    main()
