"""What is kept in the cache folder so that a dataset's files need not be gone through again."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ifr_jax.storage import files

_VERSION = 1

_log = logging.getLogger(__name__)


def cached_index(
    cache_dir: Path | None, purpose: object, sources: Sequence[files.File], build: Callable[[], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Returns the arrays of whole numbers that `build` makes from these files, each in its smallest type.

    They are built again if the files have changed or the stored copy is damaged.
    """
    path = cache_dir and cache_dir / "indexes" / f"{cache_key(purpose, [source.path for source in sources])}.npz"
    if path:
        # An archive checks its members' checksums, and a damaged one raises whatever its reader trips on.
        with contextlib.suppress(Exception), open(path, "rb") as file:
            stamp, *arrays = np.load(file).values()
            if stamp == cache_key(sources):
                return arrays
    arrays = [compact(array) for array in build()]
    if path:
        try:
            with files.replacing(path) as file:
                np.savez(file, cache_key(sources), *arrays)
        except OSError as error:
            _log.warning("Cannot keep an index in %s (%s); it will be built again.", path.parent, files.cause(error))
    return arrays


def compact(array: np.ndarray) -> np.ndarray:
    """Returns numbers that are not negative in the smallest type that holds them."""
    return array.astype(np.min_scalar_type(array.max(initial=0)))


def cache_key(*identity: object) -> str:
    """Returns a file name for whatever these values identify."""
    return hashlib.sha256(ascii((_VERSION, identity)).encode()).hexdigest()[:32]
