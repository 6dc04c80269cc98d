"""Files and folders, on a disk or in a bucket. A failure is an `OSError`, unless a function says otherwise.

A local path is never an `epath.Path`, which takes the folder /gs/group for the bucket gs://group. A bucket is reached
through fsspec, since epath imports TensorFlow whenever that is installed, and cannot read part of a file.
"""

import contextlib
import os
import shutil
import stat
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias
from urllib.request import url2pathname

import fsspec
from etils import epath

from ifr_jax.errors import InputError, first_line

Location = str | os.PathLike[str]

AnyPath: TypeAlias = Path | epath.Path
"""Its names can be joined and split. Reach what it names by the functions here, which explain a bucket's errors."""

_INSTALL_COMMANDS = {
    "gs": "pip install 'ifr_jax[gcs]'",
    "s3": "pip install 'ifr_jax[s3]'",
    "az": "pip install adlfs",
    "hf": "pip install huggingface_hub",
}
"""The schemes of buckets, and how to get the package that each needs."""

PARTIAL_START, PARTIAL = ".ifr-", ".partial"
"""These start and end the name of a file that is being written, or was when its process was killed."""

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
_BLOCK_SIZE = 8 * 2**20
_SECOND, _FINE_TICK, _COARSE_TICK = 10**9, 2 * 10**7, 2 * 10**9  # In nanoseconds. Some disks keep no finer times.


_FILE = "file"
_ALIASES = {"gcs": "gs"}


class File(NamedTuple):
    """A file as a listing found it. Its `version` changes when it is written."""

    path: str
    size: int
    version: str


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
    if scheme not in _INSTALL_COMMANDS:
        schemes = ", ".join(f"{known}://" for known in (*_INSTALL_COMMANDS, _FILE))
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


def cause(error: OSError) -> str:
    """Returns what went wrong, to quote in a message."""
    return error.strerror or first_line(error)


def list_names(folder: Location) -> dict[str, bool]:
    """Tells for each name in a folder whether it is a folder. Pipes, on which a reader would wait, are left out."""
    if is_remote(folder):
        return {name: entry["type"] == "directory" for name, entry in _list_entries(folder).items()}
    # fsspec would ask the disk about each of what may be a million images, which takes many times as long.
    with os.scandir(standard_spelling(folder)) as entries:
        kept = (entry for entry in entries if entry.is_symlink() or entry.is_file() or entry.is_dir())
        # For a link to itself, `is_dir` would raise.
        return {entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir() for entry in kept}


def list_files(folder: Location) -> dict[str, File]:
    """Returns the files in a folder, by name. A link stands for its target."""
    if is_remote(folder):
        entries = {name: entry for name, entry in _list_entries(folder).items() if entry["type"] == "file"}
        found = {name: (entry["size"], _version(entry)) for name, entry in entries.items()}
    else:
        with os.scandir(standard_spelling(folder)) as local:
            statuses = {entry.name: entry.stat() for entry in local if os.path.isfile(entry)}
        found = {name: (status.st_size, str(status.st_mtime_ns)) for name, status in statuses.items()}
    prefix = os.fspath(folder).rstrip("/")
    return {name: File(f"{prefix}/{name}", size, version) for name, (size, version) in found.items()}


def stamp(path: Location) -> str | None:
    """Returns text that is sure to change when the file does, without reading it; or None if there is none yet."""
    path = standard_spelling(path)
    try:
        if is_remote(path):
            with _bucket(path) as bucket:
                return f"{path} {_version(bucket.info(path))}"
        status = os.stat(path)
    except OSError:
        return None
    tick = _FINE_TICK if status.st_ctime_ns % _SECOND else _COARSE_TICK
    if time.time_ns() - status.st_ctime_ns < tick:  # Another change within this tick would leave the same times.
        return None
    return f"{os.path.abspath(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def kind(path: Location) -> str | None:
    """Returns "file", "directory", "other" or None for nothing. Unlike the next two, it hides no failure."""
    path = standard_spelling(path)
    try:
        if is_remote(path):
            with _bucket(path) as bucket:
                return bucket.info(path)["type"]
        return _KINDS.get(stat.S_IFMT(os.stat(path).st_mode), "other")
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_file(path: Location) -> bool:
    with contextlib.suppress(OSError):
        return kind(path) == "file"
    return False


