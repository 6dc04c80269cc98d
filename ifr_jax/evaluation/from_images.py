"""Features that a backbone computes from a run's images, through the cache."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ifr_jax.backbones.contract import pooling_to_resume
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.backbones.saved_form import describe_network
from ifr_jax.core.readouts import Readout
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
        given, image_size, preprocessing, pooling, precision = choice
        if stored is not None:
            pooling = pooling_to_resume(pooling, stored["config"]["pooling"])
        embedder = Embedder(as_backbone(given, image_size, preprocessing, pooling), precision, self._budget)
        backbone = embedder.backbone
        lineup = lineup.for_backbone(backbone)
        cache = stack.enter_context(contextlib.closing(FeatureCache(self._cache_dir, embedder.fingerprint)))

        supplies, described = {}, {}
        for name, dataset in self.datasets.items():
            decoding = choose_decoding(name, dataset, stored, cache)
            source = functools.partial(source_in, dataset, decoding=decoding)
            supplies[name] = _Embedded(FeatureStore(name, source, dataset.num_images, embedder, cache), self._budget)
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


class _Embedded:
    """A store as a `Supply`."""

    def __init__(self, store: FeatureStore, budget: Budget) -> None:
        self._store, self._budget, self.num_images = store, budget, store.num_images

    def layout(self, readout: Readout) -> Layout:
        return self._store.embedder.layout(readout)

    def identify(self, images: np.ndarray) -> None:
        self._store.identify(images)

    def hashes(self, images: np.ndarray) -> bytes:
        return self._store.hashes.joined(images)

    def provide(self, requests: Iterable[Request]) -> None:
        embed_together(self._store, requests, self._budget.host)

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        return self._store.rows(images, column)
