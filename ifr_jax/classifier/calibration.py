"""Cross-validates a method on the labelled images, and calibrates its probabilities on the held-out logits."""

import collections
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.optimize
import scipy.special

from ifr_jax.classifier.predicting import predict_on_host
from ifr_jax.classifier.similarity import members_of
from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Fitted, Method, check_hyperparameters
from ifr_jax.core.support import Queries, Support
from ifr_jax.errors import InputError
from ifr_jax.runtime.precision import full_precision
from ifr_jax.runtime.progress import activity, progress_bar

_MAX_FOLDS = 5
_LEAST_SPREAD, _MOST_SPREAD = 0.2, 1000  # Of calibrated logits about each image's mean.
_CLASS_STEP = 8
_PADDING_BITS = 3  # Past the least step, each doubling has four sizes, so padding adds at most a quarter.
_QUIET_SECONDS = 3
_TINY = 1e-6

_log = logging.getLogger(__name__)
_fit_names = jax.jit(NameScores.fit)


def assign_folds(
    labels: np.ndarray, copies: np.ndarray, clusters: np.ndarray, vectors: np.ndarray, is_guess: np.ndarray, seed: int
) -> np.ndarray:
    """Returns each image's fold, given its class, its first copy, its cluster or -1, and its pooled features.

    A cluster shares a fold, and so do copies. There are no more folds than most classes have clusters, since a class
    that lost one while its rivals did not would seem far worse than it is.

    Clusters are dealt in their order along a random direction, so neither the images' names nor the order they came in
    matters. A class's only image gets -1 and is never held out, nor is any image of an only class, or one whose label
    is a classifier's guess.
    """
    folds, tested = np.full(len(labels), -1), []
    positions = vectors @ np.random.default_rng(seed).normal(size=vectors.shape[1])
    for members in members_of(labels) if labels.min() < labels.max() else ():
        in_order = members[np.argsort(positions[members], kind="stable")]
        in_order = in_order[~is_guess[in_order]]
        units = np.where(clusters[in_order] >= 0, clusters[in_order], len(labels) + copies[in_order])
        if len(set(units)) > 1:
            tested.append((in_order, units.tolist()))
    if not tested:
        return folds

    num_folds = min(_MAX_FOLDS, np.quantile([len(set(units)) for _, units in tested], 0.75, method="higher"))
    fold_of: dict[int, int] = {}
    in_all = np.zeros(num_folds)
    for images, units in tested:
        sizes = collections.Counter(units)
        dealt = {unit: fold_of[unit] for unit in sizes if unit in fold_of}  # A group may have several classes.
        if len(dealt) == len(sizes) and len(set(dealt.values())) == 1:
            dealt = {}
        in_class = np.bincount([dealt[unit] for unit in units if unit in dealt], minlength=num_folds)
        for unit in (unit for unit in sizes if unit not in dealt):
            dealt[unit] = fold = np.lexsort((in_all, in_class))[0]
            in_class[fold] += sizes[unit]
            in_all[fold] += sizes[unit]
        fold_of.update(dealt)
        folds[images] = [dealt[unit] for unit in units]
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
    check_hyperparameters(method)
    at_once = method.folds_at_once() if name_vectors is None else None
    if at_once and not method.needs.unlabelled:
        state, held_out = _at_once(at_once, support, folds)
        return state, None, held_out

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
    if at_once:
        alone, held_out_alone = _at_once(at_once, support, folds)
        weight = _pool_weight(held_out_alone[folds >= 0], held_out[folds >= 0], labels[folds >= 0])
        if weight < 1:
            _log.warning(
                "The unlabelled images harm the held-out ones, so their weight is cut to %.0f%%.", 100 * weight
            )
            ends = (alone.learned.directions, held_out_alone), (state.learned.directions, held_out)
            directions, held_out = jax.tree.map(lambda without, full: without + weight * (full - without), *ends)
            state = state.replace(learned=state.learned._replace(directions=directions))
    return state, names, held_out


def _at_once(fit: Callable[..., tuple[Fitted, Any]], support: Support, folds: np.ndarray) -> tuple[Fitted, np.ndarray]:
    """Runs a method's `folds_at_once`, whose state is a discriminant."""
    padded = np.pad(folds, (0, len(support.mask) - len(folds)), constant_values=-1)
    count, support = support.num_classes, support.replace(num_classes=rounded_up(support.num_classes, _CLASS_STEP))
    with activity("fitting"):
        state, held_out = fit(support, padded)
        if not np.isfinite(state.learned.offsets).all():
            raise InputError("The method found no answer for these images; check the backbone, or raise its ridge.")

    learned = state.learned  # Its classes are cut on the host, where that compiles nothing.
    by_class = {"directions": learned.directions, "present": learned.present, "offsets": learned.offsets}
    real = jax.tree.map(lambda x: jax.device_put(np.asarray(x)[..., :count]), by_class)
    return state.replace(learned=learned._replace(**real)), np.asarray(held_out, float)[: len(folds), :count]


def rounded_up(count: int, least_step: int) -> int:
    """Rounds a number of images or classes up to one of a few sizes, so that one more seldom compiles anything."""
    step = max(least_step, 2 ** count.bit_length() >> _PADDING_BITS)
    return -(-count // step) * step


def _pool_weight(without: np.ndarray, with_pool: np.ndarray, labels: np.ndarray) -> float:
    """Returns 1, unless the pool raises the held-out loss by over a standard error. At two, it returns 0."""
    if not len(labels):
        return 1.0
    calibrated = [calibrating_scale(logits, labels) * logits for logits in (without, with_pool)]
    before, after = (scipy.special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels] for logits in calibrated)
    gains = after - before
    return float(np.clip(2 + gains.mean() * np.sqrt(len(gains)) / (gains.std(ddof=1) + _TINY), 0, 1))


def calibrating_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the factor under which held-out logits [M, K] best predict their labels.

    This is temperature scaling, with every class counting alike. As in Platt scaling, one imagined error is spread over
    the images; else a faultless few would mean certainty. A few images can hide a signal, so the factor is never so
    small that the probabilities would cease to rank images.
    """
    weights = 1 / np.bincount(labels)[labels]
    effective_size = weights.sum() ** 2 / np.sum(weights**2)
    doubt, num_classes = 1 / (effective_size + 2), logits.shape[1]
    targets = np.where(np.arange(num_classes) == labels[:, None], 1 - doubt, doubt / (num_classes - 1))
    of_targets = np.sum(targets * logits, axis=1)

    def loss(log_scale: float) -> float:
        return weights @ (scipy.special.logsumexp(np.exp(log_scale) * logits, axis=1) - np.exp(log_scale) * of_targets)

    spread = np.sqrt(logits.var(axis=1).mean()) + _TINY
    bounds = np.log(_LEAST_SPREAD / spread), np.log(_MOST_SPREAD / spread)
    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=bounds, method="bounded").x))
