"""Whole domains as features in memory, by way of the feature cache."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ifr_jax.classifier.inputs import read_labelled
from ifr_jax.core.outputs import POOLED
from ifr_jax.evaluation.results import estimate, format_estimate
from ifr_jax.features.cache import FeatureCache, Request, with_any_cache
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods.pyramid_features import STAGES, Stages

TUNING = ("rsscn7", "coffee_leaf", "trashnet", "pacs_sketch", "mstar_radar")
NUM_EPISODES, NUM_QUERIES = 200, 15


class Domain(NamedTuple):
    """Each image's groups, embedding and class; and the classes' names."""

    stages: Stages
    pooled: np.ndarray
    labels: np.ndarray
    classes: list[Any]

    def draw(self, classes: Any, shots: Any, queries: Any, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images of a support and of its queries, class by class, given how many each class has."""
        shuffled = [rng.permutation(np.flatnonzero(self.labels == k)) for k in classes]
        sizes = zip(shuffled, *np.broadcast_arrays(shots, queries, classes)[:2], strict=True)
        support, query = zip(*((own[:n], own[n:][::-1][:q]) for own, n, q in sizes), strict=True)
        return np.concatenate(support), np.concatenate(query)

    def stages_of(self, images: np.ndarray) -> Stages:
        return jax.tree.map(lambda x: x[images], self.stages)


def embed_domain(embedder: Embedder, source: Any, labels: Any = None) -> Domain:
    """Takes what `Classifier.fit` takes."""
    images, labels, *_ = read_labelled(source, labels, "train")
    (classes, numbers), everything = np.unique(labels, return_inverse=True), np.arange(len(images))

    def embed(cache: FeatureCache) -> Domain:
        store = FeatureStore("images", images.__getitem__, len(images), embedder, cache)
        store.embed([Request(STAGES, everything), Request(POOLED, everything)])
        return Domain(store.read(everything, STAGES), store.read(everything, POOLED), numbers, classes.tolist())

    return with_any_cache(embedder.fingerprint, embed)


def format_by_domain(samples: Iterable[Any]) -> str:
    """Of samples in points, returns the mean over the domains with any 95% interval, and then each domain's own."""
    arrays = list(map(np.array, samples))
    overall, each = (
        estimate([sample / 100 for sample in arrays]),
        ", ".join(f"{sample.mean():.1f}" for sample in arrays),
    )
    return f"{format_estimate(overall['mean'], overall['ci95'], decimals=1)} ({each})"
