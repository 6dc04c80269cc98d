"""When a folder that is to be written counts as empty, and how to take its place."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ifr_jax.errors import InputError
from ifr_jax.storage.locks import LOCK, sole_writer

STAGING = ".ifr-saving-"
"""Starts the name of a folder that is being written or removed."""

_FILE_MANAGERS_NAMES = (".ds_store", ".localized", ".directory", "thumbs.db", "desktop.ini")
_APPLE_DOUBLE = "._"  # Starts the name under which macOS keeps another file's attributes.


def is_vacant(folder: Path) -> bool:
    """Tells whether this is new, or a folder with only what a file manager or an unfinished writer put there."""
    if not folder.is_dir():
        return not folder.exists()
    return all(map(is_incidental, folder.iterdir()))


def is_incidental(path: Path) -> bool:
    """Tells whether this is no part of a folder's contents."""
    return path.name == LOCK or path.name.startswith(STAGING) or _is_file_managers(path)


@contextlib.contextmanager
def reserving(folder: Path) -> Iterator[None]:
    """Keeps a vacant folder for one writer, who will rename another to it. So the lock is beside it, not inside."""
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
