"""From labelled images to a model, by the same `fit` and `predict` that the evaluator calls."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from ifr_jax.backbones.backbone import Backbone
from ifr_jax.classifier.assessment import Report, assess, first_copies, folds
from ifr_jax.classifier.inputs import Source
from ifr_jax.classifier.model import Gallery, Model
from ifr_jax.core.errors import InputError
from ifr_jax.core.method import Fitted, Method
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.support import Support
from ifr_jax.features.embedder import Embedder, View, views_of
from ifr_jax.features.execution import PRECISION, chunks, in_threads, num_readers, num_threads, progress_bar

_THUMBNAIL_SIZE = 64


def fit_model(
    sources: Sequence[Source], labels: np.ndarray, classes: np.ndarray, method: Method, backbone: Backbone, seed: int
) -> tuple[Model, Report]:
    """Fits to all the images, and again without each fold of them to assess and calibrate the result."""
    embedder, method = Embedder(backbone), method.for_backbone(backbone)
    thumbnails = _thumbnails(sources, embedder)  # This refuses a bad file before any long work.
    features, vectors = _embed(sources, embedder, None, (method.needs.representation, Representation.POOLED))
    support = Support(features, labels, len(classes), mask=np.ones(len(labels), bool))
    method = method.specialize(support)
    views = [_embed(sources, embedder, view, (Representation.MAPS,))[0] for view in views_of(method.needs, seed)]
    support = support.replace(
        features=method.needs.representation.of(features), views=np.stack(views) if views else None
    )

    copies = first_copies(thumbnails, labels)
    fold = folds(labels, copies, seed)
    held_out = np.zeros((len(labels), len(classes)))
    with progress_bar("fitting", fold.max() + 2, "fit", delay=3) as bar, jax.default_matmul_precision(PRECISION):

        def fit(mask: np.ndarray, queries: np.ndarray) -> tuple[Fitted, np.ndarray]:
            """A mask, unlike a smaller support, lets all the fits share one compiled program."""
            state = method.fit(support.replace(mask=mask), jax.random.key(seed))
            logits = np.concatenate([_logits(method, state, support.features, some) for some in chunks(queries, 16)])
            if not np.isfinite(logits).all():
                raise InputError(f"{type(method).__name__} diverged on these images; lower its learning rate.")
            bar.update()
            return state, logits

        state, _ = fit(support.mask, np.arange(1))
        for number in range(fold.max() + 1):
            _, held_out[fold == number] = fit(fold != number, np.flatnonzero(fold == number))

    scale, report = assess(held_out, fold, labels, copies, [source.name for source in sources], classes.tolist())
    return Model(backbone, method, state, classes, scale, Gallery(thumbnails, vectors, labels)), report


def _logits(method: Method, state: Fitted, features: Features, rows: Any) -> np.ndarray:
    return np.asarray(method.predict(state, jax.tree.map(lambda x: x[np.resize(rows, 16)], features)))[: len(rows)]


def _thumbnails(sources: Sequence[Source], embedder: Embedder) -> np.ndarray:
    def shrink(source: Source) -> np.ndarray:
        seen = Image.fromarray(np.rint(255 * embedder.preprocessing.resize(source.load())).astype(np.uint8))
        return np.asarray(seen.resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR))

    with progress_bar(
        "checking", len(sources), "image", delay=3, iterable=in_threads(shrink, sources, num_readers())
    ) as bar:
        return np.stack(list(bar))


def _embed(
    sources: Sequence[Source], embedder: Embedder, view: View | None, forms: tuple[Representation, ...]
) -> list[Features]:
    def embed(batch: Sequence[Source]) -> list[Features]:
        pixels = [embedder.preprocessing.resize(source.load()) for source in batch]
        features = embedder(pixels, forms, view, [hashlib.sha256(image.tobytes()).digest() for image in pixels])
        bar.update(len(batch))
        return features

    with progress_bar("embedding", len(sources), "image", delay=3) as bar:
        first, *others = chunks(sources, embedder.batch_size)
        batches = [embed(first), *in_threads(embed, others, max(2, num_threads()))]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
