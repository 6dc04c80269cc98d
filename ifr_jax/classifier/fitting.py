"""From labelled images to a model, by the same `fit` and `predict` that the evaluator uses."""

import logging
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

from ifr_jax.classifier.adding import all_copies, all_paths
from ifr_jax.classifier.assessment import calibrating_scale, folds
from ifr_jax.classifier.copies import members_of
from ifr_jax.classifier.familiarity import held_out_distances, unit_rows
from ifr_jax.classifier.findings import Report
from ifr_jax.classifier.gathering import Embedded, Task, choose_decoding, gather
from ifr_jax.classifier.model import Model, keepable, predict_on_host
from ifr_jax.classifier.outcomes import Outcomes
from ifr_jax.core.method import Fitted, Method, fit_with_pool
from ifr_jax.core.name_scores import NameScores
from ifr_jax.core.readouts import IMAGES
from ifr_jax.core.support import Support
from ifr_jax.data.images import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.embedder import Embedder
from ifr_jax.runtime.precision import full_precision
from ifr_jax.runtime.progress import activity, progress_bar

_QUIET_SECONDS = 3

_fit_names = jax.jit(NameScores.fit)
_log = logging.getLogger(__name__)


class Head(NamedTuple):
    """What is learned from a set of images."""

    state: Fitted
    names: NameScores | None


def fit_model(task: Task, method: Method, embedder: Embedder, seed: int) -> tuple[Model, Report]:
    """Fits to all the images, and again without each fold of them to assess and calibrate the result."""
    decoding = _decoding(task, embedder)
    embedded = gather(task, method, embedder, decoding, seed)
    gallery, size = embedded.gallery, len(task.numbers)
    with activity("looking for duplicates"):
        copies = all_copies(task.earlier, gallery)
    if len(task.labels) == 1 and not copies.any():
        raise InputError("One class needs 2 images or more that differ, to learn how alike they are; add some.")
    fold = folds(task.numbers, copies, gallery.vectors, seed) if len(task.labels) > 1 else np.full(size, -1)
    (state, names), held_out = _cross_validate(embedded, task.name_vectors, fold, seed)
    if names is not None and not names.weight:
        _log.warning("These images do not bear out the classes' names, so the names are given no weight.")

    is_held, reads_images = fold >= 0, embedded.method.needs.representation == IMAGES
    is_private = task.earlier is not None and task.earlier.is_private
    model = Model(
        backbone=embedder.backbone,
        method=embedded.method,
        state=state,
        names=names,
        scale=calibrating_scale(held_out[is_held], task.numbers[is_held]) if is_held.any() else 1.0,
        gallery=gallery._replace(thumbnails=None) if is_private else gallery,
        support=None if reads_images else keepable(jax.tree.map(lambda x: x[:size], embedded.support.features)),
        held_out=held_out.astype(np.float32),
        labels=tuple(task.labels),
        num_unlabelled=0 if embedded.pool is None else len(embedded.pool.mask),
        num_support=len(embedded.support.mask),
        decoding=decoding,
        copies=copies,
        paths=all_paths(task.earlier, [image.name for image in task.images]),
    )
    return model, _report(model)


def held_out_outcomes(model: Model, with_familiarity: bool = False) -> tuple[np.ndarray, Outcomes]:
    """Returns the support images that a model just fitted has held out, and how each then fared."""
    assert model.held_out is not None and model.paths is not None
    held = np.flatnonzero(~np.isnan(model.held_out[:, 0]))
    probabilities = scipy.special.softmax(model.scale * model.held_out[held].astype(float), axis=1)
    familiarity = None
    if with_familiarity and len(held) and model.familiarity is not None:
        distances = held_out_distances(unit_rows(model.gallery.vectors), model.first_copies(), held)
        familiarity = np.asarray(model.familiarity.at(distances))
    paths = [model.paths[image] for image in held]
    return held, Outcomes(model.labels, paths, model.gallery.labels[held], probabilities, familiarity)


def _report(model: Model) -> Report:
    assert model.paths is not None
    sizes = dict(zip(model.labels, np.bincount(model.gallery.labels).tolist(), strict=True))
    groups = (group for group in members_of(model.first_copies()) if len(group) > 1)
    duplicates = [[model.paths[image] for image in group] for group in groups]
    report = Report(sizes, duplicates=duplicates, levels=tuple(map(tuple, model.decoding.levels)))
    held, outcomes = held_out_outcomes(model)
    return report.with_outcomes(outcomes) if len(held) else report


def _decoding(task: Task, embedder: Embedder) -> Decoding:
    """An earlier model's images cannot be read again, so new ones are read as those were."""
    return choose_decoding(task.images, embedder.preprocessing) if task.earlier is None else task.earlier.decoding


def _cross_validate(
    embedded: Embedded, name_vectors: np.ndarray | None, fold: np.ndarray, seed: int
) -> tuple[Head, np.ndarray]:
    """Returns the fit to all the images, and each image's logits from the fit without its fold."""
    method, support, pool, gallery = embedded
    rng, num_folds = np.random.default_rng(seed), fold.max() + 1

    def predict(state: Fitted, images: np.ndarray) -> np.ndarray:
        logits = predict_on_host(method, state, jax.tree.map(lambda x: x[images], support.features))
        if not np.isfinite(logits).all():
            raise InputError(f"{type(method).__name__} diverged on these images; lower its learning rate.")
        return logits

    def fit_and_predict(is_used: np.ndarray, queries: np.ndarray) -> tuple[Head, np.ndarray]:
        """A mask, unlike a smaller support, lets all the fits share one compiled program."""
        mask = support.mask & np.resize(is_used, len(support.mask))
        with full_precision():
            state = fit_with_pool(method, support.replace(mask=mask), jax.random.key(seed), pool)
        logits, names = predict(state, queries), None
        if name_vectors is not None:
            embeddings = Support(gallery.vectors, gallery.labels, support.num_classes, mask=is_used)
            names = _fit_names(name_vectors, embeddings, predict(state, np.arange(len(fold))))
            logits += np.asarray(names(gallery.vectors))[queries]
        bar.update()
        return Head(state, names), logits

    held_out = np.full((len(fold), support.num_classes), np.nan)
    with progress_bar("fitting", 1 + num_folds, "fit", delay=_QUIET_SECONDS) as bar:
        head, _ = fit_and_predict(np.ones(len(fold), bool), np.arange(1))
        for number in range(num_folds):
            queries = rng.permutation(np.flatnonzero(fold == number))  # So that their order hides their labels.
            _, held_out[queries] = fit_and_predict(fold != number, queries)
    return head, held_out
