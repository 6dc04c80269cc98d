"""The folders that hold classifiers, backbones and training checkpoints, and the lock that gives each one writer.

Arrays are stored as an Orbax folder: a flat dictionary, and metadata that has `format`, `version` and two checksums.
`sha256` is of the arrays' names and values. `metadata_sha256` is of the rest of the metadata, and of the arrays' shapes
and types.

What must be replaced at one stroke is a series: a folder of numbered Orbax folders, and the file `CURRENT.ifr`, which
names the one that counts. One rename replaces that file, whereas no portable call swaps two folders. No two members
ever have one number, so a series that is copied over another takes its place. Without that file, the newest counts.
"""

import asyncio
import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeVar

import filelock
import jax
import numpy as np

from ifr_jax import legacy
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage.arrays import Tensors, digest
from ifr_jax.storage.files import PARTIAL, PARTIAL_START, cause, looks_like_a_bucket
from ifr_jax.storage.formats import Format, describe
from ifr_jax.storage.outputs import Writer

LOCK = ".ifr-lock"
"""The file that is locked. One that a killed writer left behind holds no lock, and the next writer removes it."""

_ANYONE_MAY_LOCK = 0o666  # Or the file of a colleague's killed job would block a shared folder.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

STAGING = ".ifr-saving-"
"""Starts the name of a folder that is being written or removed."""

JOURNAL = ".ifr-labels"
"""The file in which `ifr serve` keeps the labels that a classifier has yet to be saved with."""

_FILE_MANAGERS_NAMES = (".ds_store", ".localized", ".directory", "thumbs.db", "desktop.ini")
_APPLE_DOUBLE = "._"  # Starts the name under which macOS keeps another file's attributes.


METADATA, CURRENT = "_CHECKPOINT_METADATA", "CURRENT.ifr"

_FINISHED = "commit_success.txt"  # Orbax asks only whether it exists, but writes the folder's whole path in it.
_METADATA_CHECKSUM = "metadata_sha256"
_MEMBER = "member"  # The name that a member was written under. Under any other it is a copy, which a user has made.
_MAX_CAUSE_LENGTH = 200


Result = TypeVar("Result")


_log = logging.getLogger(__name__)


class _Held(threading.local):
    def __init__(self) -> None:
        self.folders: set[Path] = set()


_held = _Held()


def write_next(form: Format, series: Path, arrays: Tensors, metadata: Mapping[str, Any]) -> None:
    """Replaces what a series holds. While this runs, and if it is killed, `read_last` gives the old or the new.

    Nothing is deleted but what this function wrote, under the name that it gave. A second writer is refused.
    """
    check_series(form, series)  # So that not even a lock is put in a folder of something else.
    with sole_writer(series):
        current, name = check_series(form, series), str(time.time_ns())
        write_folder(form, series / name, arrays, {**metadata, _MEMBER: name})
        _point_to(series, name)
        for member in set(_numbered(series)) - {series / name}:
            with contextlib.suppress(InputError, OSError):  # Windows keeps one that is being read, until next time.
                if member == current or read_metadata(form, member).get(_MEMBER) == member.name:
                    member.rename(series / f"{STAGING}{member.name}")
        _point_to(series, name)  # Again, without the members that have gone.
        for leftover in series.glob(f"{STAGING}*"):
            shutil.rmtree(leftover, ignore_errors=True)


def _point_to(series: Path, name: str) -> None:
    others = [member.name for member in _numbered(series) if member.name != name]
    Writer(overwrite=True).write(series / CURRENT, " ".join([name, *others]).encode())


