"""The features of one dataset, each computed once and then read from the cache."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ifr_jax.core.method import Needs
from ifr_jax.core.representations import Features, Representation
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import check_header, decode
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.embedder import Embedder, View, views_of
from ifr_jax.features.execution import chunks, in_threads, num_readers, num_threads, progress_bar

_MAX_CHECKED_WHOLE = 20_000
"""In a dataset up to this size, a file that is no image is an error whether or not an episode draws it."""

_HASH_BYTES = 16
_STORED = (Representation.MOMENTS, Representation.MAPS, Representation.STAGES)


class Request(NamedTuple):
    """What a method needs of one episode's images, and the seed of its views."""

    needs: Needs
    seed: int
    support: np.ndarray
    query: np.ndarray


class FeatureStore:
    """Call `admit` with the images to use, then `embed` what is needed of them, then read it.

    Moments are stored for every embedded image: they are small, they give the pooled features, and they are
    what `Method.specialize` reads. Maps and stages are stored only on request, and images never.
    Memory holds 24 bytes for each admitted image.
    """

    def __init__(self, name: str, dataset: Dataset, embedder: Embedder, cache: FeatureCache) -> None:
        self._name, self._dataset, self._embedder, self._cache = name, dataset, embedder, cache
        self._admitted, self._hashes = np.zeros(0, int), np.zeros((0, _HASH_BYTES), np.uint8)

    def admit(self, images: Iterable[np.ndarray]) -> None:
        """Hashes the images and decodes those that are new, so that a bad file is refused before long work."""
        dataset = self._dataset
        is_used = np.zeros(dataset.num_images, bool)
        for some in images:
            is_used[some] = True
        self._admitted = np.flatnonzero(is_used)
        self._hashes = np.zeros((len(self._admitted), _HASH_BYTES), np.uint8)

        def check(batch: Sequence[int]) -> int:
            for image in map(int, batch):
                data = dataset.read(image)
                if not is_used[image]:
                    check_header(data, dataset.locate(image))
                    continue
                content = hashlib.sha256(data).digest()[:_HASH_BYTES]
                self._hashes[self._rows(image)] = np.frombuffer(content, np.uint8)
                if not self._cache.has(self._kind(Representation.MOMENTS, None), content):
                    decode(data, dataset.locate(image))
            return len(batch)

        checked = np.arange(dataset.num_images) if dataset.num_images <= _MAX_CHECKED_WHOLE else self._admitted
        with progress_bar(f"{self._name}: checking", len(checked), "image", delay=5, leave=False) as bar:
            for count in in_threads(check, chunks(checked, 64), num_readers()):
                bar.update(count)

    def hashes(self, images: Sequence[int] | np.ndarray) -> list[bytes]:
        """Returns a hash of each admitted image's content."""
        return [row.tobytes() for row in self._hashes[self._rows(images)]]

    def embed(self, requests: Iterable[Request]) -> None:
        """Fills the cache for the requests, with one pass of the backbone for each image and view."""
        wanted: dict[View | None, np.ndarray] = {}  # For each admitted image, a bit for each form.

        def want(view: View | None, images: np.ndarray, form: Representation) -> None:
            if view not in wanted:
                wanted[view] = np.zeros(len(self._admitted), np.int8)
            wanted[view][self._rows(images)] |= 1 << form

        for needs, seed, support, query in requests:
            for form in {Representation.MOMENTS, needs.representation} & set(_STORED):
                want(None, np.concatenate([support, query]), form)
            for copy in views_of(needs, seed):
                want(copy, support, Representation.MAPS)

        jobs = {}
        for view, bits in wanted.items():
            for choice in np.unique(bits[bits > 0]):
                forms = tuple(form for form in _STORED if choice & 1 << form)
                jobs[view, forms] = np.fromiter(self._missing(self._admitted[bits == choice], view, forms), int)
        # While one thread's batch is in the backbone, another's is being decoded.
        with (
            progress_bar(f"{self._name}: embedding", sum(map(len, jobs.values())), "image") as bar,
            ThreadPoolExecutor(num_readers()) as readers,
        ):
            for (view, forms), images in jobs.items():
                work = functools.partial(self._embed_batch, view=view, forms=forms, readers=readers)
                for count in in_threads(work, chunks(images, self._embedder.batch_size), max(2, num_threads())):
                    bar.update(count)

    def read(self, images: np.ndarray, representation: Representation, view: View | None = None) -> Features:
        """Returns embedded images' features, in NumPy."""
        if representation == Representation.IMAGES:
            return self._embedder.preprocessing.normalise(np.stack([self._pixels(int(image)) for image in images]))
        form = max(representation, Representation.MOMENTS)
        entries = self._cache.read(self._kind(form, view), self.hashes(images))
        rows = np.frombuffer(b"".join(entries), "<f4").reshape(len(entries), -1)
        return representation.of(self._embedder.layout(form).unpack(rows))

    def read_views(self, images: np.ndarray, needs: Needs, seed: int) -> np.ndarray | None:
        """Returns the maps [V, N, H, W, C] of the views that are needed, if any are."""
        views = [self.read(images, Representation.MAPS, view) for view in views_of(needs, seed)]
        return np.stack(views) if views else None

    def _rows(self, images: int | Sequence[int] | np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(self._admitted, images))

    def _kind(self, form: Representation, view: View | None) -> str:
        of_view = "" if view is None else f" of view {view.number}, seed {view.seed}: {','.join(view.augmentations)}"
        program = f" {self._embedder.layout(form).program}" if form == Representation.STAGES else ""
        return form.name.lower() + program + of_view

    def _missing(self, images: np.ndarray, view: View | None, forms: Sequence[Representation]) -> Iterator[int]:
        kinds = [self._kind(form, view) for form in forms]
        for batch in chunks(images, 1024):
            for image, content in zip(batch, self.hashes(batch), strict=True):
                if not all(self._cache.has(kind, content) for kind in kinds):
                    yield image

    def _pixels(self, image: int) -> np.ndarray:
        return self._embedder.preprocessing.resize(decode(self._dataset.read(image), self._dataset.locate(image)))

    def _embed_batch(
        self, images: Sequence[int], view: View | None, forms: tuple[Representation, ...], readers: Executor
    ) -> int:
        pixels, hashes = list(readers.map(self._pixels, map(int, images))), self.hashes(images)
        entries = []
        for form, features in zip(forms, self._embedder(pixels, forms, view, hashes), strict=True):
            kind, rows = self._kind(form, view), self._embedder.layout(form).pack(features).astype("<f4")
            entries += [(kind, content, row.tobytes()) for content, row in zip(hashes, rows, strict=True)]
        self._cache.write(entries)
        return len(images)
