"""Whether a classifier's answers survive an export, and a change of levels: `python -m benchmarks.classifier NAME`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tabulate import tabulate

from benchmarks import run_one_of
from ifr_jax import Classifier
from ifr_jax.classifier.export import export_model
from ifr_jax.data.sources import locate, open_dataset

SHOTS, QUERIES, MAX_CLASSES = 5, 10, 20


def draw(folder: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the files [classes, SHOTS + QUERIES] of one random task, and their labels."""
    dataset, rng = open_dataset(locate(folder)), np.random.default_rng(seed)
    sizes = np.array(list(dataset.class_sizes.values()))
    starts, classes = np.cumsum(sizes) - sizes, rng.permutation(len(sizes))[:MAX_CLASSES]
    files = np.array(
        [[dataset.locate(starts[k] + i) for i in rng.permutation(sizes[k])[: SHOTS + QUERIES]] for k in classes]
    )
    return files, np.broadcast_to(classes[:, None], files.shape)


_SIDES, _MAX_STRETCH = (48, 2400), 1.5
_ORIGINAL_SHARE = 0.25

_USERS_PROGRAM = """
import json, sys, time
import numpy as np, onnxruntime
from PIL import Image

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
answers, seconds = [], []
for path in sys.argv[2:]:
    images = np.asarray(Image.open(path).convert("RGB"))[None]
    start = time.process_time()
    answers.append(session.run(["probabilities", "familiarity"], {"images": images}))
    seconds.append(time.process_time() - start)
found = [np.concatenate(parts).tolist() for parts in zip(*answers)]
print(json.dumps([*found, json.loads(session.get_modelmeta().custom_metadata_map["classes"]), seconds]))
"""


def write_at_mixed_sizes(files: np.ndarray, folder: Path, rng: np.random.Generator) -> list[str]:
    """Returns some of the files as they are, and resized copies of the rest."""
    paths = []
    for number, file in enumerate(files):
        if rng.random() < _ORIGINAL_SHARE:
            paths.append(str(file))
            continue
        image = Image.open(file).convert("RGB")
        scale = np.exp(rng.uniform(*np.log(_SIDES))) / max(image.size)
        stretch = _MAX_STRETCH ** rng.uniform(-1, 1)
        paths.append(str(folder / f"{number}.jpg"))
        image.resize((round(image.width * scale * stretch), round(image.height * scale))).save(paths[-1], quality=90)
    return paths


def compare_export(classifier: Classifier, paths: list[str], labels: np.ndarray, python: str, file: Path) -> list[dict]:
    """Returns a row for the float file, and one for int8."""
    expected, expected_familiarity = classifier.predict_proba(paths), classifier.score_samples(paths)
    ours = classifier.classes_[expected.argmax(axis=1)]
    rows = []
    for int8 in (False, True):
        export_model(classifier.model_, file, int8)
        printed = subprocess.check_output([python, "-I", "-c", _USERS_PROGRAM, file, *paths])
        probabilities, familiarity, classes, seconds = map(np.array, json.loads(printed))
        theirs = classes[probabilities.argmax(axis=1)]
        row: dict[str, Any] = {
            "Backbone": classifier.backbone,
            "Weights": "int8" if int8 else "float32",
            "MB": round(file.stat().st_size / 1e6),
            "Same label": f"{np.sum(theirs == ours)} of {len(paths)}",
            "Probability: mean, most": _spread(np.abs(probabilities - expected).max(axis=1)),
            "Familiarity: mean, most": _spread(np.abs(familiarity - expected_familiarity)),
            "Accuracy: file, classifier": f"{np.mean(theirs == labels):.0%}, {np.mean(ours == labels):.0%}",
            "Median ms on one thread": round(1000 * np.median(seconds)),
        }
        rows.append(row)
    return rows


def _spread(differences: np.ndarray) -> str:
    return f"{differences.mean():.4f}, {differences.max():.4f}"


def exported(parser: argparse.ArgumentParser) -> None:
    """How exported files agree with their classifiers, on JPEGs of random sizes and shapes."""
    parser.add_argument("folder", help="class folders of 15 images or more")
    parser.add_argument("--python", default=sys.executable, help="one with onnxruntime, NumPy and Pillow")
    parser.add_argument("--backbones", default="fast,accurate,best")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    files, labels = draw(flags.folder, flags.seed)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = write_at_mixed_sizes(files[:, SHOTS:].ravel(), Path(scratch), np.random.default_rng(flags.seed))
        for backbone in flags.backbones.split(","):
            classifier = Classifier(backbone=backbone).fit(files[:, :SHOTS].ravel(), labels[:, :SHOTS].ravel())
            rows += compare_export(
                classifier, paths, labels[:, SHOTS:].ravel(), flags.python, Path(scratch, "model.onnx")
            )
    print(tabulate(rows, "keys", tablefmt="pipe"))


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


def levels(parser: argparse.ArgumentParser) -> None:
    """Whether 16-bit images get the same labels in any band of their range."""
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
    run_one_of(exported, levels)