def read_last(form: Format, series: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns what `write_next` was last given. A single Orbax folder reads as a series of one."""
    if not series.exists():
        raise InputError(f"{series} does not exist. {form.remedy}")
    arrays, metadata = _despite_writers(series, lambda current: read_folder(form, current or series))
    return arrays, {key: value for key, value in metadata.items() if key != _MEMBER}


def last_metadata(form: Format, series: Path) -> dict[str, Any] | None:
    """Returns the metadata that `write_next` would replace, as it was stored; or None for a new or empty folder."""
    if check_series(form, series) is None:
        return None
    return _despite_writers(series, lambda current: read_metadata(form, current or series))


def check_series(form: Format, series: Path) -> Path | None:
    """Returns the member that counts, or None for a new or empty folder. It refuses all but a series of these."""
    if not series.exists():
        parent = next(path for path in series.absolute().parents if path.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write {series}, because {parent} is not a folder that you may write in.")
    if is_vacant(series):
        return None

    def check(current: Path | None) -> Path:
        with contextlib.suppress(InputError):
            if current is not None:
                read_metadata(form, current)
                return current
        raise InputError(f"{series} exists and is not a {form.kind}, or is damaged; choose another.")

    return _despite_writers(series, check)


def _despite_writers(series: Path, read: Callable[[Path | None], Result]) -> Result:
    """Reads the member that counts, and starts again if a writer replaced it meanwhile. A reader takes no lock."""
    while True:
        current = _current(series)
        try:
            return read(current)
        except (InputError, OSError):
            if _current(series) == current:
                raise


def _current(series: Path) -> Path | None:
    """Returns the member that counts. After its name, `CURRENT.ifr` has those that were there before it."""
    members = {path.name: _header(path) for path in _numbered(series) if (path / METADATA).exists()}
    names = (series / CURRENT).read_text("ascii", "replace").split() if (series / CURRENT).is_file() else []
    if not (names and names[0].isdigit()):
        # Of a member and its backup, this is the lower number.
        newest = max(members, key=lambda name: members[name].get("init_timestamp_nsecs") or 0, default=None)
        return None if newest is None else series / newest
    for name, header in members.items():
        if name not in names and header and _MEMBER not in (header.get("custom_metadata") or {}):
            raise InputError(
                f"{series / name} was copied in after {series / names[0]} was saved, and either could be meant; "
                f"move it out, or remove the other and {CURRENT}."
            )
    return series / names[0]


def _header(member: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, TypeError, ValueError):  # Reading the member will name the damage.
        return dict(json.loads((member / METADATA).read_bytes()))
    return {}


def _numbered(series: Path) -> list[Path]:
    paths = series.iterdir() if series.is_dir() else []
    return sorted((path for path in paths if re.fullmatch("[0-9]+", path.name)), key=lambda path: int(path.name))


def write_folder(form: Format, folder: Path, arrays: Tensors, metadata: Mapping[str, Any]) -> None:
    """Saves as a new or empty folder, which appears whole or not at all."""

    header = {"format": f"ifr_jax.{form.kind}", "version": form.version, "sha256": digest(arrays)}
    metadata = describe({**metadata, **header})
    metadata |= {_METADATA_CHECKSUM: _metadata_digest(metadata, arrays)}
    try:
        folder = folder.resolve()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder.parent) as scratch:
            staged = Path(scratch, "new")
            with _plain_place(staged) as place:
                with _checkpointer() as checkpointer:
                    checkpointer.save(place, dict(arrays), custom_metadata=metadata)
                if place != staged:
                    shutil.copytree(place, staged)
            for marker in staged.glob(_FINISHED):
                marker.write_bytes(b"")
            read_folder(form, staged)  # Nothing is replaced by what does not load.
            remove_vacant(folder)  # Windows renames nothing onto a folder.
            staged.rename(folder)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        cause = getattr(error, "strerror", None) or first_line(error)[:_MAX_CAUSE_LENGTH]
        raise InputError(f"Cannot write {folder} ({cause}); check permissions and free space.") from error


def read_folder(form: Format, folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the arrays that `write_folder` was given, and the metadata in the format's present version."""

    stored = read_metadata(form, folder)
    try:
        metadata = form.upgrade(stored, stored.get("version"), folder)
    except (AttributeError, KeyError, TypeError) as error:
        raise _damaged(folder, f"its metadata lacks {error}") from error
    try:
        with _plain_place(folder.resolve()) as place, _checkpointer() as checkpointer:
            if place != folder.resolve():
                shutil.copytree(folder, place)
            arrays = checkpointer.restore(place)
        checksums = {"sha256": digest(arrays), _METADATA_CHECKSUM: _metadata_digest(stored, arrays)}
    except Exception as error:  # A damaged folder raises whatever Orbax or TensorStore trips on.
        raise _damaged(folder, first_line(error)) from error
    if _METADATA_CHECKSUM not in stored and not legacy.always_has_checksum(form.kind, stored["version"]):
        del checksums[_METADATA_CHECKSUM]
    if any(stored.get(key) != found for key, found in checksums.items()):
        raise _damaged(folder, "its checksum differs")
    return arrays, metadata


def read_metadata(form: Format, folder: Path) -> dict[str, Any]:
    """Returns the metadata as it was stored, or refuses a folder of another kind."""
    if not (folder / METADATA).is_file():
        raise InputError(f"{folder} holds no {form.kind}. {form.remedy}")
    try:
        metadata = dict(json.loads((folder / METADATA).read_bytes()).get("custom_metadata") or {})
    except (AttributeError, TypeError, ValueError) as error:
        raise _damaged(folder, first_line(error)) from error
    if metadata.get("format") != f"ifr_jax.{form.kind}":
        raise InputError(f"{folder} is an Orbax checkpoint of something else. {form.remedy}")
    return metadata


def _metadata_digest(metadata: Mapping[str, Any], arrays: Tensors) -> str:
    covered = {key: value for key, value in metadata.items() if key != _METADATA_CHECKSUM}
    forms = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
    return hashlib.sha256(json.dumps([covered, forms], sort_keys=True).encode()).hexdigest()


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"{folder} is damaged ({cause[:_MAX_CAUSE_LENGTH]}); copy it again, or make it anew.")


@contextlib.contextmanager
def _plain_place(path: Path) -> Iterator[Path]:
    """Yields the path, or a temporary one if Orbax would misread it."""
    if not _is_misread(path):
        yield path
        return
    is_usual_misread = _is_misread(Path(tempfile.gettempdir()))  # A cluster may keep $TMPDIR on the same disk.
    with tempfile.TemporaryDirectory(dir="/tmp" if is_usual_misread and os.name == "posix" else None) as scratch:
        yield Path(scratch, "copy")


