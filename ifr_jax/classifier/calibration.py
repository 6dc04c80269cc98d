"""Cross-validates a method on the labelled images, and calibrates its probabilities on the held-out logits."""

import jax
import numpy as np
import scipy.optimize
import scipy.special

from ifr_jax.classifier.predicting import predict_on_host
from ifr_jax.classifier.similarity import members_of
from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Fitted, Method
from ifr_jax.core.support import Queries, Support
from ifr_jax.errors import InputError
from ifr_jax.runtime.precision import full_precision
from ifr_jax.runtime.progress import progress_bar

_NUM_FOLDS = 5
_LOG_SCALE_BOUNDS = (-10, 6)
_QUIET_SECONDS = 3

_fit_names = jax.jit(NameScores.fit)


def assign_folds(
    labels: np.ndarray, copies: np.ndarray, vectors: np.ndarray, is_guess: np.ndarray, seed: int
) -> np.ndarray:
    """Returns each image's fold, given its class, its first copy and its pooled features. Copies share a fold.

    A class's images are dealt to the folds in their order along a random direction, so neither their names nor the
    order they came in matters. A class's only image gets -1 and is never held out, nor is any image of an only class,
    or one whose label is a classifier's guess.
    """
    folds, dealt = np.full(len(labels), -1), 0
    if labels.min() == labels.max():
        return folds
    positions = vectors @ np.random.default_rng(seed).normal(size=vectors.shape[1])
    for members in members_of(labels):
        in_order = members[np.argsort(positions[members], kind="stable")]
        in_order = in_order[~is_guess[in_order]]
        _, firsts, which = np.unique(copies[in_order], return_index=True, return_inverse=True)
        if len(firsts) > 1:
            folds[in_order] = (dealt + firsts.argsort().argsort()[which]) % _NUM_FOLDS
            dealt += len(firsts)
    return folds


def cross_validate(
    method: Method,
    support: Support,
    pool: Queries | None,
    name_vectors: np.ndarray | None,
    pooled: np.ndarray,
    folds: np.ndarray,
    seed: int,
) -> tuple[Fitted, NameScores | None, np.ndarray]:
    """Fits to all N images of a padded support, and then again without each fold.

    Returns:
        The method's state from the first fit; the scores of the classes' names, which compare `name_vectors` [K, E]
        with `pooled` [N, E], or None; and each image's logits [N, K] from the fit without its fold, or NaN.
    """
    labels, rng = support.labels[: len(folds)], np.random.default_rng(seed)

    def predict(state: Fitted, images: np.ndarray) -> np.ndarray:
        logits = predict_on_host(method, state, jax.tree.map(lambda x: x[images], support.features))
        if not np.isfinite(logits).all():
            raise InputError(f"{type(method).__name__} diverged on these images; lower its learning rate.")
        return logits

    def fit(is_used: np.ndarray) -> tuple[Fitted, NameScores | None]:
        mask = support.mask & np.resize(is_used, len(support.mask))  # So that all the fits share a compiled program.
        with full_precision():
            state = method.fit(support.replace(mask=mask), jax.random.key(seed), unlabelled=pool)
        if name_vectors is None:
            return state, None
        embeddings = Support(pooled, labels, support.num_classes, mask=is_used)
        return state, _fit_names(name_vectors, embeddings, predict(state, np.arange(len(folds))))

    held_out = np.full((len(folds), support.num_classes), np.nan)
    with progress_bar("fitting", folds.max() + 2, "fit", delay=_QUIET_SECONDS) as bar:
        state, names = fit(np.ones(len(folds), bool))
        predict(state, np.arange(1))  # To refuse a method that has diverged, even if there are no folds.
        bar.update()
        for fold in range(folds.max() + 1):
            fold_state, fold_names = fit(folds != fold)
            images = rng.permutation(np.flatnonzero(folds == fold))  # So that their order hides their labels.
            held_out[images] = predict(fold_state, images)
            if fold_names is not None:
                held_out[images] += np.asarray(fold_names(pooled))[images]
            bar.update()
    return state, names, held_out


def calibrating_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the factor under which held-out logits [M, K] best predict their labels, or 1 if there are none.

    This is temperature scaling, with every class counting alike. As in Platt scaling, one imagined error is spread over
    the images; else a faultless few would mean certainty.
    """
    if not len(labels):
        return 1.0
    weights = 1 / np.bincount(labels)[labels]
    effective_size = weights.sum() ** 2 / np.sum(weights**2)
    doubt, num_classes = 1 / (effective_size + 2), logits.shape[1]
    targets = np.where(np.arange(num_classes) == labels[:, None], 1 - doubt, doubt / (num_classes - 1))

    def loss(log_scale: float) -> float:
        return -weights @ np.sum(targets * scipy.special.log_softmax(np.exp(log_scale) * logits, axis=1), axis=1)

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=_LOG_SCALE_BOUNDS, method="bounded").x))
