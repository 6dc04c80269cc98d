"""What the cache and stored results know images by, found without reading those that have not changed."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.originals import HASH_BYTES, Source
from ifr_jax.runtime.threads import chunks, in_threads, num_readers

_KIND = "hash"  # In the cache, where it is kept under a hash of the image's stamp.
_STAMPS_AT_ONCE = 256

Images = Sequence[int] | np.ndarray


class Hashes:
    """The hashes of a collection's images, as far as they are known. Memory holds 35 bytes for each image.

    Attributes:
        is_known: For each image.
    """

    def __init__(self, source: Callable[[int], Source], num_images: int, cache: FeatureCache) -> None:
        self._source, self._cache = source, cache
        self.is_known, self._is_sought, self._is_stamped = np.zeros((3, num_images), bool)
        self._contents, self._stamps = np.zeros((2, num_images, HASH_BYTES), np.uint8)

    def of(self, images: Images) -> list[bytes]:
        """Returns the hash of each image's content."""
        return _as_keys(self._contents[images])

    def joined(self, images: Images) -> bytes:
        """Returns the same, end to end."""
        return self._contents[images].tobytes()

    def recall(self, images: np.ndarray) -> Iterator[int]:
        """Looks up those that an earlier run read, each once, and yields counts. Call this before reading them."""

        def recall_some(some: list[int]) -> int:
            stamps = {image: stamp for image in some if (stamp := self._source(image).pixel_stamp())}
            keys = [hashlib.sha256(ascii(stamp).encode()).digest()[:HASH_BYTES] for stamp in stamps.values()]
            for image, key, content in zip(stamps, keys, self._cache.read(_KIND, keys), strict=True):
                self._stamps[image], self._is_stamped[image] = np.frombuffer(key, np.uint8), True
                if content is not None:
                    self.set(image, content)
            self._is_sought[some] = True
            return len(some)

        return in_threads(
            recall_some, chunks(images[~self._is_sought[images]].tolist(), _STAMPS_AT_ONCE), num_readers()
        )

    def set(self, image: int, content_hash: bytes) -> None:
        self._contents[image], self.is_known[image] = np.frombuffer(content_hash, np.uint8), True

    def entries(self, images: Images) -> list[tuple[str, bytes, bytes]]:
        """Returns what a cache must hold for `recall` to find these known images."""
        stamped = np.asarray(images, int)[self._is_stamped[images]]
        pairs = zip(_as_keys(self._stamps[stamped]), self.of(stamped), strict=True)
        return [(_KIND, stamp, content) for stamp, content in pairs]


def _as_keys(rows: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in rows]
