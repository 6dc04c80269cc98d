"""Images before they are embedded: reading them, hashing them, measuring their levels and decoding them."""

import dataclasses
import functools
import hashlib
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import Pixels, check_header, decode, may_be_deep, may_be_drafted, read_pixels
from ifr_jax.data.levels import FULL_RANGE, Decoding, Levels, Numbers, levels_of, shared_levels
from ifr_jax.errors import InputError
from ifr_jax.runtime.devices import in_threads, num_readers
from ifr_jax.runtime.progress import activity

HASH_BYTES = 16

Content = bytes | Pixels | Numbers
"""A file's bytes, or pixels that a user holds in memory."""

_TRIED_STAMPS, _SLOW_STAMPS = 16, 0.002  # The seconds that so many may wait in all.
_MAX_PROBED, _MAX_MEASURED = 128, 50_000

_log = logging.getLogger(__name__)


class Original(NamedTuple):
    """One image, read but not decoded. Unlike a `Source`, it can be sent to another process."""

    content: Content
    name: str
    decoding: Decoding

    def decoded(self) -> Image.Image:
        """Returns the RGB pixels."""
        return decode(self.content, self.name, self.decoding.levels, self.decoding.min_side)

    def hash(self) -> bytes:
        return content_hash(self.content, self.decoding)

    def check(self) -> None:
        """Refuses a file that is no image, without decoding it."""
        if isinstance(self.content, bytes):
            check_header(self.content, self.name)


class Source(NamedTuple):
    """One image, not yet read.

    Attributes:
        name: What to call it in a message.
        read: Gives its encoded bytes or its pixels, or else raises an `InputError`.
        stamp: Gives text that changes whenever the content does, without reading it; or None.
    """

    name: str
    read: Callable[[], Content]
    stamp: Callable[[], str | None] = lambda: None
    decoding: Decoding = FULL_RANGE

    def original(self) -> Original:
        """Reads it."""
        return Original(self.read(), self.name, self.decoding)

    def load(self) -> Image.Image:
        """Returns the RGB pixels."""
        return self.original().decoded()

    def decoded_by(self, decoding: Decoding) -> "Source":
        return self._replace(decoding=decoding)


@dataclasses.dataclass(frozen=True)
class DatasetSources:
    """A function from a number to that image of a dataset."""

    dataset: Dataset
    decoding: Decoding = FULL_RANGE

    def __call__(self, number: int) -> Source:
        read, stamp = functools.partial(self.dataset.read, number), functools.partial(self.dataset.stamp, number)
        return Source(self.dataset.locate(number), read, stamp, self.decoding)


def stamp_keys(source: Callable[[int], Source], images: np.ndarray) -> np.ndarray:
    """Returns keys [N, 16] that change whenever the images' pixels do, without reading them. Zeros mean none."""
    if not isinstance(source, DatasetSources):
        return _keys_of(
            lambda image: (stamp := (own := source(image)).stamp()) and stamp + _ending(own.decoding), images
        )
    dataset, ending = source.dataset, _ending(source.decoding)
    stamp_of = dataset.class_stamp or dataset.stamp
    if dataset.class_stamp is None:
        return _keys_of(lambda image: (stamp := stamp_of(image)) and stamp + ending, images)

    starts = np.cumsum([0, *dataset.class_sizes.values()])
    classes, places = np.unique(np.searchsorted(starts, images, side="right") - 1, return_inverse=True)
    keys = _keys_of(lambda number: (stamp := stamp_of(number)) and f"records of {stamp}{ending}", classes)[places]
    keys.view("<i8")[:, 0] ^= (images - starts[classes[places]]) * keys.any(axis=1)
    return keys


def _ending(decoding: Decoding) -> str:
    return "" if decoding is FULL_RANGE else f" {decoding}"


def _keys_of(stamp: Callable[[int], str | None], numbers: np.ndarray) -> np.ndarray:
    """Asks on threads if the storage keeps it waiting, as a bucket does. Otherwise they would only contend."""
    start, busy = time.perf_counter(), time.thread_time()
    stamps, rest = list(map(stamp, numbers[:_TRIED_STAMPS].tolist())), numbers[_TRIED_STAMPS:].tolist()
    waited = time.perf_counter() - start - (time.thread_time() - busy)
    stamps += in_threads(stamp, rest, num_readers()) if waited > _SLOW_STAMPS else map(stamp, rest)
    digests = [hashlib.sha256(own.encode(errors="surrogatepass")).digest() if own else bytes(32) for own in stamps]
    return as_keys(b"".join(digests))[::2]


def as_keys(hashes: bytes) -> np.ndarray:
    """Splits hashes that lie end to end into rows [N, 16]."""
    return np.frombuffer(hashes, np.uint8).reshape(-1, HASH_BYTES)


def content_hash(content: Content, decoding: Decoding = FULL_RANGE) -> bytes:
    """Returns the hash that the cache and results know an image by. It covers the decoding where that affects it."""
    hashed = hashlib.sha256(_as_bytes(content))
    if decoding is not FULL_RANGE and _may_be_deep(content):
        hashed.update(f" {decoding.levels}".encode())
    if decoding.min_side and isinstance(content, bytes) and may_be_drafted(content):
        hashed.update(f" drafted to {decoding.min_side}".encode())
    return hashed.digest()[:HASH_BYTES]


def _as_bytes(content: Content) -> bytes:
    if isinstance(content, Numbers):
        return b"numbers " + _as_bytes(content.values)
    if isinstance(content, np.ndarray):
        return f"samples {content.shape} {content.dtype.str} ".encode() + content.tobytes()
    return content if isinstance(content, bytes) else f"pixels {content.size} ".encode() + content.tobytes()


def _may_be_deep(content: Content) -> bool:
    return may_be_deep(content) if isinstance(content, bytes) else not isinstance(content, Image.Image)


def decoding_for(name: str, dataset: Dataset) -> Decoding:
    """Returns how to read a dataset. Meta-Dataset's are read as that benchmark reads them."""
    if dataset.meta_dataset is not None:
        return FULL_RANGE
    return Decoding(measure_levels(name, DatasetSources(dataset), dataset.num_images))


def measure_levels(name: str, source: Callable[[int], Source], num_images: int) -> tuple[Levels, ...]:
    """Returns what black and white are in a collection's images of more than 8 bits, if a sample shows any."""

    def measure(count: int) -> list[Levels]:
        spread = np.linspace(0, num_images - 1, min(num_images, count)).round().astype(int).tolist()
        return list(filter(None, in_threads(_own_levels, map(source, spread), num_readers())))

    with activity(f"measuring the levels of {name}"):
        own = measure(_MAX_PROBED)
        if own and num_images > _MAX_PROBED:
            own = measure(_MAX_MEASURED)
    shared = shared_levels(own)
    for levels in shared:
        _log.info("%s: reading %s.", name, levels)
    return shared


def _own_levels(source: Source) -> Levels | None:
    try:
        content = source.read()
        if isinstance(content, bytes) and may_be_deep(content):
            content = read_pixels(content, source.name)
    except InputError:  # It is refused when it is needed, if it ever is.
        return None
    return levels_of(content) if isinstance(content, np.ndarray) else None
