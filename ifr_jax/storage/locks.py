"""One writer at a time for a local folder."""

import contextlib
import errno
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from ifr_jax.errors import InputError
from ifr_jax.storage.files import cause

LOCK = ".ifr-lock"
"""The file that is locked. One that a killed writer left behind holds no lock, and the next writer removes it."""

_ANYONE_MAY_LOCK = 0o666  # Or the file of a colleague's killed job would block a shared folder.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_log = logging.getLogger(__name__)


class _Held(threading.local):
    def __init__(self) -> None:
        self.folders: set[Path] = set()


_held = _Held()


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
