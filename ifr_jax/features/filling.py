"""The input path: images are read and decoded once, on all cores and ahead of the device, and end in the cache."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.core.readouts import POOLED, Readout
from ifr_jax.data.images import check_header
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.columns import Column
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.hashes import Hashes
from ifr_jax.features.originals import Source, content_hash
from ifr_jax.features.views import View
from ifr_jax.runtime.threads import chunks, in_threads, num_readers, pipeline

THUMBNAIL, THUMBNAIL_SIZE = "thumbnail", 64

_READ_AT_ONCE = 8  # By one thread, so that handing out the work costs little beside it.
_NOTED_AT_ONCE = 1024


class _Loaded(NamedTuple):
    """An image, with the columns that the cache lacks of it. Without any, it is not decoded."""

    image: int
    columns: list[Column]
    pixels: np.ndarray | None


class _Batch(NamedTuple):
    """Images for one pass of the backbone."""

    view: View | None
    readouts: tuple[Readout, ...]
    members: list[_Loaded]


class Filler(NamedTuple):
    """Computes entries of the cache for one collection. A thumbnail, if those are kept, goes with `POOLED`."""

    source: Callable[[int], Source]
    hashes: Hashes
    embedder: Embedder
    cache: FeatureCache
    keeps_thumbnails: bool

    def kind(self, column: Column) -> str:
        """Returns the column's name in the cache."""
        kind = self.embedder.layout(column.readout).kind
        return kind if column.view is None else f"{kind} of {column.view}"

    def holds(self, column: Column, images: np.ndarray) -> np.ndarray:
        """Tells for each image whether the cache is known to have this column of it."""
        is_held = self.hashes.is_known[images]
        kinds = [self.kind(column), *([THUMBNAIL] if self._has_thumbnail(column) else [])]
        for kind in kinds:
            is_held[is_held] = self.cache.holds(kind, self.hashes.of(images[is_held]))
        return is_held

    def fill(self, images: np.ndarray, lacking: Mapping[Column, np.ndarray]) -> Iterator[int]:
        """Hashes the images, and computes each column for those that its mask over them marks. Yields counts."""

        def load(places: list[int]) -> list[_Loaded]:
            wanted = [[column for column, mask in lacking.items() if mask[place]] for place in places]
            return self._load(images[places], wanted)

        counts: collections.deque[int] = collections.deque()

        def counted(runs: Iterable[list[_Loaded]]) -> Iterator[_Loaded]:
            for run in runs:
                counts.append(len(run))
                yield from run

        runs = in_threads(load, chunks(range(len(images)), _READ_AT_ONCE), num_readers())
        with contextlib.closing(runs):
            for _ in pipeline(self._embed, self._batches(counted(runs))):
                yield sum(counts.popleft() for _ in range(len(counts)))
        yield sum(counts)

    def _load(self, images: np.ndarray, wanted: list[list[Column]]) -> list[_Loaded]:
        """Reads each image, and decodes it unless its content turns out to be in the cache."""
        loaded = []
        for image, columns in zip(images.tolist(), wanted, strict=True):
            source = self.source(image)
            content = source.read()
            self.hashes.set(image, content_hash(content))
            loaded.append((source, content))
        held = {column: self.holds(column, images) for column in set().union(*wanted)}
        raise NotImplementedError
