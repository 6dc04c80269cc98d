"""An image before it is embedded: a file's bytes, or pixels that a user holds in memory."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import PLAIN, Decoding, Pixels, decode, may_be_deep, may_be_drafted
from ifr_jax.data.levels import Numbers

HASH_BYTES = 16

Content = bytes | Pixels | Numbers


class Original(NamedTuple):
    """One image, read but not decoded."""

    content: Content
    name: str
    decoding: Decoding

    def decoded(self) -> Image.Image:
        """Returns the RGB pixels."""
        return decode(self.content, self.name, self.decoding)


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
    decoding: Decoding = PLAIN

    def original(self) -> Original:
        """Reads it."""
        return Original(self.read(), self.name, self.decoding)

    def load(self) -> Image.Image:
        """Returns the RGB pixels."""
        return self.original().decoded()

    def decoded_by(self, decoding: Decoding) -> "Source":
        return self._replace(decoding=decoding)

    def pixel_stamp(self) -> str | None:
        """Returns text that changes whenever the decoded pixels do, without reading them; or None."""
        stamp = self.stamp()
        return stamp if stamp is None or self.decoding == PLAIN else f"{stamp} {self.decoding}"


def source_in(dataset: Dataset, number: int, decoding: Decoding = PLAIN) -> Source:
    """Returns one of a dataset's images."""
    read, stamp = functools.partial(dataset.read, number), functools.partial(dataset.stamp, number)
    return Source(dataset.locate(number), read, stamp, decoding)


def content_hash(content: Content, decoding: Decoding = PLAIN) -> bytes:
    """Returns what the cache and stored results know an image by. A choice counts only if it can change the pixels."""
    hashed = hashlib.sha256(_as_bytes(content))
    if not decoding.trusts_pillow and _may_be_deep(content):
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
