"""Reads files and lists folders, on a disk or in a bucket. A failure is an `OSError`, unless it says otherwise.

A URI goes to the fsspec filesystem that `etils.epath` has for it. `epath.Path` itself is not enough: it imports
TensorFlow for URIs whenever that is installed, and it can neither read part of a file nor list sizes in one request.
"""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from etils import epath
from etils.epath.backend import fsspec_backend

from ifr_jax.core.errors import InputError, first_line
from ifr_jax.storage.paths import Location, is_remote

PARTIAL = ".partial"
"""Ends the name of a file that is being written, or was when its process was killed."""

_REMEDIES = {
    "gs": "pip install 'ifr_jax[gcs]'",
    "s3": "pip install 'ifr_jax[s3]'",
    "az": "pip install adlfs",
    "hf": "pip install huggingface_hub",
}
_BLOCK_SIZE = 8 * 2**20


class File(NamedTuple):
    """A file as a listing found it. Its `version` changes when it is written."""

    path: str
    size: int
    version: str


def check_scheme(location: Location) -> None:
    """Refuses a URI that epath does not know."""
    if is_remote(location) and os.fspath(location).partition("://")[0] not in _REMEDIES:
        schemes = ", ".join(f"{scheme}://" for scheme in _REMEDIES)
        raise InputError(f"Cannot open {location}; give a local path, or a URI that starts with one of {schemes}.")


def cause(error: OSError) -> str:
    """Returns what went wrong, to quote in a message."""
    return error.strerror or first_line(error)


def list_names(folder: Location) -> dict[str, bool]:
    """Tells for each name in a folder whether it is itself a folder."""
    if is_remote(folder):
        return {name: entry["type"] == "directory" for name, entry in _list_remote(folder).items()}
    with os.scandir(folder) as entries:
        return {entry.name: entry.is_dir() for entry in entries}


def list_files(folder: Location) -> dict[str, File]:
    """Returns the files in a folder, by name."""
    if is_remote(folder):
        found = {name: entry for name, entry in _list_remote(folder).items() if entry["type"] != "directory"}
        return {name: File(f"{folder}/{name}", e["size"], repr(sorted(e.items()))) for name, e in found.items()}
    with os.scandir(folder) as entries:
        return {e.name: File(e.path, e.stat().st_size, str(e.stat().st_mtime_ns)) for e in entries if e.is_file()}


def is_file(path: Location) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    with _filesystem(path) as filesystem:
        return filesystem.isfile(os.fspath(path))


def is_folder(path: Location) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    with _filesystem(path) as filesystem:
        return filesystem.isdir(os.fspath(path))


def read(path: Location, start: int = 0, size: int | None = None) -> bytes:
    """Returns a file, or part of it, in one request. Nothing stays open."""
    if is_remote(path):
        with _filesystem(path) as filesystem:
            part = {} if size is None else {"start": start, "end": start + size}
            return filesystem.cat_file(os.fspath(path), **part)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def read_or_refuse(path: Location) -> bytes:
    """Returns a user's file, or says why it cannot be read."""
    try:
        return read(path)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({cause(error)}); replace it or remove it.") from error


@contextlib.contextmanager
def stream(path: Location) -> Iterator[IO[bytes]]:
    """Opens a file to go through it from the start. A bucket is asked for large blocks."""
    if is_remote(path):
        with (
            _filesystem(path) as filesystem,
            filesystem.open(os.fspath(path), "rb", block_size=_BLOCK_SIZE, cache_type="readahead") as file,
        ):
            yield file
    else:
        with open(path, "rb") as file:
            yield file


@contextlib.contextmanager
def local_copy(uri: Location) -> Iterator[Path]:
    """Copies a file or a whole folder from a bucket, for a library that needs a path. Leaving removes the copy."""

    def copy(source: str, target: Path) -> None:
        if is_file(source):
            with stream(source) as remote, target.open("wb") as local:
                shutil.copyfileobj(remote, local)
        else:
            target.mkdir()
            for name in list_names(source):
                copy(f"{source}/{name}", target / name)

    check_scheme(uri)
    source = os.fspath(uri).rstrip("/")
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "copy-" + source.rpartition("/")[2])
        try:
            copy(source, target)
        except OSError as error:
            raise InputError(f"Cannot copy {uri} ({cause(error)}); check the path and your access.") from error
        yield target


def _list_remote(folder: Location) -> dict[str, dict[str, Any]]:
    with _filesystem(folder) as filesystem:
        entries = filesystem.ls(os.fspath(folder), detail=True)
    # A file lists as itself, and so does the placeholder that a bucket's console makes for a folder.
    own = os.fspath(folder).partition("://")[2].strip("/")
    return {e["name"].rstrip("/").rpartition("/")[2]: e for e in entries if e["name"].strip("/") != own}


@contextlib.contextmanager
def _filesystem(uri: Location) -> Iterator[Any]:
    try:
        yield fsspec_backend.fs(uri)
    except ImportError as error:
        remedy = _REMEDIES[os.fspath(uri).partition("://")[0]]
        raise InputError(f"Opening {uri} needs a package that is not installed: run `{remedy}`.") from error
    except FileNotFoundError as error:
        raise FileNotFoundError("No such file or folder") from error
    except (OSError, InputError):
        raise
    except Exception as error:  # Each bucket's library has errors of its own, for credentials and for the network.
        raise OSError(first_line(error)) from error


@contextlib.contextmanager
def replacing(path: Path | epath.Path) -> Iterator[IO[bytes]]:
    """Opens a local file that appears under this name only once it is whole, and makes its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
