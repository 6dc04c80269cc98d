"""From labelled images to what a method reads of them, by the same store that the evaluator uses."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ifr_jax.backbones.joint_preprocessing import AnyPreprocessing, per_input
from ifr_jax.classifier.model import Gallery, Model
from ifr_jax.classifier.padding import pad
from ifr_jax.core.method import Method, Needs, can_specialize
from ifr_jax.core.queries import Queries
from ifr_jax.core.readouts import MOMENTS, POOLED
from ifr_jax.core.support import Support
from ifr_jax.data.images import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, with_any_cache
from ifr_jax.features.columns import Request, requests_for
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.originals import Source
from ifr_jax.features.probing import measure_levels
from ifr_jax.features.store import FeatureStore

_DRAFT_MARGIN = 2  # A drafted JPEG stays this many times as large as the resized image, so the filter smooths it.


class Task(NamedTuple):
    """What a classifier is fitted to.

    Attributes:
        numbers: The class of each of the earlier model's images, and then of each of `images`.
        labels: Of the classes.
        pool: Unlabelled images.
        earlier: A model whose stored support counts too.
    """

    images: Sequence[Source]
    numbers: np.ndarray
    labels: Sequence[Any]
    pool: Sequence[Source]
    name_vectors: np.ndarray | None = None
    earlier: Model | None = None


class Embedded(NamedTuple):
    """A task as a specialised method reads it, with the support and the pool padded.

    Attributes:
        gallery: It has the thumbnails of the task's own images alone, if the earlier model has none.
    """

    method: Method
    support: Support
    pool: Queries | None
    gallery: Gallery


def choose_decoding(images: Sequence[Source], preprocessing: AnyPreprocessing) -> Decoding:
    """Measures any images of more than 8 bits, and decides how far a large JPEG may be reduced."""
    levels = measure_levels("images", images.__getitem__, len(images))
    is_smoothed = all(own.interpolation != "aligned" for own in jax.tree.leaves(per_input(preprocessing)))
    return Decoding(levels, _DRAFT_MARGIN * preprocessing.resized_side if is_smoothed else None)


def gather(task: Task, method: Method, embedder: Embedder, decoding: Decoding, seed: int) -> Embedded:
    """Embeds those of the task's images that the cache lacks."""
    return with_any_cache(embedder.fingerprint, functools.partial(_gather, task, method, embedder, decoding, seed))


def _gather(
    task: Task, method: Method, embedder: Embedder, decoding: Decoding, seed: int, cache: FeatureCache
) -> Embedded:
    sources = [source.decoded_by(decoding) for source in (*task.images, *task.pool)]
    labelled = np.arange(len(task.images))
    unlabelled = len(labelled) + np.random.default_rng(seed).permutation(len(task.pool))  # Folders group by class.
    store = FeatureStore("images", sources.__getitem__, len(sources), embedder, cache, keeps_thumbnails=True)
    shown = Request(POOLED, labelled)

    def read_support(needs: Needs) -> Support:
        own = store.read_support(labelled, task.numbers[-len(labelled) :], needs, seed)
        features = own.features
        if task.earlier is not None:
            features = _joined(needs.representation.of(task.earlier.support_features()), features)
        return Support(features, task.numbers, len(task.labels), own.views)

    if can_specialize(method):
        store.embed([shown, Request(method.needs.representation, labelled)])
        method = method.specialize(read_support(Needs(MOMENTS)))
    if task.earlier is not None and method.needs != task.earlier.method.needs:
        raise InputError("With these images the method needs more than was kept of the earlier ones; fit to them all.")
    store.embed([shown, *requests_for(method.needs, seed, labelled, unlabelled)])

    padded_pool = pad(unlabelled, method.needs)
    pool = Queries(store.read(padded_pool.images, method.needs.representation), padded_pool.mask) if task.pool else None
    thumbnails, vectors = store.thumbnails(labelled), store.read(labelled, POOLED)
    if task.earlier is not None:
        vectors = _joined(task.earlier.gallery.vectors, vectors)
        thumbnails = thumbnails if task.earlier.is_private else _joined(task.earlier.gallery.thumbnails, thumbnails)
    support = _padded(read_support(method.needs), method.needs)
    return Embedded(method, support, pool, Gallery(thumbnails, vectors, task.numbers))


def _joined(earlier: Any, later: Any) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), earlier, later)


def _padded(support: Support, needs: Needs) -> Support:
    images, mask = pad(np.arange(len(support.labels)), needs)
    features, labels = jax.tree.map(lambda x: x[images], (support.features, support.labels))
    views = None if support.views is None else support.views[:, images]
    return Support(features, labels, support.num_classes, views, mask)
