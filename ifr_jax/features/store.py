"""The features of one collection of images, each computed once and then read from the cache."""

import collections
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ifr_jax.backbones.joint_preprocessing import Inputs
from ifr_jax.core.method import Needs
from ifr_jax.core.readouts import IMAGES, MAPS, POOLED, Readout
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.columns import Column, Request
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.filling import THUMBNAIL, THUMBNAIL_SIZE, Filler
from ifr_jax.features.hashes import Hashes
from ifr_jax.features.layout import STORED_TYPE
from ifr_jax.features.originals import Source
from ifr_jax.features.views import View, views_of
from ifr_jax.runtime.progress import progress_bar
from ifr_jax.runtime.threads import in_threads, num_readers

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
