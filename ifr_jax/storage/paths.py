"""Paths that may be local, or in a bucket.

A local path is never an `epath.Path`, which takes the folder /gs/group for the bucket gs://group.
"""

import os
from pathlib import Path
from typing import TypeAlias
from urllib.request import url2pathname

from etils import epath

from ifr_jax.errors import InputError

Location = str | os.PathLike[str]

AnyPath: TypeAlias = Path | epath.Path
"""Its names can be joined and split. To reach what it names, use `storage.files`, which explains a bucket's errors."""

INSTALL_COMMANDS = {
    "gs": "pip install 'ifr_jax[gcs]'",
    "s3": "pip install 'ifr_jax[s3]'",
    "az": "pip install adlfs",
    "hf": "pip install huggingface_hub",
}
"""The schemes of buckets, and how to get the package that each needs."""

_FILE = "file"
_ALIASES = {"gcs": "gs"}


def scheme_of(location: Location) -> str | None:
    """Returns the `gs` of `gs://bucket/folder`, or None for a plain path."""
    scheme, is_uri, _ = os.fspath(location).partition("://")
    return _ALIASES.get(scheme.lower(), scheme.lower()) if is_uri else None


def is_remote(location: Location) -> bool:
    """Tells whether this is a URI of something other than a local file, such as gs://bucket/folder."""
    return scheme_of(location) not in (None, _FILE)


def standard_spelling(location: Location) -> str:
    """Returns a plain path as it is, a file:// URI as its path, and a bucket's URI with its usual scheme."""
    if (scheme := scheme_of(location)) is None:
        return os.fspath(location)
    host, slash, path = os.fspath(location).partition("://")[2].partition("/")
    if scheme == _FILE:
        if host not in ("", "localhost") or not slash:
            raise InputError(f"Cannot open {location}; write a local path as /folder, or as file:///folder.")
        return url2pathname(slash + path)
    if scheme not in INSTALL_COMMANDS:
        schemes = ", ".join(f"{known}://" for known in (*INSTALL_COMMANDS, _FILE))
        raise InputError(f"Cannot open {location}; give a local path, or a URI that starts with one of {schemes}.")
    if not host:
        raise InputError(f"{location} names no bucket; write {scheme}://BUCKET/FOLDER.")
    return f"{scheme}://{host}{slash}{path}"


def as_path(location: Location) -> AnyPath:
    """Returns a spelling that does not depend on the working directory. Links are not followed."""
    spelling = standard_spelling(location)
    return epath.Path(spelling) if is_remote(location) else Path(os.path.abspath(os.path.expanduser(spelling)))


def local_path(location: Location) -> Path:
    """Refuses an empty path, or one in a bucket."""
    if not os.fspath(location):
        raise InputError("The path is empty; give one.")
    if is_remote(location):
        raise InputError(f"{location} is in a bucket; use a local path, and copy to or from there.")
    return Path(os.path.expanduser(standard_spelling(location)))


def looks_like_a_bucket(path: Location) -> bool:
    """Tells whether this is a local path that epath would misread."""
    return not is_remote(path) and is_remote(epath.Path(os.fspath(path)))


def for_epath(location: Location) -> str:
    """Returns a spelling that means the same to a library that uses epath, as TFDS and JAX do.

    A local /gs/group becomes //gs/group, which epath leaves alone and the system takes for the same folder.
    """
    path = as_path(location)
    return f"/{path}" if looks_like_a_bucket(path) else str(path)
