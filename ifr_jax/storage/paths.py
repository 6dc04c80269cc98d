"""Paths that may be local, or in a bucket."""

import os
from pathlib import Path

from etils import epath

from ifr_jax.errors import InputError

Location = str | os.PathLike[str]


def is_remote(location: Location) -> bool:
    """Tells whether this is a URI, such as gs://bucket/folder."""
    return "://" in os.fspath(location)


def as_path(location: Location) -> epath.Path:
    """Returns a spelling that does not depend on the working directory. Links are not followed."""
    return epath.Path(location if is_remote(location) else os.path.abspath(os.path.expanduser(location)))


def local_path(location: Location) -> Path:
    """Refuses an empty path, or one in a bucket."""
    if not os.fspath(location):
        raise InputError("The path is empty; give one.")
    if is_remote(location):
        raise InputError(f"{location} is in a bucket; use a local path, and copy to or from there.")
    return Path(os.path.expanduser(location))
