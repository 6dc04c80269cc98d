"""From labelled images to a model, by the same store, `fit` and `predict` that the evaluator uses."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.joint_preprocessing import AnyPreprocessing, per_input
from ifr_jax.classifier.assessment import assess, folds
from ifr_jax.classifier.copies import first_copies
from ifr_jax.classifier.findings import Report
from ifr_jax.classifier.model import Gallery, Model, predict_on_host
from ifr_jax.classifier.padding import pad
from ifr_jax.core.method import Fitted, Method, Needs, can_specialize, fit_with_pool
from ifr_jax.core.name_scores import NameScores
from ifr_jax.core.queries import Queries
from ifr_jax.core.readouts import IMAGES, MOMENTS, POOLED
from ifr_jax.core.support import Support
from ifr_jax.data.images import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, with_any_cache
from ifr_jax.features.columns import Request, requests_for
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.originals import Source
from ifr_jax.features.probing import measure_levels
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.precision import full_precision
from ifr_jax.runtime.progress import activity, progress_bar

_QUIET_SECONDS = 3
_DRAFT_MARGIN = 2  # A drafted JPEG stays this many times as large as the resized image, so the filter smooths it.

_fit_names = jax.jit(NameScores.fit)
_log = logging.getLogger(__name__)


class Task(NamedTuple):
    """Images with their classes' numbers, the classes' labels, any unlabelled images and any names' vectors."""

    images: Sequence[Source]
    numbers: np.ndarray
    labels: Sequence[Any]
    pool: Sequence[Source]
    name_vectors: np.ndarray | None = None


class Embedded(NamedTuple):
    """A task as a specialised method reads it, with the support and the pool padded."""

    method: Method
    support: Support
    pool: Queries | None
    gallery: Gallery


class Head(NamedTuple):
    """What is learned from a set of images."""

    state: Fitted
    names: NameScores | None


def fit_model(task: Task, method: Method, backbone: Backbone, seed: int) -> tuple[Model, Report]:
    """Fits to all the images, and again without each fold of them to assess and calibrate the result."""
    embedder = Embedder(backbone)
    decoding = _choose_decoding(task.images, backbone.preprocessing)
    embed = functools.partial(_embed, task, method.for_backbone(backbone), embedder, decoding, seed)
    embedded = with_any_cache(embedder.fingerprint, embed)
    with activity("looking for duplicates"):
        copies = first_copies(embedded.gallery.thumbnails, task.numbers)
    fold = folds(task.numbers, copies, seed)
    (state, names), held_out = _cross_validate(embedded, task.name_vectors, fold, seed)
    if names is not None and not names.weight:
        _log.warning("These images do not bear out the classes' names, so the names are given no weight.")
    scale, report = assess(held_out, fold, task.numbers, copies, [image.name for image in task.images], task.labels)
    features = jax.tree.map(lambda x: x[: len(task.images)], embedded.support.features)
    model = Model(
        backbone=backbone,
        method=embedded.method,
        state=state,
        names=names,
        scale=scale,
        gallery=embedded.gallery,
        support=None if embedded.method.needs.representation == IMAGES else features,
        held_out=held_out.astype(np.float32),
        labels=tuple(task.labels),
        num_unlabelled=0 if embedded.pool is None else len(embedded.pool.mask),
        num_support=len(embedded.support.mask),
        decoding=decoding,
    )
    return model, dataclasses.replace(report, levels=tuple(map(tuple, decoding.levels)))


def _choose_decoding(images: Sequence[Source], preprocessing: AnyPreprocessing) -> Decoding:
    levels = measure_levels("images", images.__getitem__, len(images))
    is_smoothed = all(own.interpolation != "aligned" for own in jax.tree.leaves(per_input(preprocessing)))
    return Decoding(levels, _DRAFT_MARGIN * preprocessing.resized_side if is_smoothed else None)


def _embed(
    task: Task, method: Method, embedder: Embedder, decoding: Decoding, seed: int, cache: FeatureCache
) -> Embedded:
    sources = [source.decoded_by(decoding) for source in (*task.images, *task.pool)]
    labelled = np.arange(len(task.images))
    unlabelled = len(labelled) + np.random.default_rng(seed).permutation(len(task.pool))  # Folders group by class.
    store = FeatureStore("images", sources.__getitem__, len(sources), embedder, cache, keeps_thumbnails=True)
    shown = Request(POOLED, labelled)
    if can_specialize(method):
        store.embed([shown, Request(method.needs.representation, labelled)])
        method = method.specialize(store.read_support(labelled, task.numbers, Needs(MOMENTS)))
    store.embed([shown, *requests_for(method.needs, seed, labelled, unlabelled)])

    padded, padded_pool = pad(labelled, method.needs), pad(unlabelled, method.needs)
    support = store.read_support(padded.images, task.numbers[padded.images], method.needs, seed)
    pool = Queries(store.read(padded_pool.images, method.needs.representation), padded_pool.mask) if task.pool else None
    gallery = Gallery(store.thumbnails(labelled), store.read(labelled, POOLED), task.numbers)
    return Embedded(method, support.replace(mask=padded.mask), pool, gallery)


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