def is_folder(path: Location) -> bool:
    with contextlib.suppress(OSError):
        return kind(path) == "directory"
    return False


def read(path: Location, start: int = 0, size: int | None = None) -> bytes:
    """Returns a file, or part of it, in one request. Nothing stays open."""
    path = standard_spelling(path)
    if is_remote(path):
        with _bucket(path) as bucket:
            return bucket.cat_file(path, start=start or None, end=None if size is None else start + size)
    with open(path, "rb") as file:
        if start:  # A pipe can be read whole, but has no positions.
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
    path = standard_spelling(path)
    if is_remote(path):
        with _bucket(path) as bucket, bucket.open(path, "rb", block_size=_BLOCK_SIZE, cache_type="readahead") as file:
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

    source = standard_spelling(uri).rstrip("/")
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "copy-" + source.rpartition("/")[2])
        try:
            copy(source, target)
        except OSError as error:
            raise InputError(f"Cannot copy {uri} ({cause(error)}); check the path and your access.") from error
        yield target


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a local file that appears under this name only once it is whole, and makes its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{partial_prefix(path)}{uuid.uuid4().hex}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # A file that its owner had closed to others stays so.
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def partial_prefix(path: Path) -> str:
    """Returns how the file's name starts while it is being written. Its own name may be too long to add to."""
    return f"{PARTIAL_START}{zlib.crc32(os.fsencode(path.name)):08x}-"


def write(path: AnyPath, content: bytes) -> None:
    """Writes a file that appears whole or not at all, and makes its folder."""
    if is_remote(path):  # A bucket has no folders, and shows an object only once it is complete.
        with _bucket(path) as bucket, bucket.open(standard_spelling(path), "wb") as file:
            file.write(content)
    else:
        with replacing(path) as file:
            file.write(content)


def remove(path: Location) -> None:
    """Removes a file, if it is there."""
    path = standard_spelling(path)
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            with _bucket(path) as bucket:
                bucket.rm_file(path)
        else:
            os.remove(path)


@contextlib.contextmanager
def explaining_failure(location: object) -> Iterator[None]:
    """Turns a failure of the disk or the bucket into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot use {location} ({cause(error)}); check the path and your access.") from error


@contextlib.contextmanager
def _bucket(uri: Location) -> Iterator[fsspec.AbstractFileSystem]:
    """Yields a URI's filesystem. Whatever then fails is an `OSError`, or an `InputError` if a package is missing."""
    scheme = str(scheme_of(uri))
    try:
        yield fsspec.filesystem(scheme)
    except ImportError as error:
        command = _INSTALL_COMMANDS[scheme]
        raise InputError(f"Opening {uri} needs a package that is not installed: run `{command}`.") from error
    except FileNotFoundError as error:
        raise FileNotFoundError(error.strerror or "No such file or folder") from error  # A bucket gives only the path.
    except (OSError, InputError):
        raise
    except Exception as error:  # Each bucket's library has errors of its own, for credentials and for the network.
        raise OSError(first_line(error)) from error


def _list_entries(folder: Location) -> dict[str, dict[str, Any]]:
    """Returns what fsspec says of each thing in a bucket's folder, by name."""
    uri = standard_spelling(folder)
    with _bucket(uri) as bucket:
        bucket.invalidate_cache(uri)  # The client would answer as it last did.
        entries = bucket.ls(uri, detail=True)
    # A file lists as itself, and so does the placeholder that a bucket's console makes for a folder.
    own_path = uri.partition("://")[2].strip("/")
    children = [entry for entry in entries if entry["name"].strip("/") != own_path]
    return {os.path.basename(entry["name"].rstrip("/")): entry for entry in children}


def _version(entry: dict[str, Any]) -> str:
    """Returns all that a bucket says of a file, since each kind of bucket has its own field for the version."""
    return str(sorted(entry.items()))
