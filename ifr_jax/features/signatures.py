"""What tells an image from others, and is no picture of it: a digest, and a sketch that finds near copies.

Both are made from the pixels that the backbone sees, so neither a file's name nor its format or metadata counts.
"""

import functools
import hashlib
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from ifr_jax.backbones.preprocessing import Inputs, as_fractions, shown_input

THUMBNAIL_SIZE = 64
DIGEST_BYTES = 16
NUM_SUMS = 4
"""How many numbers a sketch has for each cell of a thumbnail."""

_CELL = 8
_CELL_VALUES = _CELL * _CELL * 3
_NUM_CELLS = (THUMBNAIL_SIZE // _CELL) ** 2


class Signature(NamedTuple):
    """Equal pixels have equal digests. The sketch is float32 numbers, as `sketch_of` gives them."""

    digest: bytes
    sketch: bytes

    @classmethod
    def of(cls, pixels: Inputs) -> "Signature":
        """Takes an image as the backbone's preprocessing resizes it."""
        content = b"".join(_in_bytes(own).tobytes() for own in jax.tree.leaves(pixels))
        return cls(hashlib.sha256(content).digest()[:DIGEST_BYTES], sketch_of(thumbnail_of(pixels)).tobytes())


def thumbnail_of(pixels: Inputs) -> np.ndarray:
    """Returns a small copy [64, 64, 3] of resized pixels, in bytes."""
    image = Image.fromarray(_in_bytes(shown_input(pixels)))
    return np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))


def sketch_of(thumbnail: np.ndarray) -> np.ndarray:
    """Returns a thumbnail's contrast, and then four sums with random signs over each cell of 8 x 8 pixels.

    The squared difference of two thumbnails' sums is, on average, the mean squared difference of those cells.
    """
    rows = thumbnail.reshape(-1, _CELL, THUMBNAIL_SIZE // _CELL, _CELL * 3).astype(np.float32)
    cells = rows.swapaxes(1, 2).reshape(_NUM_CELLS, _CELL_VALUES, 1)
    sums = (_signs() @ cells).ravel() / np.sqrt(_CELL_VALUES)
    contrast = np.sqrt(thumbnail.var(axis=(0, 1)).mean())
    return np.append(contrast, sums).astype("<f4")


@functools.cache
def _signs() -> np.ndarray:
    """Sketches are stored, so the signs come from a hash. NumPy's generators may change between its releases."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(_NUM_CELLS * NUM_SUMS * _CELL_VALUES // 8), np.uint8))
    return 2 * bits.reshape(_NUM_CELLS, NUM_SUMS, _CELL_VALUES).astype(np.float32) - 1


def _in_bytes(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else np.rint(255 * as_fractions(pixels)).astype(np.uint8)
