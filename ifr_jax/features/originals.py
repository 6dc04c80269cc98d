"""An image before it is embedded: a file's bytes, or pixels that a user holds in memory."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import decode

HASH_BYTES = 16

Content = bytes | Image.Image


class Source(NamedTuple):
    """One image, not yet read.

    Attributes:
        name: What to call it in a message.
        read: Gives its encoded bytes or RGB pixels, or else raises an `InputError`.
        stamp: Gives text that changes whenever the content does, without reading it; or None.
    """

    name: str
    read: Callable[[], Content]
    stamp: Callable[[], str | None] = lambda: None

    def load(self) -> Image.Image:
        """Returns the RGB pixels."""
        return as_rgb(self.read(), self.name)


def as_rgb(content: Content, name: str) -> Image.Image:
    """Returns the RGB pixels of what a source's `read` gave."""
    return decode(content, name) if isinstance(content, bytes) else content


def source_in(dataset: Dataset, number: int) -> Source:
    """Returns one of a dataset's images."""
    read, stamp = functools.partial(dataset.read, number), functools.partial(dataset.stamp, number)
    return Source(dataset.locate(number), read, stamp)


def content_hash(content: Content) -> bytes:
    """Returns what the cache and stored results know an image by."""
    data = content if isinstance(content, bytes) else f"pixels {content.size} ".encode() + content.tobytes()
    return hashlib.sha256(data).digest()[:HASH_BYTES]
