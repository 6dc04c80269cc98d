"""The folder in which features, compiled programs and indexes are kept between commands.

It is `$IFR_JAX_CACHE`, or else the system's usual place for a user's caches. Only its owner can read what it holds.
Once that passes `$IFR_JAX_CACHE_GB` gigabytes (50 by default), the oldest of it goes when a command has done its work.
It holds no picture, except that an ArrayRecord file in a bucket must be copied there to be read.
"""

import contextlib
import errno
import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ifr_jax.errors import InputError
from ifr_jax.storage.files import Location, is_remote, local_path

COMPILED, FEATURES, HOSTS, INDEXES, RECEIPTS, SHARDS = "compiled", "features", "hosts", "indexes", "receipts", "shards"

_DEFAULT_GB = 50
_OWNER_ONLY = 0o700
_HASH = "[0-9a-f]" * 32
# A chosen folder may hold a user's files too, so only these names are ever removed.
_EVICTED = (
    f"{COMPILED}/*-{_HASH}*-cache",
    f"{FEATURES}/v*-{_HASH}.sqlite",
    f"{INDEXES}/{_HASH}*",
    f"{SHARDS}/{_HASH}*",
)


class Cached(NamedTuple):
    """A file in the cache, and when it was last changed."""

    time: float
    size: int
    path: Path


def user_cache(chosen: Location | None = None) -> Path:
    """Returns the chosen folder, or else `$IFR_JAX_CACHE`, or else the user's cache folder."""
    folder = chosen or os.environ.get("IFR_JAX_CACHE") or platformdirs.user_cache_dir("ifr_jax")
    if is_remote(folder):
        raise InputError(f"The cache cannot be in a bucket ({folder}); set cache_dir to a folder on a local disk.")
    return local_path(folder)


def own_folder(folder: Path) -> Path:
    """Makes one of the cache's subfolders, and closes it to others. If it is somebody else's, that is an `OSError`.

    The cache's own folder is closed too, unless it holds other things.
    """
    folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    if os.name == "posix" and folder.stat().st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "It belongs to another user")
    with contextlib.suppress(OSError):  # Some filesystems have no permissions.
        folder.chmod(_OWNER_ONLY)
        if set(os.listdir(folder.parent)) <= {COMPILED, FEATURES, HOSTS, INDEXES, RECEIPTS, SHARDS}:
            folder.parent.chmod(_OWNER_ONLY)
    return folder


def size_limit() -> int:
    """Returns the most bytes that the cache keeps."""
    given = os.environ.get("IFR_JAX_CACHE_GB") or _DEFAULT_GB
    with contextlib.suppress(OverflowError, ValueError):
        if float(given) >= 0:
            return int(float(given) * 10**9)
    raise InputError(f"IFR_JAX_CACHE_GB must be a number of gigabytes, not {given!r}.")


def evict(folder: Path, in_use: Path) -> int:
    """Removes the oldest files until the cache fits its limit. Returns the bytes of which `in_use` must rid itself."""
    cached = []
    for path in (path for pattern in _EVICTED for path in folder.glob(pattern)):
        with contextlib.suppress(OSError):  # Another command has removed it.
            status = path.stat()
            cached.append(Cached(status.st_mtime, status.st_size, path))
    excess = sum(file.size for file in cached) - size_limit()
    for file in sorted(cached):
        if excess > 0 and file.path != in_use:
            with contextlib.suppress(OSError):
                file.path.unlink()
                excess -= file.size
    return max(excess, 0)
