"""What held-out support images say of a classifier and of its labels."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from ifr_jax.classifier.findings import Report

_NUM_FOLDS = 5
_SUSPECT_PROBABILITY = 0.8
_LOG_SCALE_BOUNDS = (-10, 6)


def members_of(groups: np.ndarray) -> list[np.ndarray]:
    """Returns the images of each group, in order, given each image's group."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, 1 + np.flatnonzero(np.diff(groups[order])))


def folds(labels: np.ndarray, copies: np.ndarray, seed: int) -> np.ndarray:
    """Deals each class's images to the folds, copies together. A class's only image gets -1, and is never held out."""
    rng, fold, dealt = np.random.default_rng(seed), np.full(len(labels), -1), 0
    for members in members_of(labels):
        distinct, which = np.unique(copies[members], return_inverse=True)
        if len(distinct) > 1:
            fold[members] = (dealt + rng.permutation(len(distinct))[which]) % _NUM_FOLDS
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

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=_LOG_SCALE_BOUNDS, method="bounded").x))


def assess(
    logits: np.ndarray,
    fold: np.ndarray,
    labels: np.ndarray,
    copies: np.ndarray,
    names: Sequence[str],
    classes: Sequence[Any],
) -> tuple[float, Report]:
    """Returns the calibrating scale and the report, given each image's logits [N, K] when its fold was held out."""
    duplicates = [[names[image] for image in group.tolist()] for group in members_of(copies) if len(group) > 1]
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
