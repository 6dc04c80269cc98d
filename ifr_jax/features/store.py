"""The features of one collection of images, each computed once and then read from the cache.

Images are read and decoded on all cores, ahead of the device. In a run of several processes, each image passes through
the backbone on one of them, which sends its features to the others.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.backbones.preprocessing import Inputs
from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED, Features, Readout
from ifr_jax.core.support import Support
from ifr_jax.data.images import check_header
from ifr_jax.errors import InputError
from ifr_jax.features.cache import CacheError, Column, FeatureCache, Hashes, Request
from ifr_jax.features.decoding import Decoder, Source, content_hash, decoder
from ifr_jax.features.embedder import STORED_TYPE, Embedder, View, views_of
from ifr_jax.features.signatures import DIGEST_BYTES, Signature
from ifr_jax.runtime import hosts
from ifr_jax.runtime.devices import chunks, in_threads, num_readers, pipeline
from ifr_jax.runtime.progress import progress_bar

SIGNATURE = "signature"

Masks = Mapping[Column, np.ndarray]
"""For each column, a boolean for every image of the collection."""

_ALWAYS_STORED = (POOLED, MOMENTS)  # These are small, and spare a later method a pass through the backbone.
_READ_AT_ONCE = 16  # By one thread, so that handing out the work costs little beside it.
_HASHES_AT_ONCE = 1024  # Stored together, for images of which nothing else is new.
_QUIET_SECONDS = 3  # Shorter work shows no progress bar.
_ROUND_BYTES = 2**27  # What a process receives at once, from all the others.
_COPIES_OF_A_ROUND = 8  # As it is packed, gathered and unpacked.


class _Loaded(NamedTuple):
    """An image that has been read, and the columns that the cache lacks of it. With none, it has no pixels."""

    image: int
    columns: list[Column]
    pixels: Inputs | None


class _Batch(NamedTuple):
    """Images for one pass of the backbone. `new` are those that were in no earlier batch."""

    view: View | None
    readouts: tuple[Readout, ...]
    members: list[_Loaded]
    new: list[int]


class FeatureStore:
    """Call `embed` with what is needed of some images, then `read` it. Images are known by their numbers.

    If the cache proves damaged, or another process empties it, what is read is computed again.

    Attributes:
        unreadable: The error of each image that could not be read, in a store that `is_lenient`. Any other raises it.
    """

    def __init__(
        self,
        name: str,
        source: Callable[[int], Source],
        num_images: int,
        embedder: Embedder,
        cache: FeatureCache,
        *,
        keeps_signatures: bool = False,
        is_lenient: bool = False,
    ) -> None:
        self.name, self.num_images, self.embedder, self.cache = name, num_images, embedder, cache
        self.hashes = Hashes(source, num_images, cache)
        self.unreadable: dict[int, InputError] = {}
        self._source, self._keeps_signatures, self._is_lenient = source, keeps_signatures, is_lenient

    def embed(self, requests: Iterable[Request]) -> None:
        """Fills the cache for the requests, with one pass of the backbone for each image and view."""
        self._embed(self._masks(requests))

    def embed_together(self, requests: Iterable[Request]) -> None:
        """Like `embed`, but the processes of a run share the work. Each must call this, with any requests it has."""
        masks = self._masks(requests)
        if jax.process_count() > 1:
            lacking = self.cache.repairing(lambda: self._lacking(masks))
            lacking = {column: mask for column, mask in lacking.items() if column.readout != IMAGES}
            share = self._own_share(lacking)
            self._embed(share)
            self._exchange(share, lacking)
        self._embed(masks)

    def identify(self, images: np.ndarray) -> None:
        """Finds the images' hashes, reading those that are new or changed, and refuses a file that is no image."""
        self._embed(self._masks([Request(IMAGES, images)]), "checking")

    def read(self, images: np.ndarray, readout: Readout, view: View | None = None) -> Features:
        """Returns embedded images' features, in NumPy."""
        return self.embedder.layout(readout).unpack(self.rows(images, Column(readout, view)))

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        """Returns the same as one row for each image. The backbone's input is too large to store, so it is decoded."""
        layout = self.embedder.layout(column.readout)
        if column.readout == IMAGES:
            pixels = np.stack(list(in_threads(self.pixels, images.tolist(), num_readers())))
            return layout.pack(self.embedder.preprocessing.normalise(pixels))
        joined = b"".join(self._entries(images, column, self._kind(column)))
        return np.frombuffer(joined, STORED_TYPE).reshape(-1, layout.width)

    def read_support(self, images: np.ndarray, labels: np.ndarray, needs: Needs, seed: int = 0) -> Support:
        """Returns embedded images as the support of a method with these needs. Every class must have an image."""
        views = [self.read(images, MAPS, view) for view in views_of(needs, seed)]
        features = self.read(images, needs.representation)
        return Support(features, labels, int(labels.max()) + 1, np.stack(views) if views else None)

    def signatures(self, images: np.ndarray) -> list[Signature]:
        """Returns the signatures of embedded images, if the store `keeps_signatures`."""
        entries = self._entries(images, Column(POOLED), SIGNATURE)
        return [Signature(entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]) for entry in entries]

    def pixels(self, image: int) -> Inputs:
        """Decodes and resizes an image."""
        return self.embedder.preprocessing.resize(self._source(image).load())

    def _kind(self, column: Column) -> str:
        """Returns the column's name in the cache."""
        kind = self.embedder.layout(column.readout).kind
        return kind if column.view is None else f"{kind} of {column.view}"

    def _entries(self, images: np.ndarray, column: Column, kind: str) -> list[bytes]:
        """Returns the images' entries of one kind. If any has gone, it embeds the column again."""

        def read() -> list[bytes]:
            entries = self.cache.read(kind, self.hashes.of(images))
            if None in entries:
                self.embed([Request(column.readout, images, column.view)])
                entries = self.cache.read(kind, self.hashes.of(images))
            if None in entries:
                raise self.cache.damage("an entry has gone")
            return [entry for entry in entries if entry is not None]

        return self.cache.repairing(read)

    def _masks(self, requests: Iterable[Request]) -> Masks:
        masks: dict[Column, np.ndarray] = collections.defaultdict(lambda: np.zeros(self.num_images, bool))
        for readout, images, view in requests:
            masks[Column(readout, view)][images] = True
        return masks

    def _embed(self, masks: Masks, activity: str = "embedding") -> None:
        def fill() -> None:
            lacking = self._lacking(masks)
            images = _in_any(lacking)
            to_compute = {column: mask for column, mask in lacking.items() if column.readout != IMAGES}
            with decoder(self.embedder.preprocessing, len(_in_any(to_compute)), self.embedder.budget.host) as decode:
                some_images = chunks(images.tolist(), _READ_AT_ONCE)
                loaded = in_threads(lambda some: self._load(some, to_compute, decode), some_images, num_readers())
                with contextlib.closing(loaded):
                    batches = self._batches(itertools.chain.from_iterable(loaded))
                    self._show_progress(activity, len(images), pipeline(self._store, batches))

        self.cache.repairing(fill)

    def _lacking(self, masks: Masks) -> Masks:
        """Returns the part of the masks that the cache is not known to hold. It reads no image."""
        images = _in_any(masks)
        self._show_progress("looking up", len(images), self.hashes.recall(images))
        lacking = {column: mask.copy() for column, mask in masks.items()}
        for column, mask in lacking.items():
            mask[mask] = ~self._holds(column, np.flatnonzero(mask))
        return lacking

    def _holds(self, column: Column, images: np.ndarray) -> np.ndarray:
        """Tells for each image whether its hash is known, and the cache has this column of it (IMAGES aside)."""
        is_held = self.hashes.is_known[images]
        if column.readout != IMAGES:
            is_held[is_held] = self.cache.holds(self._kind(column), self.hashes.of(images[is_held]))
        if self._keeps_signatures and column == Column(POOLED):
            is_held[is_held] = self.cache.holds(SIGNATURE, self.hashes.of(images[is_held]))
        return is_held

    def _load(self, numbers: list[int], wanted: Masks, decode: Decoder) -> list[_Loaded]:
        """Reads and hashes some images, and decodes those whose content does not turn out to be in the cache."""
        try:
            images, originals = np.array(numbers), [self._source(image).original() for image in numbers]
            for image, original in zip(numbers, originals, strict=True):
                self.hashes.set(image, content_hash(original.content, original.decoding))
            lacking = {c: mask[images] & ~self._holds(c, images) for c, mask in wanted.items() if mask[images].any()}
            columns = [[column for column, mask in lacking.items() if mask[place]] for place in range(len(images))]
            for (content, name, _), own in zip(originals, columns, strict=True):
                if not own and isinstance(content, bytes):
                    check_header(content, name)
            pixels = iter(decode(list(itertools.compress(originals, columns))))
        except InputError as error:
            if not self._is_lenient or isinstance(error, CacheError):
                raise
            if len(numbers) > 1:  # One at a time, to find which are unreadable.
                return [loaded for image in numbers for loaded in self._load([image], wanted, decode)]
            self.unreadable[numbers[0]] = error
            return []
        return [_Loaded(image, own, next(pixels) if own else None) for image, own in zip(numbers, columns, strict=True)]

    def _batches(self, images: Iterable[_Loaded]) -> Iterator[_Batch]:
        """Sorts images into batches that have one view and one set of readouts. An image is in one for each view."""
        filling: dict[tuple[View | None, tuple[Readout, ...]], _Batch] = {}
        for loaded in images:
            for turn, key in enumerate(_passes(loaded.columns)):
                batch = filling.setdefault(key, _Batch(*key, [], []))
                batch.members.append(loaded)
                if turn == 0:
                    batch.new.append(loaded.image)
                if len(batch.members) == (self.embedder.batch_size if batch.readouts else _HASHES_AT_ONCE):
                    yield filling.pop(key)
        yield from filling.values()

    def _store(self, batch: _Batch) -> int:
        """Embeds a batch, writes its features and hashes to the cache, and returns the number of its new images."""
        hashes, pixels = self.hashes.of([one.image for one in batch.members]), [one.pixels for one in batch.members]
        computed: dict[str, Iterable[np.ndarray]] = {}
        if batch.readouts:
            outputs = self.embedder(pixels, batch.readouts, batch.view, hashes)
            for readout, features in zip(batch.readouts, outputs, strict=True):
                computed[self._kind(Column(readout, batch.view))] = self.embedder.layout(readout).pack(features)
            if self._keeps_signatures and batch.view is None:
                computed[SIGNATURE] = (np.frombuffer(b"".join(Signature.of(own)), np.uint8) for own in pixels)
        entries = self.hashes.entries(batch.new)
        for kind, rows in computed.items():
            entries += [(kind, key, row.tobytes()) for key, row in zip(hashes, rows, strict=True)]
        self.cache.write(entries)
        return len(batch.new)

    def _show_progress(self, activity: str, total: int, counts: Iterable[int]) -> None:
        with progress_bar(f"{self.name}: {activity}", total, "image", delay=_QUIET_SECONDS) as bar:
            for count in counts:
                bar.update(count)

    def _shared_name(self, column: Column) -> str:
        """Returns the column's name among processes. Those whose backbones compile differently share nothing."""
        return f"{self.embedder.fingerprint} {self._kind(column)}"

    def _own_share(self, lacking: Masks) -> Masks:
        """Deals the images that any process lacks of a column to the processes that use it, and returns this one's."""
        everyone = hosts.exchange({self._shared_name(c): np.packbits(mask).tobytes() for c, mask in lacking.items()})
        share = {}
        for column in lacking:
            name = self._shared_name(column)
            users = [process for process, own in enumerate(everyone) if name in own]
            packed = np.bitwise_or.reduce([np.frombuffer(everyone[process][name], np.uint8) for process in users])
            is_own = np.arange(self.num_images) % len(users) == users.index(jax.process_index())
            share[column] = is_own & np.unpackbits(packed, count=self.num_images).astype(bool)
        return share

    def _exchange(self, share: Masks, lacking: Masks) -> None:
        """Sends this process's embedded share to the others, a piece at a time, and stores what it lacks of theirs."""
        round_bytes, pieces = min(_ROUND_BYTES, self.embedder.budget.host // _COPIES_OF_A_ROUND), []
        for column, mask in share.items():
            row_bytes = self.embedder.layout(column.readout).width * STORED_TYPE.itemsize
            size = math.ceil(round_bytes / jax.process_count() / row_bytes) or 1
            pieces += [(column, some) for some in chunks(np.flatnonzero(mask).tolist(), size)]

        def message(column: Column, images: list[int]) -> list:
            rows = [row.tobytes() for row in self.rows(np.array(images), column)]
            return [self._shared_name(column), images, self.hashes.of(images), rows, self.hashes.entries(images)]

        def receive(column: Column, images: list[int], hashes: list[bytes], rows: list[bytes], entries: list) -> None:
            for image, key, row in zip(images, hashes, rows, strict=True):
                if self.hashes.is_known[image] and self.hashes.of([image]) != [key]:
                    raise InputError(f"The hosts have different images of {self.name}; give every host the same ones.")
                if lacking[column][image]:
                    self.hashes.set(image, key)
                    entries.append((self._kind(column), key, row))
            self.cache.repairing(lambda: self.cache.write(entries))

        columns = {self._shared_name(column): column for column in lacking}
        for turn in range(max(hosts.gather(len(pieces)))):
            for name, *content in filter(None, hosts.exchange(message(*pieces[turn]) if pieces[turn:] else None)):
                if name in columns:
                    receive(columns[name], *content)


def _in_any(masks: Masks) -> np.ndarray:
    return np.flatnonzero(np.any(list(masks.values()), axis=0))


def _passes(columns: list[Column]) -> list[tuple[View | None, tuple[Readout, ...]]]:
    """Returns the view and the readouts of each pass that the columns need. No columns give one pass of no readouts."""
    by_view: dict[View | None, list[Readout]] = {}
    for readout, view in columns:
        by_view.setdefault(view, list(_ALWAYS_STORED) if view is None else []).append(readout)
    return [(view, tuple(dict.fromkeys(readouts))) for view, readouts in by_view.items()] or [(None, ())]
