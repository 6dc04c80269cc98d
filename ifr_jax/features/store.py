"""The features of one dataset, each computed once and then read from the cache."""

import functools
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from ifr_jax.core.method import AUGMENTATIONS, Needs
from ifr_jax.core.representations import Features, Moments, Representation
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import check_header, decode
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.embedder import Embedder, View
from ifr_jax.features.execution import chunks, num_threads, progress_bar, run_batches

_MAX_CHECKED_WHOLE = 20_000
"""In a dataset up to this size, a file that is no image is an error whether or not an episode draws it."""


class FeatureStore:
    """Call `admit` with the images to use, then `embed` what is needed of them, then read it.

    Moments are stored for every embedded image: they are small, they give the pooled features, and they are
    what `Method.specialize` reads. Maps are stored only on request.
    """

    def __init__(self, name: str, dataset: Dataset, embedder: Embedder, cache: FeatureCache, seed: int) -> None:
        self._name, self._dataset, self._embedder, self._cache, self._seed = (
            name,
            dataset,
            embedder,
            cache,
            seed,
        )
        self._hashes: dict[int, bytes] = {}

    def admit(self, images: set[int]) -> str:
        """Hashes the images and decodes those that are new, so that a bad file is refused before long work.

        Returns:
            A SHA-256 of the class sizes and of these images, which is all of the dataset that results depend on.
        """
        dataset = self._dataset

        def check(batch: Sequence[int]) -> None:
            for image in batch:
                data = dataset.read(image)
                if image not in images:
                    check_header(data, dataset.locate(image))
                    continue
                self._hashes[image] = hashlib.sha256(data).digest()[:16]
                if not self._has(image, Representation.MOMENTS, None):
                    decode(data, dataset.locate(image))

        checked = range(dataset.num_images) if dataset.num_images <= _MAX_CHECKED_WHOLE else sorted(images)
        with progress_bar(f"{self._name}: checking", len(checked), "image", delay=5, leave=False) as bar:
            run_batches(check, chunks(checked, 64), bar, num_threads())
        sizes = repr(list(dataset.class_sizes.values())).encode()
        return hashlib.sha256(sizes + b"".join(self._hashes[image] for image in sorted(images))).hexdigest()

    def embed(self, requests: Iterable[tuple[Needs, set[int], set[int]]]) -> None:
        """Fills the cache for each (needs, support images, query images), with one pass for each image."""
        originals: dict[int, Representation] = {}
        richest: dict[View | None, dict[int, Representation]] = {None: originals}
        for needs, support, query in requests:
            for image in support | query:
                originals[image] = max(needs.representation, originals.get(image, Representation.MOMENTS))
            for copy in self._views(needs):
                richest.setdefault(copy, {}).update(dict.fromkeys(support, Representation.MAPS))

        jobs = {}
        for view, wanted in richest.items():
            for representation in (Representation.MAPS, Representation.MOMENTS):
                missing = [i for i, r in wanted.items() if r == representation and not self._has(i, r, view)]
                jobs[view, representation] = sorted(missing)

        with progress_bar(f"{self._name}: embedding", sum(map(len, jobs.values())), "image") as bar:
            for (view, representation), images in jobs.items():
                work = functools.partial(self._embed_batch, view=view, representation=representation)
                run_batches(work, chunks(images, self._embedder.batch_size), bar, num_threads())

    def read(self, images: Iterable[int], representation: Representation, view: View | None = None) -> Features:
        """Returns embedded images' features, in NumPy."""
        stored = max(representation, Representation.MOMENTS)
        entries = self._cache.read(_kind(stored, view), [self._hashes[image] for image in images])
        values = np.frombuffer(b"".join(entries), "<f4")
        if stored == Representation.MAPS:
            return values.reshape(len(entries), *self._embedder.map_shape)
        return representation.of(Moments(*values.reshape(len(entries), 2, -1).swapaxes(0, 1)))

    def read_views(self, images: Sequence[int] | np.ndarray, needs: Needs) -> np.ndarray | None:
        """Returns the maps [V, N, H, W, C] of the views that are needed, if any are."""
        views = [self.read(images, Representation.MAPS, view) for view in self._views(needs)]
        return np.stack(views) if views else None

    def _views(self, needs: Needs) -> list[View]:
        names = tuple(name for name in AUGMENTATIONS if name in needs.augmentations)
        return [View(self._seed, number, names) for number in range(needs.num_views)]

    def _has(self, image: int, representation: Representation, view: View | None) -> bool:
        return self._cache.has(_kind(representation, view), self._hashes[image])

    def _embed_batch(self, images: Sequence[int], view: View | None, representation: Representation) -> None:
        dataset, hashes = self._dataset, [self._hashes[image] for image in images]
        pixels = [self._embedder.preprocessing.resize(decode(dataset.read(i), dataset.locate(i))) for i in images]
        forms = (representation,) if view else tuple(sorted({representation, Representation.MOMENTS}))
        entries = []
        for form, features in zip(forms, self._embedder(pixels, hashes, view, forms), strict=True):
            rows = np.stack(features, axis=1) if form == Representation.MOMENTS else features
            entries += [
                (_kind(form, view), h, row.astype("<f4").tobytes()) for h, row in zip(hashes, rows, strict=True)
            ]
        self._cache.write(entries)


def _kind(representation: Representation, view: View | None) -> str:
    of_view = "" if view is None else f" of view {view.number}, seed {view.seed}: {','.join(view.augmentations)}"
    return representation.name.lower() + of_view