def _is_misread(path: PurePath) -> bool:
    """Tells whether Orbax would take a local path for a bucket or a glob, split a name in it, or fail to encode it."""
    return looks_like_a_bucket(path) or bool(re.search(r"[][\\\ud800-\udfff]", path.as_posix()))


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """Yields an Orbax checkpointer that waits for no other process, and does not also log the errors that it raises."""
    import orbax.checkpoint as ocp  # It is slow to import, and most commands need none.

    class PatientHandler(ocp.type_handlers.NumpyHandler):
        """Waits for every array before it raises. Orbax would leave the others running, each to print a traceback."""

        async def metadata(self, infos: Sequence[Any]) -> list[Any]:
            return await _for_each_array(super().metadata, infos)

        async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[np.ndarray]:
            return await _for_each_array(super().deserialize, infos, args)

        async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
            writes = await _for_each_array(super().serialize, values, infos, args)
            for write in writes:
                with contextlib.suppress(Exception):  # Orbax asks for the result again, and raises then.
                    write.result()
            return writes

    log = logging.getLogger("absl")
    log.addFilter(silence := lambda record: False)
    try:
        own = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(own, active_processes={own}, barrier_sync_key_prefix=f"process{own}")
        handler = ocp.PyTreeCheckpointHandler(
            multiprocessing_options=alone,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((np.ndarray, PatientHandler())),
            use_compression=False,  # It would shrink weights by a fourteenth, and triple the time to write them.
        )
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        log.removeFilter(silence)


async def _for_each_array(work: Callable[..., Awaitable[Any]], *columns: Sequence[Any]) -> list[Any]:
    """Calls a handler's method on each array as a batch of one, all at once, and raises only when all have ended."""
    calls = (work(*([item] for item in row)) for row in zip(*columns, strict=True))
    results = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results += outcome
    return results


@contextlib.contextmanager
def sole_writer(folder: Path, name: Path | None = None) -> Iterator[None]:
    """Makes the folder and keeps other processes and threads from writing to it, or refuses at once if one does.

    A thread may enter this again. Folders that it made, and in which nothing was written, are removed on leaving.
    Messages call the folder by `name`, if it stands for another.
    """
    real = Path(os.path.realpath(folder))
    if real in _held.folders:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, [path for path in (real, *real.parents) if not os.path.exists(path)])
        stack.callback(_acquire(real, name or folder).release)
        stack.callback(_remove_lock_file, real)  # Before the release, or it might be the next writer's by then.
        _held.folders.add(real)
        stack.callback(_held.folders.remove, real)
        yield


def _acquire(folder: Path, name: Path) -> filelock.BaseFileLock:
    # The library's fallback is a file that locks by existing, which a job killed on another machine would leave.
    lock = filelock.FileLock(folder / LOCK, blocking=False, mode=_ANYONE_MAY_LOCK, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another command is writing to {name}; wait for it to end, or choose another.") from None
    except FileExistsError:
        raise InputError(f"{name} is a file; choose a folder.") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise InputError(f"Cannot write {name} ({cause(error)}); check permissions and free space.") from error
        _log.warning("The filesystem of %s has no locks, so see to it that no other command writes there.", name)
    return lock


def _remove_lock_file(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot remove an open file, and there the release does it.
        (folder / LOCK).unlink()


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def is_vacant(folder: Path) -> bool:
    """Tells whether this is new, or a folder with only what a file manager or an unfinished writer put there."""
    if not folder.is_dir():
        return not folder.exists()
    return all(map(is_incidental, folder.iterdir()))


def is_incidental(path: Path) -> bool:
    """Tells whether this is a lock, a journal of labels, an unfinished write or a file manager's own file."""
    is_partial = path.name.startswith(PARTIAL_START) and path.name.endswith(PARTIAL)
    return path.name in (LOCK, JOURNAL) or path.name.startswith(STAGING) or is_partial or _is_file_managers(path)


@contextlib.contextmanager
def reserving(folder: Path) -> Iterator[None]:
    """Keeps other writers from a vacant folder. A rename will replace the folder, so the lock lies beside it."""
    real = folder.resolve()
    with sole_writer(real.parent / f"{STAGING}{real.name}", name=folder):
        if not is_vacant(folder):
            raise InputError(f"{folder} already exists; choose a new folder, or remove it first.")
        with sole_writer(folder):  # This refuses a folder that another kind of command holds, and clears an old lock.
            pass
        yield


def remove_vacant(folder: Path) -> None:
    """Removes any such folder, so that another can take its name. If it holds more, or is locked, this fails."""
    if not folder.exists():
        return
    if is_vacant(folder):
        for path in filter(_is_file_managers, list(folder.iterdir())):
            path.unlink()
    folder.rmdir()


def _is_file_managers(path: Path) -> bool:
    return path.name.lower() in _FILE_MANAGERS_NAMES or path.name.startswith(_APPLE_DOUBLE)
