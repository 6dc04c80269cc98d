"""The features of one collection of images, each computed once and then read from the cache.

The input path: images are read and decoded once, on all cores and ahead of the device, and end in the cache.

Embedding by all the processes of a run: each image passes through the backbone on one, which sends it round.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from ifr_jax.backbones.preprocessing import Inputs, as_fractions, shown_input
from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED, Features, Readout
from ifr_jax.core.support import Support
from ifr_jax.data.images import check_header
from ifr_jax.errors import InputError
from ifr_jax.features.cache import CacheError, Column, FeatureCache, Hashes, Request
from ifr_jax.features.decoding import Decoder, Source, content_hash, decoder
from ifr_jax.features.embedder import STORED_TYPE, Embedder, View, views_of
from ifr_jax.runtime import hosts
from ifr_jax.runtime.devices import chunks, in_threads, num_readers, pipeline
from ifr_jax.runtime.progress import progress_bar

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


_QUIET_SECONDS = 3  # Shorter work shows no progress bar.

Masks = Mapping[Column, np.ndarray]
"""For each column, a boolean for every image of the collection."""


class FeatureStore:
    """Call `embed` with what is needed of some images, then read it. Images are known by their numbers.

    If the cache proves damaged, or another process empties it, all that was asked for is computed again.

    Attributes:
        unreadable: Why each such image could not be embedded, in a store that `is_lenient`. Any other raises the error.
    """

    def __init__(
        self,
        name: str,
        source: Callable[[int], Source],
        num_images: int,
        embedder: Embedder,
        cache: FeatureCache,
        *,
        keeps_thumbnails: bool = False,
        is_lenient: bool = False,
    ) -> None:
        self.name, self.num_images, self.embedder, self.cache = name, num_images, embedder, cache
        self.hashes = Hashes(source, num_images, cache)
        self.unreadable: dict[int, InputError] = {}
        noted = self.unreadable if is_lenient else None
        self._filler = Filler(source, self.hashes, embedder, cache, keeps_thumbnails, noted)
        self._wanted = self._no_masks()

    def identify(self, images: np.ndarray) -> None:
        """Finds the images' hashes, reading those that are new or changed, and refuses a file that is no image."""
        self.embed_masks(self.masks([Request(IMAGES, images)]), "checking")

    def embed(self, requests: Iterable[Request]) -> None:
        """Fills the cache for the requests, with one pass of the backbone for each image and view."""
        self.embed_masks(self.masks(requests))

    def masks(self, requests: Iterable[Request]) -> Masks:
        """Returns which images each column is wanted of, and remembers that."""
        masks = self._no_masks()
        for readout, images, view in requests:
            masks[Column(readout, view)][images] = True
        for column, mask in masks.items():
            self._wanted[column] |= mask
        return masks

    def lacking(self, masks: Masks) -> Masks:
        """Returns the part that the cache is not known to hold. Of the backbone's input it holds only the hash."""

        def look() -> Masks:
            self._show("looking up", self.hashes.recall, self._marked(masks))
            lacking = self._no_masks()
            for column, mask in masks.items():
                images = np.flatnonzero(mask)
                is_input = column.readout == IMAGES
                is_held = self.hashes.is_known[images] if is_input else self._filler.holds(column, images)
                lacking[column][images[~is_held]] = True
            return lacking

        return self.cache.repairing(look)

    def embed_masks(self, masks: Masks, activity: str = "embedding") -> None:
        """Does the work of `embed`."""

        def fill() -> None:
            lacking = self.lacking(masks)
            images = self._marked(lacking)
            stored = {column: mask[images] for column, mask in lacking.items() if column.readout != IMAGES}
            self._show(activity, lambda some: self._filler.fill(some, stored), images)

        self.cache.repairing(fill)

    def kind(self, column: Column) -> str:
        """Returns the column's name in the cache."""
        return self._filler.kind(column)

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        """Returns embedded images' packed features. The backbone's input is too large to store, so it is decoded."""
        layout = self.embedder.layout(column.readout)
        if column.readout == IMAGES:
            pixels = np.stack(list(in_threads(self.pixels, images.tolist(), num_readers())))
            return layout.pack(self.embedder.preprocessing.normalise(pixels))
        return np.frombuffer(self._entries(images, column, self.kind(column)), STORED_TYPE).reshape(-1, layout.width)

    def read(self, images: np.ndarray, readout: Readout, view: View | None = None) -> Features:
        """Returns embedded images' features, in NumPy."""
        return self.embedder.layout(readout).unpack(self.rows(images, Column(readout, view)))

    def read_support(self, images: np.ndarray, labels: np.ndarray, needs: Needs, seed: int = 0) -> Support:
        """Returns embedded images as the support of a method with these needs. Every class must have an image."""
        views = [self.read(images, MAPS, view) for view in views_of(needs, seed)]
        features = self.read(images, needs.representation)
        return Support(features, labels, int(labels.max()) + 1, np.stack(views) if views else None)

    def thumbnails(self, images: np.ndarray) -> np.ndarray:
        """Returns what the backbone saw of embedded images, small and in bytes, from a store that keeps that."""
        joined = self._entries(images, Column(POOLED), THUMBNAIL)
        return np.frombuffer(joined, np.uint8).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)

    def pixels(self, image: int) -> Inputs:
        """Decodes and resizes an image."""
        return self.embedder.preprocessing.resize(self._filler.source(image).load())

    def _entries(self, images: np.ndarray, column: Column, kind: str) -> bytes:
        def read() -> bytes:
            entries = self.cache.read(kind, self.hashes.of(images))
            if None in entries:
                self._wanted[column][images] = True
                self.embed_masks(self._wanted)
                entries = self.cache.read(kind, self.hashes.of(images))
            if None in entries:
                raise self.cache.damage("an entry has gone")
            return b"".join(filter(None, entries))

        return self.cache.repairing(read)

    def _no_masks(self) -> dict[Column, np.ndarray]:
        return collections.defaultdict(lambda: np.zeros(self.num_images, bool))

    def _marked(self, masks: Masks) -> np.ndarray:
        return np.flatnonzero(np.any(list(masks.values()), axis=0))

    def _show(self, activity: str, work: Callable[[np.ndarray], Iterable[int]], images: np.ndarray) -> None:
        with progress_bar(f"{self.name}: {activity}", len(images), "image", delay=_QUIET_SECONDS) as bar:
            for count in work(images):
                bar.update(count)


