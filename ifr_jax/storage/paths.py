"""Paths that may be local, or in a bucket."""

import os

from etils import epath

Location = str | os.PathLike[str]


def is_remote(location: Location) -> bool:
    """Tells whether this is a URI, such as gs://bucket/folder."""
    return "://" in os.fspath(location)


def as_path(location: Location) -> epath.Path:
    """Returns a spelling that does not depend on the working directory. Links are not followed."""
    return epath.Path(location if is_remote(location) else os.path.abspath(os.path.expanduser(location)))
