"""Chooses the fsspec filesystem for a path or a URI.

A URI goes to the filesystem that `etils.epath` has for it. `epath.Path` itself is not enough: it imports TensorFlow
for URIs whenever that is installed, and it can neither read part of a file nor list sizes in one request.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import IO, Any

from etils.epath.backend import fsspec_backend
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from ifr_jax.errors import InputError, first_line
from ifr_jax.storage.paths import INSTALL_COMMANDS, Location, is_remote, scheme_of, standard_spelling


class _Disk(LocalFileSystem):
    """The local filesystem, with names and links that mean what they mean to `open`."""

    @classmethod
    def _strip_protocol(cls, path: Location) -> str:
        """Takes a name literally, where fsspec would drop a leading `file:` and expand a leading `~`."""
        return os.fspath(path)

    def info(self, path: Location, **options: Any) -> dict[str, Any]:
        """Describes a link by its target, in a listing too, and adds the exact time of the last change."""
        name = os.fspath(path)
        return super().info(name, **options) | {"mtime_ns": os.stat(name).st_mtime_ns}

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[Any]:
        """Leaves out fsspec's wrapper, which slows the many small reads of indexing."""
        return open(path, mode)


_DISK = _Disk()


@contextlib.contextmanager
def filesystem_for(location: Location) -> Iterator[tuple[AbstractFileSystem, str]]:
    """Yields the filesystem, and the path to give it.

    Whatever then fails is an `OSError`, or an `InputError` if the scheme is unknown or a package is missing.
    """
    path = standard_spelling(location)
    try:
        yield fsspec_backend.fs(path) if is_remote(path) else _DISK, path
    except ImportError as error:
        if (command := INSTALL_COMMANDS.get(scheme_of(path) or "")) is None:
            raise
        raise InputError(f"Opening {location} needs a package that is not installed: run `{command}`.") from error
    except FileNotFoundError as error:
        if error.strerror:
            raise
        raise FileNotFoundError("No such file or folder") from error  # A bucket's library gives only the path.
    except (OSError, InputError):
        raise
    except Exception as error:  # Each bucket's library has errors of its own, for credentials and for the network.
        raise OSError(first_line(error)) from error
