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
    """What to call an image in a message, and how to get its encoded bytes or RGB pixels, or else an `InputError`."""

    name: str
    read: Callable[[], Content]

    def load(self) -> Image.Image:
        """Returns the RGB pixels."""
        content = self.read()
        return decode(content, self.name) if isinstance(content, bytes) else content


def source_in(dataset: Dataset, number: int) -> Source:
    """Returns one of a dataset's images."""
    return Source(dataset.locate(number), functools.partial(dataset.read, number))


def content_hash(content: Content) -> bytes:
    """Returns what the cache and stored results know an image by."""
    data = content if isinstance(content, bytes) else f"pixels {content.size} ".encode() + content.tobytes()
    return hashlib.sha256(data).digest()[:HASH_BYTES]
