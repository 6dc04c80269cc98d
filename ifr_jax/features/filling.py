"""The input path: images are read and decoded once, on all cores and ahead of the device, and end in the cache."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from ifr_jax.backbones.joint_preprocessing import Inputs, shown_input
from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.core.readouts import MOMENTS, POOLED, Readout
from ifr_jax.data.images import check_header
from ifr_jax.errors import InputError
from ifr_jax.features.cache import CacheError, FeatureCache
from ifr_jax.features.columns import Column
from ifr_jax.features.decoding import Decoder, decoder
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.hashes import Hashes
from ifr_jax.features.originals import Source, content_hash
from ifr_jax.features.views import View
from ifr_jax.runtime.threads import chunks, in_threads, num_readers, pipeline

THUMBNAIL, THUMBNAIL_SIZE = "thumbnail", 64

_ALWAYS_STORED = (POOLED, MOMENTS)
"""These are small, so they are stored for every embedded image, and spare a later method a pass."""

_READ_AT_ONCE = 16  # By one thread, so that handing out the work costs little beside it.
_NOTED_AT_ONCE = 1024  # Images of which only the hash is new.


class _Loaded(NamedTuple):
    """An image, with the columns that the cache lacks of it. Without any, it is not decoded."""

    image: int
    columns: list[Column]
    pixels: Inputs | None


class _Batch(NamedTuple):
    """Images for one pass of the backbone."""

    view: View | None
    readouts: tuple[Readout, ...]
    members: list[_Loaded]
    counted: list[int]


class Filler(NamedTuple):
    """Computes entries of the cache for one collection. A thumbnail, if those are kept, goes with `POOLED`.

    An image that cannot be read is noted in `unreadable`, or is an error if that is None.
    """

    source: Callable[[int], Source]
    hashes: Hashes
    embedder: Embedder
    cache: FeatureCache
    keeps_thumbnails: bool
    unreadable: dict[int, InputError] | None

    def kind(self, column: Column) -> str:
        """Returns the column's name in the cache."""
        kind = self.embedder.layout(column.readout).kind
        return kind if column.view is None else f"{kind} of {column.view}"

    def holds(self, column: Column, images: np.ndarray) -> np.ndarray:
        """Tells for each image whether the cache is known to have this column of it."""
        is_held = self.hashes.is_known[images]
        kinds = [self.kind(column), *([THUMBNAIL] if self.keeps_thumbnails and column == Column(POOLED) else [])]
        for kind in kinds:
            is_held[is_held] = self.cache.holds(kind, self.hashes.of(images[is_held]))
        return is_held

    def fill(self, images: np.ndarray, lacking: Mapping[Column, np.ndarray]) -> Iterator[int]:
        """Hashes the images, and computes each column for those that its mask over them marks. Yields counts."""

        def load(places: list[int]) -> list[_Loaded]:
            try:
                return self._load(images[places], {column: mask[places] for column, mask in lacking.items()}, decode)
            except InputError as error:
                if self.unreadable is None or isinstance(error, CacheError):
                    raise
                if len(places) > 1:
                    return [loaded for place in places for loaded in load([place])]
                self.unreadable[images[places[0]].item()] = error
                return []

        num_decoded = len(images) if lacking else 0
        with decoder(self.embedder.preprocessing, num_decoded, self.embedder.budget.host) as decode:
            runs = in_threads(load, chunks(range(len(images)), _READ_AT_ONCE), num_readers())
            with contextlib.closing(runs):
                yield from pipeline(self._store, self._batches(itertools.chain.from_iterable(runs)))

    def _load(self, images: np.ndarray, lacking: Mapping[Column, np.ndarray], decode: Decoder) -> list[_Loaded]:
        """Reads each image, and decodes it unless its content turns out to be in the cache."""
        originals = [self.source(image).original() for image in images.tolist()]
        for image, original in zip(images, originals, strict=True):
            self.hashes.set(image, content_hash(original.content, original.decoding))
        lacking = {column: mask & ~self.holds(column, images) for column, mask in lacking.items() if mask.any()}
        columns = [[column for column, mask in lacking.items() if mask[place]] for place in range(len(images))]

        for (content, name, _), wanted in zip(originals, columns, strict=True):
            if not wanted and isinstance(content, bytes):
                check_header(content, name)
        pixels = iter(decode(list(itertools.compress(originals, columns))))
        pairs = zip(images.tolist(), columns, strict=True)
        return [_Loaded(image, wanted, next(pixels) if wanted else None) for image, wanted in pairs]

    def _batches(self, images: Iterable[_Loaded]) -> Iterator[_Batch]:
        """Sorts images into batches, one for each of their views. An image is counted in its first."""
        filling: dict[tuple[View | None, tuple[Readout, ...]], _Batch] = {}
        for loaded in images:
            for turn, job in enumerate(_jobs(loaded.columns)):
                batch = filling.setdefault(job, _Batch(*job, [], []))
                batch.members.append(loaded)
                if turn == 0:
                    batch.counted.append(loaded.image)
                if len(batch.members) == (self.embedder.batch_size if batch.readouts else _NOTED_AT_ONCE):
                    yield filling.pop(job)
        yield from filling.values()

    def _store(self, batch: _Batch) -> int:
        entries = self.hashes.entries(batch.counted)
        if batch.readouts:
            hashes = self.hashes.of([member.image for member in batch.members])
            for kind, values in self._embed(batch, hashes):
                entries += [(kind, key, value.tobytes()) for key, value in zip(hashes, values, strict=True)]
        self.cache.write(entries)
        return len(batch.counted)

    def _embed(self, batch: _Batch, hashes: list[bytes]) -> Iterator[tuple[str, Iterable[np.ndarray]]]:
        pixels = [member.pixels for member in batch.members]
        results = self.embedder(pixels, batch.readouts, batch.view, hashes)
        for readout, features in zip(batch.readouts, results, strict=True):
            yield self.kind(Column(readout, batch.view)), self.embedder.layout(readout).pack(features)
        if self.keeps_thumbnails and batch.view is None:
            yield THUMBNAIL, map(_thumbnail, pixels)


def _jobs(columns: list[Column]) -> list[tuple[View | None, tuple[Readout, ...]]]:
    """Returns the passes that give the columns, each as its view and readouts. No column gives one empty pass."""
    by_view: dict[View | None, list[Readout]] = {}
    for readout, view in columns:
        by_view.setdefault(view, list(_ALWAYS_STORED) if view is None else []).append(readout)
    return [(view, tuple(dict.fromkeys(readouts))) for view, readouts in by_view.items()] or [(None, ())]


def _thumbnail(pixels: Inputs) -> np.ndarray:
    image = Image.fromarray(np.rint(255 * as_fractions(shown_input(pixels))).astype(np.uint8))
    return np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))
