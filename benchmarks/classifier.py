"""The classifier's accuracy and calibration from 5 images a class: `python -m benchmarks.classifier FOLDER ...`."""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ifr_jax import Classifier
from ifr_jax.data.sources import locate, open_dataset

SHOTS, QUERIES, MAX_CLASSES, BINS = 5, 10, 20, 10


def draw(folder: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the files [classes, SHOTS + QUERIES] of one random task, and their labels."""
    dataset, rng = open_dataset(locate(folder)), np.random.default_rng(seed)
    sizes = np.array(list(dataset.class_sizes.values()))
    starts, classes = np.cumsum(sizes) - sizes, rng.permutation(len(sizes))[:MAX_CLASSES]
    files = np.array(
        [[dataset.locate(starts[k] + i) for i in rng.permutation(sizes[k])[: SHOTS + QUERIES]] for k in classes]
    )
    return files, np.broadcast_to(classes[:, None], files.shape)


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Returns the expected calibration error over bins of equal width."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--choices", default="ncc:fast,pyramid:fast,pyramid:accurate", help="METHOD:BACKBONE, ...")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    columns = {"Dataset": [*(Path(folder).name for folder in flags.folders), "Mean", "Pooled"]}
    for choice in flags.choices.split(","):
        method, backbone = choice.split(":")
        outcomes = []
        for folder in flags.folders:
            files, labels = draw(folder, flags.seed)
            classifier = Classifier(method, backbone).fit(files[:, :SHOTS].ravel(), labels[:, :SHOTS].ravel())
            probabilities = classifier.predict_proba(files[:, SHOTS:].ravel())
            correct = classifier.classes_[probabilities.argmax(axis=1)] == labels[:, SHOTS:].ravel()
            outcomes.append(np.stack([probabilities.max(axis=1), correct]))
        scores = [(100 * o[1].mean(), calibration_error(*o)) for o in (*outcomes, np.hstack(outcomes))]
        scores.insert(-1, tuple(np.mean(scores[:-1], axis=0)))
        columns[choice] = [f"{accuracy:.1f} / {error:.3f}" for accuracy, error in scores]
    print("Accuracy (%) / expected calibration error\n")
    print(tabulate(columns, "keys", tablefmt="pipe"))


if __name__ == "__main__":
    main()
