"""Features that a backbone computes from a run's images, through the cache."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ifr_jax.backbones.contract import Backbone, pooling_to_resume
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.backbones.saved_form import describe_network
from ifr_jax.backbones.text_tower import caption, text_vectors
from ifr_jax.core.readouts import POOLED, Readout
from ifr_jax.data.dataset import Dataset, Numbering, spans
from ifr_jax.data.sources import open_dataset
from ifr_jax.evaluation.depth import choose_decoding
from ifr_jax.evaluation.provenance import describe_dataset
from ifr_jax.evaluation.supply import BackboneChoice, Supplied
from ifr_jax.evaluation.variants import Lineup
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.columns import Column, Request
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.layout import Layout
from ifr_jax.features.originals import source_in
from ifr_jax.features.sharing import embed_together
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.memory import Budget


class ImageSupplier:
    """The `Supplier` of datasets of images."""

    def __init__(self, sources: Mapping[str, str], split: str, cache_dir: Path, budget: Budget) -> None:
        self.datasets = {name: open_dataset(location, split, cache_dir) for name, location in sources.items()}
        self._cache_dir, self._budget = cache_dir, budget

    def supply(
        self, stack: contextlib.ExitStack, choice: BackboneChoice, lineup: Lineup, stored: Mapping[str, Any] | None
    ) -> Supplied:
        given, image_size, preprocessing, pooling, precision, reads_names = choice
        if stored is not None:
            pooling = pooling_to_resume(pooling, stored["config"]["pooling"])
        embedder = Embedder(as_backbone(given, image_size, preprocessing, pooling), precision, self._budget)
        backbone = embedder.backbone
        lineup = lineup.for_backbone(backbone)
        cache = stack.enter_context(contextlib.closing(FeatureCache(self._cache_dir, embedder.fingerprint)))

        name_vectors = self._name_vectors(given, backbone) if reads_names else {}

        supplies, described = {}, {}
        for name, dataset in self.datasets.items():
            decoding = choose_decoding(name, dataset, stored, cache)
            source = functools.partial(source_in, dataset, decoding=decoding)
            store = FeatureStore(name, source, dataset.num_images, embedder, cache)
            supplies[name] = _Embedded(store, self._budget, dataset, name_vectors.get(name))
            described[name] = describe_dataset(dataset, decoding, backbone.facts.saw_imagenet)
        config = {
            "backbone": str(given) if isinstance(given, str | os.PathLike) else type(given).__name__,
            "image_size": embedder.preprocessing.image_size,
            "pooling": backbone.facts.pooling,
        }
        record = {
            "weights_sha256": embedder.weights_hash,
            "network": describe_network(backbone),
            "preprocessing": backbone.preprocessing,
            # A backbone with no embedding of its own gives the same results with either pooling.
            "pooled": embedder.output_shapes.pooling,
            "datasets": described,
        }
        return Supplied(supplies, lineup, config, record)

    def _name_vectors(self, given: Any, backbone: Backbone) -> dict[str, np.ndarray]:
        """Returns the vectors of each dataset's class names, from one loading of the text tower."""
        texts = [caption(label) for dataset in self.datasets.values() for label in dataset.class_sizes]
        vectors = text_vectors(texts, given, backbone)
        places = spans({name: len(dataset.class_sizes) for name, dataset in self.datasets.items()})
        return {name: vectors[place] for name, place in places.items()}


class _Embedded:
    """A store as a `Supply`."""

    def __init__(self, store: FeatureStore, budget: Budget, dataset: Dataset, name_vectors: np.ndarray | None) -> None:
        self._store, self._budget, self.num_images = store, budget, store.num_images
        self._name_vectors, self._numbering = name_vectors, Numbering(dataset.class_sizes.values())
        self.name_width = 0 if name_vectors is None else name_vectors.shape[1]

    def layout(self, readout: Readout) -> Layout:
        return self._store.embedder.layout(readout)

    def identify(self, images: np.ndarray) -> None:
        self._store.identify(images)

    def hashes(self, images: np.ndarray) -> bytes:
        return self._store.hashes.joined(images)

    def provide(self, requests: Iterable[Request]) -> None:
        if self.name_width:
            requests = (one for request in requests for one in (request, Request(POOLED, request.images)))
        embed_together(self._store, requests, self._budget.host)

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        return self._store.rows(images, column)

    def name_rows(self, images: np.ndarray) -> np.ndarray:
        if self._name_vectors is None:
            return np.zeros((len(images), 0), np.float32)
        classes = [self._numbering(image)[0] for image in images]
        return np.hstack([self.rows(images, Column(POOLED)), self._name_vectors[classes]])
