"""What held-out support images say of a classifier and of its labels."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats

from ifr_jax.core.text import spelled_out
from ifr_jax.features.execution import chunks

_NUM_FOLDS = 5
_COPY_TOLERANCE = 0.05  # Two thumbnails' difference, as a share of their contrast.
_COPY_LEVELS = 16  # And their largest difference anywhere, of 255: a scratch tells two images apart.
_SUSPECT_PROBABILITY = 0.8
_MAX_LINES, _MAX_CLASSES = 10, 50


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `fit` found. It prints as `ifr fit` does.

    Attributes:
        accuracy: The share of held-out images that were labelled as given; None if no class has two distinct images.
        confusions: (given label, predicted label, count), the commonest first.
        suspects: (image, given label, predicted label, its probability), the surest first.
        duplicates: Groups of images that look the same.
        layout: How a folder or CSV was read.
    """

    class_sizes: dict[Any, int]
    num_held_out: int
    accuracy: float | None
    confusions: list[tuple[Any, Any, int]]
    suspects: list[tuple[str, Any, Any, float]]
    duplicates: list[list[str]]
    layout: str | None = None

    def __repr__(self) -> str:
        sizes, read = self.class_sizes, f", read as {self.layout}" if self.layout else ""
        listed = [f"{label} ({size:,})" for label, size in sizes.items()][:_MAX_CLASSES] + ["..."] * (
            len(sizes) > _MAX_CLASSES
        )
        lines = [f"{sum(sizes.values()):,} images of {len(sizes)} classes{read}: {', '.join(listed)}"]
        spellings = collections.Counter(str(label).casefold() for label in sizes)
        if self.accuracy is None:
            lines.append("No class has two distinct images: accuracy is unknown, and probabilities are not calibrated.")
        else:
            correct = round(self.accuracy * self.num_held_out)
            low, high = scipy.stats.binomtest(correct, self.num_held_out).proportion_ci(method="wilson")
            lines.append(
                f"Cross-validated accuracy: {self.accuracy:.1%} of {self.num_held_out:,} images "
                f"(95% interval {low:.0%} to {high:.0%})."
            )
        sections = {
            "Not tested, with only one image": [
                str(label) for label, size in sizes.items() if size == 1 and self.num_held_out
            ],
            "Separate classes, though spelled alike": [
                str(label) for label in sizes if spellings[str(label).casefold()] > 1
            ],
            "Most often confused": [f"{given} taken for {other}: {count}" for given, other, count in self.confusions],
            "May be mislabelled": [f"{name}: {given}, but {p:.0%} {other}" for name, given, other, p in self.suspects],
            "Duplicates": [" = ".join(group) for group in self.duplicates],
        }
        for title, items in sections.items():
            more = [f"and {len(items) - _MAX_LINES} more"] * (len(items) > _MAX_LINES)
            lines += ["", f"{title}:", *(f"  {item}" for item in items[:_MAX_LINES] + more)] * bool(items)
        return "\n".join(map(spelled_out, lines))


def first_copies(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns for each image the first that looks the same, as a copy does after resizing or compression."""
    count, side, *_ = thumbnails.shape
    small = thumbnails.reshape(count, 16, side // 16, 16, side // 16, 3).mean(axis=(2, 4)).reshape(count, -1, 3)
    contrast, rows = small.var(axis=1).sum(axis=1) * small.shape[1], small.reshape(count, -1)
    squares, first = np.sum(rows**2, axis=1), np.arange(count)
    for block in map(np.asarray, chunks(range(count), 256)):
        distances = squares[block, None] + squares - 2 * rows[block] @ rows.T
        is_same = distances <= _COPY_TOLERANCE**2 * np.minimum(contrast[block, None], contrast) + 1e-3
        for image, row in zip(block, is_same, strict=True):
            originals = np.flatnonzero(row[:image] & (first[:image] == np.arange(image)))
            alike = (
                o for o in originals if np.abs(thumbnails[o].astype(int) - thumbnails[image]).max() <= _COPY_LEVELS
            )
            first[image] = next(alike, image)
    # If a whole class looks the same, as flawless parts under a fixed camera do, only exact copies count.
    classes = (first[labels == label] for label in np.unique(labels))
    swallowing = [copies[0] for copies in classes if len(copies) > 2 and len(set(copies)) == 1]
    exact: dict[bytes, int] = {}
    for image in np.flatnonzero(np.isin(first, swallowing)).tolist():
        first[image] = exact.setdefault(thumbnails[image].tobytes(), image)
    return first


def folds(labels: np.ndarray, copies: np.ndarray, seed: int) -> np.ndarray:
    """Deals each class's images to the folds, copies together. A class's only image gets -1, and is never held out."""
    rng, fold, dealt = np.random.default_rng(seed), np.full(len(labels), -1), 0
    for label in np.unique(labels):
        distinct, which = np.unique(copies[labels == label], return_inverse=True)
        if len(distinct) > 1:
            fold[labels == label] = (dealt + rng.permutation(len(distinct))[which]) % _NUM_FOLDS
            dealt += len(distinct)
    return fold


def calibrating_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the factor under which held-out logits [M, K] best predict their labels.

    As in Platt scaling, one imagined error is spread over the images; else a faultless few would mean certainty.
    """
    size, num_classes = logits.shape
    doubt = 1 / (size + 2)
    targets = np.where(np.arange(num_classes) == labels[:, None], 1 - doubt, doubt / (num_classes - 1))

    def loss(log_scale: float) -> float:
        return -np.sum(targets * scipy.special.log_softmax(np.exp(log_scale) * logits, axis=1))

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-10, 6), method="bounded").x))


def assess(
    logits: np.ndarray,
    fold: np.ndarray,
    labels: np.ndarray,
    copies: np.ndarray,
    names: Sequence[str],
    classes: Sequence[Any],
) -> tuple[float, Report]:
    """Returns the calibrating scale and the report, given each image's logits [N, K] when its fold was held out."""
    repeated = np.flatnonzero(np.bincount(copies) > 1)
    duplicates = [[names[image] for image in np.flatnonzero(copies == first).tolist()] for first in repeated]
    held, sizes = np.flatnonzero(fold >= 0), dict(zip(classes, np.bincount(labels).tolist(), strict=True))
    if not len(held):
        return 1.0, Report(sizes, 0, None, [], [], duplicates)

    scale = calibrating_scale(logits[held], labels[held])
    predicted, sureness = logits.argmax(axis=1), scipy.special.softmax(scale * logits, axis=1).max(axis=1)
    wrong = sorted(
        (image for image in held.tolist() if predicted[image] != labels[image]), key=lambda image: -sureness[image]
    )
    pairs = collections.Counter((classes[labels[image]], classes[predicted[image]]) for image in sorted(wrong))
    return scale, Report(
        class_sizes=sizes,
        num_held_out=len(held),
        accuracy=1 - len(wrong) / len(held),
        confusions=[(*pair, count) for pair, count in pairs.most_common()],
        suspects=[
            (names[image], classes[labels[image]], classes[predicted[image]], float(sureness[image]))
            for image in wrong
            if sureness[image] >= _SUSPECT_PROBABILITY
        ],
        duplicates=duplicates,
    )
