"""The features of one collection of images, each computed once and then read from the cache."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from ifr_jax.core.method import Needs
from ifr_jax.core.readouts import IMAGES, MAPS, MOMENTS, POOLED, Readout
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support
from ifr_jax.data.images import check_header, decode
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.originals import HASH_BYTES, Source, content_hash
from ifr_jax.features.views import View, views_of
from ifr_jax.runtime.progress import progress_bar
from ifr_jax.runtime.threads import chunks, in_threads, num_readers, pipeline

THUMBNAIL_SIZE = 64

_THUMBNAIL = "thumbnail"  # Its kind in the cache.
_ALWAYS_STORED = (POOLED, MOMENTS)
"""These are small, so they are stored for every embedded image, and spare a later method a pass."""

_MAX_CHECKED_WHOLE = 20_000
"""In a collection up to this size, a file that is no image is an error whether or not it is used."""

_CHECKED_AT_ONCE = 64
_QUIET_SECONDS = 3  # Shorter work shows no progress bar.


class Request(NamedTuple):
    """One readout of some images, or of one view of them."""

    readout: Readout
    images: np.ndarray
    view: View | None = None


def requests_for(needs: Needs, seed: int, support: np.ndarray, others: np.ndarray) -> list[Request]:
    """Returns what a method reads of a support, and of the images that it is given besides."""
    plain = Request(needs.representation, np.concatenate([support, others]))
    return [plain, *(Request(MAPS, support, view) for view in views_of(needs, seed))]


class FeatureStore:
    """Call `admit` with the images to use, then `embed` what is needed of them, then read it.

    Images are known by their numbers. Memory holds 24 bytes for each admitted one.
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
    ) -> None:
        self._name, self._source, self._num_images = name, source, num_images
        self._embedder, self._cache, self._keeps_thumbnails = embedder, cache, keeps_thumbnails
        self._admitted, self._hashes = np.zeros(0, int), np.zeros((0, HASH_BYTES), np.uint8)

    def admit(self, images: Iterable[np.ndarray], *, decodes: bool) -> None:
        """Hashes the images, and refuses a file that is no image before any long work.

        Args:
            images: Arrays of numbers, which may repeat.
            decodes: Whether to try decoding the new ones, which also finds a file that was cut short.
        """
        is_used = np.zeros(self._num_images, bool)
        for some in images:
            is_used[some] = True
        self._admitted = np.flatnonzero(is_used)
        self._hashes = np.zeros((len(self._admitted), HASH_BYTES), np.uint8)
        known_kind = self._kind(MOMENTS)

        def check(image: int) -> None:
            source = self._source(image)
            content = source.read()
            if is_used[image]:
                digest = content_hash(content)
                self._hashes[self._rows(image)] = np.frombuffer(digest, np.uint8)
                if self._cache.has(known_kind, digest):
                    return
            if isinstance(content, bytes):
                (decode if decodes and is_used[image] else check_header)(content, source.name)

        def check_batch(batch: list[int]) -> int:
            for image in batch:
                check(image)
            return len(batch)

        checked = range(self._num_images) if self._num_images <= _MAX_CHECKED_WHOLE else self._admitted
        with progress_bar(f"{self._name}: checking", len(checked), "image", delay=_QUIET_SECONDS, leave=False) as bar:
            for count in in_threads(check_batch, chunks(map(int, checked), _CHECKED_AT_ONCE), num_readers()):
                bar.update(count)

    def hashes(self, images: Sequence[int] | np.ndarray) -> list[bytes]:
        """Returns a hash of each admitted image's content."""
        return [row.tobytes() for row in self._hashes[self._rows(images)]]

    def embed(self, requests: Iterable[Request]) -> None:
        """Fills the cache for the requests, with one pass of the backbone for each image and view."""
        jobs = [
            (view, readouts, self._missing(images, view, readouts)) for view, readouts, images in self._jobs(requests)
        ]
        total = sum(len(images) for _, _, images in jobs)
        # While one thread's batch is in the backbone, another's is being decoded.
        with (
            progress_bar(f"{self._name}: embedding", total, "image", delay=_QUIET_SECONDS) as bar,
            ThreadPoolExecutor(num_readers()) as readers,
        ):
            for view, readouts, images in jobs:
                work = functools.partial(self._embed_batch, view=view, readouts=readouts, readers=readers)
                for count in pipeline(work, chunks(map(int, images), self._embedder.batch_size)):
                    bar.update(count)

    def read(self, images: np.ndarray, readout: Readout, view: View | None = None) -> Features:
        """Returns embedded images' features, in NumPy. The backbone's input is too large to store, so it is decoded."""
        if readout == IMAGES:
            return self._embedder.preprocessing.normalise(np.stack([self.pixels(int(image)) for image in images]))
        entries = self._cache.read(self._kind(readout, view), self.hashes(images))
        return self._embedder.layout(readout).unpack(entries)

    def read_support(self, images: np.ndarray, labels: np.ndarray, needs: Needs, seed: int = 0) -> Support:
        """Returns embedded images as the support of a method with these needs. Every class must have an image."""
        views = [self.read(images, MAPS, view) for view in views_of(needs, seed)]
        features = self.read(images, needs.representation)
        return Support(features, labels, int(labels.max()) + 1, np.stack(views) if views else None)

    def thumbnails(self, images: np.ndarray) -> np.ndarray:
        """Returns what the backbone saw of embedded images, small and in bytes, from a store that keeps that."""
        entries = self._cache.read(_THUMBNAIL, self.hashes(images))
        return np.frombuffer(b"".join(entries), np.uint8).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)

    def pixels(self, image: int) -> np.ndarray:
        """Decodes and resizes an image."""
        return self._embedder.preprocessing.resize(self._source(image).load())

    def _rows(self, images: int | Sequence[int] | np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(self._admitted, images))

    def _kind(self, readout: Readout, view: View | None = None) -> str:
        kind = self._embedder.layout(readout).kind
        return kind if view is None else f"{kind} of {view}"

    def _jobs(self, requests: Iterable[Request]) -> Iterator[tuple[View | None, list[Readout], np.ndarray]]:
        """Groups the requested images by their view, and by all the readouts that are wanted of it."""
        wanted: dict[View | None, dict[Readout, np.ndarray]] = collections.defaultdict(dict)
        for readout, images, view in requests:
            if readout != IMAGES:
                is_wanted = wanted[view].setdefault(readout, np.zeros(len(self._admitted), bool))
                is_wanted[self._rows(images)] = True

        for view, by_readout in wanted.items():
            table = np.stack(list(by_readout.values()), axis=1)
            for choice in np.unique(table[table.any(axis=1)], axis=0):
                chosen = list(itertools.compress(by_readout, choice))
                readouts = list(dict.fromkeys([*_ALWAYS_STORED, *chosen])) if view is None else chosen
                yield view, readouts, self._admitted[(table == choice).all(axis=1)]

    def _missing(self, images: np.ndarray, view: View | None, readouts: Sequence[Readout]) -> np.ndarray:
        kinds = [self._kind(readout, view) for readout in readouts]
        if self._keeps_thumbnails and view is None:
            kinds.append(_THUMBNAIL)
        digests = (self._hashes[row].tobytes() for row in self._rows(images))
        is_stored = np.fromiter((all(self._cache.has(kind, digest) for kind in kinds) for digest in digests), bool)
        return images[~is_stored]

    def _embed_batch(self, images: list[int], view: View | None, readouts: Sequence[Readout], readers: Executor) -> int:
        pixels, hashes = list(readers.map(self.pixels, images)), self.hashes(images)
        columns = {}
        for readout, features in zip(readouts, self._embedder(pixels, readouts, view, hashes), strict=True):
            columns[self._kind(readout, view)] = self._embedder.layout(readout).pack(features)
        if self._keeps_thumbnails and view is None:
            columns[_THUMBNAIL] = list(map(_thumbnail, pixels))
        self._cache.write((kind, *entry) for kind, rows in columns.items() for entry in zip(hashes, rows, strict=True))
        return len(images)


def _thumbnail(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(np.rint(255 * pixels).astype(np.uint8))
    return image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR).tobytes()
