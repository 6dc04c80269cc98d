"""The features of one collection of images, each computed once and then read from the cache.

Images are read and decoded on all cores, ahead of the device. In a run of several processes, each image passes through
the backbone on one of them, which sends its features to the others.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.backbones.preprocessing import Inputs
from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED, Features, Readout
from ifr_jax.core.support import Support
from ifr_jax.errors import InputError
from ifr_jax.features import workers
from ifr_jax.features.cache import STAMPED, Block, CacheError, Column, FeatureCache, Hashes, Request
from ifr_jax.features.decoding import DatasetSources, Source, as_keys
from ifr_jax.features.embedder import STORED_TYPE, Embedder, View, views_of
from ifr_jax.features.signatures import DIGEST_BYTES, Signature
from ifr_jax.runtime import hosts
from ifr_jax.runtime.devices import chunks, in_threads, num_readers, pipeline
from ifr_jax.runtime.kernels import runs_of
from ifr_jax.runtime.progress import progress_bar

SIGNATURE = "signature"

Masks = Mapping[Column, np.ndarray]
"""For each column, a boolean for every image of the collection."""

_ALWAYS_STORED = (POOLED, MOMENTS)  # These are small, and spare a later method a pass through the backbone.
_READ_AT_ONCE = 16  # By one thread, so that handing out the work costs little beside it.
_READ_BY_A_WORKER = 512
_HASHES_AT_ONCE = 1024  # Stored together, for images of which nothing else is new.
_QUIET_SECONDS = 3  # Shorter work shows no progress bar.
_ROUND_BYTES = 2**27  # What a process receives at once, from all the others.
_COPIES_OF_A_ROUND = 8  # As it is packed, gathered and unpacked.


class _Batch(NamedTuple):
    """Images that have been read, for one pass of the backbone. With no readouts, only their hashes are to be stored.

    Attributes:
        is_new: Whether this is an image's first pass.
    """

    view: View | None
    readouts: tuple[Readout, ...]
    images: np.ndarray
    is_new: np.ndarray
    pixels: Sequence[Inputs]

    def part(self, rows: slice) -> "_Batch":
        return self._replace(images=self.images[rows], is_new=self.is_new[rows], pixels=self.pixels[rows])

    def plus(self, other: "_Batch") -> "_Batch":
        images, is_new = np.append(self.images, other.images), np.append(self.is_new, other.is_new)
        return self._replace(images=images, is_new=is_new, pixels=[*self.pixels, *other.pixels])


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
        return self._stored(images, column, self._kind(column)).view(STORED_TYPE).reshape(-1, layout.width)

    def read_support(self, images: np.ndarray, labels: np.ndarray, needs: Needs, seed: int = 0) -> Support:
        """Returns embedded images as the support of a method with these needs. Every class must have an image."""
        views = [self.read(images, MAPS, view) for view in views_of(needs, seed)]
        features = self.read(images, needs.representation)
        return Support(features, labels, int(labels.max()) + 1, np.stack(views) if views else None)

    def signatures(self, images: np.ndarray) -> list[Signature]:
        """Returns the signatures of embedded images, if the store `keeps_signatures`."""
        entries = map(bytes, self._stored(images, Column(POOLED), SIGNATURE))
        return [Signature(entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]) for entry in entries]

    def pixels(self, image: int) -> Inputs:
        """Decodes and resizes an image."""
        return self.embedder.preprocessing.resize(self._source(image).load())

    def _kind(self, column: Column) -> str:
        """Returns the column's name in the cache."""
        kind = self.embedder.layout(column.readout).kind
        return kind if column.view is None else f"{kind} of {column.view}"

    def _stored(self, images: np.ndarray, column: Column, kind: str) -> np.ndarray:
        """Returns the images' rows of one kind, as bytes. If any has gone, it embeds the column again."""

        def read() -> np.ndarray:
            if (rows := self.cache.rows(kind, self.hashes.contents[images])) is None:
                self.embed([Request(column.readout, images, column.view)])
                rows = self.cache.rows(kind, self.hashes.contents[images])
            if rows is None:
                raise self.cache.damage("an entry has gone")
            return rows

        return self.cache.repairing(read) if len(images) else np.zeros(0, np.uint8)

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
            with contextlib.ExitStack() as stack:
                decode, size = None, _READ_AT_ONCE
                if count := workers.num_workers(len(images), self.embedder.budget.host):
                    decode = stack.enter_context(workers.decoder(count, self._source, self.embedder.preprocessing))
                    if isinstance(self._source, DatasetSources):
                        size = min(max(size, self.embedder.batch_size), _READ_BY_A_WORKER)
                runs = runs_of(images, size) if len(images) else []
                loaded = in_threads(lambda some: self._load(some, to_compute, decode), runs, count or num_readers())
                batches = self._filled(itertools.chain.from_iterable(stack.enter_context(contextlib.closing(loaded))))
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
            is_held[is_held] = self.cache.holds(self._kind(column), self.hashes.contents[images[is_held]])
        if self._keeps_signatures and column == Column(POOLED):
            is_held[is_held] = self.cache.holds(SIGNATURE, self.hashes.contents[images[is_held]])
        return is_held

    def _load(self, images: np.ndarray, wanted: Masks, decode: workers.Decoder | None) -> list[_Batch]:
        """Reads and hashes some images. Those whose content turns out to be in the cache are not embedded again."""
        is_decoded = np.any([np.zeros(len(images), bool), *(mask[images] for mask in wanted.values())], axis=0)
        try:
            if decode is None:
                originals = [self._source(image).original() for image in images.tolist()]
                hashes = as_keys(b"".join(original.hash() for original in originals))
            else:
                hashes, pixels = decode(images, is_decoded)
            self.hashes.set(images, hashes)
            lacking = {c: mask[images] & ~self._holds(c, images) for c, mask in wanted.items() if mask[images].any()}
            if decode is None:
                is_decoded = np.any([np.zeros(len(images), bool), *lacking.values()], axis=0)
                for original in itertools.compress(originals, ~is_decoded):
                    original.check()
                resize = self.embedder.preprocessing.resize_compactly
                pixels = [resize(original.decoded()) for original in itertools.compress(originals, is_decoded)]
        except InputError as error:
            if not self._is_lenient or isinstance(error, CacheError):
                raise
            if len(images) > 1:  # One at a time, to find which are unreadable.
                return [batch for image in images[:, None] for batch in self._load(image, wanted, None)]
            self.unreadable[images.item()] = error
            return []
        return list(_passes(images, lacking, pixels, is_decoded))

    def _filled(self, batches: Iterable[_Batch]) -> Iterator[_Batch]:
        """Joins and splits batches of one view and one set of readouts, so that all but the last are full."""
        filling: dict[tuple[View | None, tuple[Readout, ...]], _Batch] = {}
        for batch in batches:
            key, size = (batch.view, batch.readouts), self.embedder.batch_size if batch.readouts else _HASHES_AT_ONCE
            batch = filling.pop(key).plus(batch) if key in filling else batch
            while len(batch.images) >= size:
                yield batch.part(slice(size))
                batch = batch.part(slice(size, None))
            if len(batch.images):
                filling[key] = batch
        yield from filling.values()

    def _store(self, batch: _Batch) -> int:
        """Embeds a batch, writes its features and hashes to the cache, and returns the number of its new images."""
        computed = {}
        if batch.readouts:
            outputs = self.embedder(batch.pixels, batch.readouts, batch.view, self.hashes.of(batch.images))
            for readout, features in zip(batch.readouts, outputs, strict=True):
                computed[self._kind(Column(readout, batch.view))] = self.embedder.layout(readout).pack(features)
            if self._keeps_signatures and batch.view is None:
                signatures = [b"".join(Signature.of(pixels)) for pixels in batch.pixels]
                computed[SIGNATURE] = np.frombuffer(b"".join(signatures), np.uint8).reshape(len(signatures), -1)
        keys, new = self.hashes.contents[batch.images], batch.images[batch.is_new]
        self.cache.add([self.hashes.block(new), *(Block(kind, keys, rows) for kind, rows in computed.items())])
        return len(new)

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
            numbers = np.array(images)
            arrays = self.hashes.contents[numbers], self.rows(numbers, column), *self.hashes.block(numbers)[1:]
            return [self._shared_name(column), images, *(array.tobytes() for array in arrays)]

        def receive(column: Column, numbers: list[int], hashes: bytes, rows: bytes, *stamped: bytes) -> None:
            images, keys = np.array(numbers), as_keys(hashes)
            if (self.hashes.contents[images] != keys)[self.hashes.is_known[images]].any():
                raise InputError(f"The hosts have different images of {self.name}; give every host the same ones.")
            lacks = lacking[column][images]
            self.hashes.set(images[lacks], keys[lacks])
            block = Block(self._kind(column), keys[lacks], np.frombuffer(rows, np.uint8).reshape(len(keys), -1)[lacks])
            self.cache.repairing(lambda: self.cache.add([block, Block(STAMPED, *map(as_keys, stamped))]))

        columns = {self._shared_name(column): column for column in lacking}
        for turn in range(max(hosts.gather(len(pieces)))):
            for name, *content in filter(None, hosts.exchange(message(*pieces[turn]) if pieces[turn:] else None)):
                if name in columns:
                    receive(columns[name], *content)


def _in_any(masks: Masks) -> np.ndarray:
    return np.flatnonzero(np.any(list(masks.values()), axis=0))


def _passes(images: np.ndarray, lacking: Masks, pixels: Sequence[Inputs], is_decoded: np.ndarray) -> Iterator[_Batch]:
    """Yields a batch for each view and each set of readouts that some of the images lack, and one of the others."""
    is_new = np.ones(len(images), bool)
    for view in dict.fromkeys(column.view for column in lacking):
        masks = {column.readout: mask for column, mask in lacking.items() if column.view == view}
        patterns = np.stack(list(masks.values()), axis=1)
        left = patterns.any(axis=1)
        while left.any():
            pattern = patterns[left.argmax()]
            own = (patterns == pattern).all(axis=1)
            readouts = dict.fromkeys([*(_ALWAYS_STORED if view is None else ()), *itertools.compress(masks, pattern)])
            own_pixels = pixels if own[is_decoded].all() else list(itertools.compress(pixels, own[is_decoded]))
            yield _Batch(view, tuple(readouts), images[own], is_new[own], own_pixels)
            is_new, left = is_new & ~own, left & ~own
    yield _Batch(None, (), images[is_new], is_new[is_new], ())