_ROUND_BYTES = 2**27  # What a process receives at once, from all the others.
_COPIES_OF_A_ROUND = 8  # As it is packed, gathered and unpacked.


def embed_together(store: FeatureStore, requests: Iterable[Request], host_bytes: int) -> None:
    """Does what `store.embed` does. Every process must call this, each with its own requests, if any."""
    masks = store.masks(requests)
    if jax.process_count() > 1:
        lacking = {column: mask for column, mask in store.lacking(masks).items() if column.readout != IMAGES}
        share = _own_share(store, lacking)
        store.embed_masks(share)
        _send_round(store, share, lacking, min(_ROUND_BYTES, host_bytes // _COPIES_OF_A_ROUND))
    store.embed_masks(masks)


def _name(store: FeatureStore, column: Column) -> str:
    """Hosts whose backbones compile differently share nothing."""
    return f"{store.embedder.fingerprint} {store.kind(column)}"


def _own_share(store: FeatureStore, lacking: Masks) -> Masks:
    """Deals the images that any process lacks of a column to the processes that use that column."""
    lists = hosts.exchange({_name(store, column): np.packbits(mask).tobytes() for column, mask in lacking.items()})
    share = {}
    for column in lacking:
        name = _name(store, column)
        users = [process for process, own in enumerate(lists) if name in own]
        packed = np.bitwise_or.reduce([np.frombuffer(lists[process][name], np.uint8) for process in users])
        is_own = np.arange(store.num_images) % len(users) == users.index(jax.process_index())
        share[column] = is_own & np.unpackbits(packed, count=store.num_images).astype(bool)
    return share


def _send_round(store: FeatureStore, share: Masks, lacking: Masks, round_bytes: int) -> None:
    pieces = []
    for column, mask in share.items():
        images = np.flatnonzero(mask)
        num_bytes = len(images) * store.embedder.layout(column.readout).width * STORED_TYPE.itemsize
        num_pieces = min(len(images), math.ceil(num_bytes * jax.process_count() / round_bytes))
        pieces += [(column, some) for some in np.array_split(images, num_pieces)] if num_pieces else []

    by_name = {_name(store, column): column for column in lacking}
    for turn in range(max(hosts.gather(len(pieces)))):
        for name, *content in filter(None, hosts.exchange(_message(store, *pieces[turn]) if pieces[turn:] else None)):
            if name in by_name:
                _receive(store, by_name[name], lacking[by_name[name]], *content)


def _message(store: FeatureStore, column: Column, images: np.ndarray) -> list:
    rows = [row.tobytes() for row in store.rows(images, column)]
    return [_name(store, column), images.tolist(), store.hashes.of(images), rows, store.hashes.entries(images)]


def _receive(
    store: FeatureStore,
    column: Column,
    is_lacking: np.ndarray,
    images: list[int],
    hashes: list[bytes],
    rows: list[bytes],
    stamps: list[tuple[str, bytes, bytes]],
) -> None:
    entries, kind = list(stamps), store.kind(column)
    for image, key, row in zip(images, hashes, rows, strict=True):
        if store.hashes.is_known[image] and store.hashes.of([image]) != [key]:
            raise InputError(f"The hosts have different images of {store.name}; give every host the same ones.")
        if is_lacking[image]:
            store.hashes.set(image, key)
            entries.append((kind, key, row))
    store.cache.repairing(lambda: store.cache.write(entries))
