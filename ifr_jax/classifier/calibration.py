"""Which support images are held out together, and the temperature that their logits then ask for."""

import numpy as np
import scipy.optimize
import scipy.special

from ifr_jax.classifier.similarity import members_of

_NUM_FOLDS = 5
_LOG_SCALE_BOUNDS = (-10, 6)


def folds(labels: np.ndarray, copies: np.ndarray, vectors: np.ndarray, seed: int) -> np.ndarray:
    """Deals each class's images to the folds, copies together. A class's only image gets -1, and is never held out.

    They are dealt in their order along a random direction, so neither their names nor the order they came in matters.
    """
    positions = vectors @ np.random.default_rng(seed).normal(size=vectors.shape[1])
    fold, dealt = np.full(len(labels), -1), 0
    for members in members_of(labels):
        in_order = members[np.argsort(positions[members], kind="stable")]
        _, firsts, which = np.unique(copies[in_order], return_index=True, return_inverse=True)
        if len(firsts) > 1:
            fold[in_order] = (dealt + firsts.argsort().argsort()[which]) % _NUM_FOLDS
            dealt += len(firsts)
    return fold


def calibrating_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the factor under which held-out logits [M, K] best predict their labels, with every class counting alike.

    As in Platt scaling, one imagined error is spread over the images; else a faultless few would mean certainty.
    """
    weights = 1 / np.bincount(labels)[labels]
    effective_size = weights.sum() ** 2 / np.sum(weights**2)
    doubt, num_classes = 1 / (effective_size + 2), logits.shape[1]
    targets = np.where(np.arange(num_classes) == labels[:, None], 1 - doubt, doubt / (num_classes - 1))

    def loss(log_scale: float) -> float:
        return -weights @ np.sum(targets * scipy.special.log_softmax(np.exp(log_scale) * logits, axis=1), axis=1)

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=_LOG_SCALE_BOUNDS, method="bounded").x))
