"""How exported files agree with their classifiers: `python -m benchmarks.exported FOLDER --python OTHER_PYTHON`.

Each is fitted to 5 images a class. Other images are given random sizes and shapes, and saved as JPEGs.
"""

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

from benchmarks.classifier import SHOTS, draw
from ifr_jax import Classifier
from ifr_jax.classifier.export import export_model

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


def compare(classifier: Classifier, paths: list[str], labels: np.ndarray, python: str, file: Path) -> list[dict]:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
            rows += compare(classifier, paths, labels[:, SHOTS:].ravel(), flags.python, Path(scratch, "model.onnx"))
    print(tabulate(rows, "keys", tablefmt="pipe"))


if __name__ == "__main__":
    main()
