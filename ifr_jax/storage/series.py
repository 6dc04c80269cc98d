"""A folder whose contents can be replaced at one stroke.

A series is a folder of numbered Orbax folders, of which the highest counts. One rename adds the next, whereas no
portable call swaps two folders.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ifr_jax.errors import InputError
from ifr_jax.storage.arrays import Tensors
from ifr_jax.storage.formats import Format
from ifr_jax.storage.locks import sole_writer
from ifr_jax.storage.orbax_folders import METADATA, read_folder, read_metadata, write_folder
from ifr_jax.storage.vacancy import STAGING, is_vacant

Result = TypeVar("Result")


def write_next(form: Format, series: Path, arrays: Tensors, metadata: Mapping[str, Any]) -> None:
    """Replaces what a series holds. While this runs, and if it is killed, `read_last` gives the old or the new.

    Nothing is deleted but earlier members and leftovers of this function. A second writer is refused.
    """
    check_series(form, series)  # So that not even a lock is put in a folder of something else.
    with sole_writer(series):
        earlier = check_series(form, series)
        number = int(earlier[-1].name) + 1 if earlier else 1
        write_folder(form, series / str(number), arrays, metadata)
        for member in earlier:
            with contextlib.suppress(InputError, OSError):  # Windows keeps one that is being read, until next time.
                read_metadata(form, member)
                member.rename(series / f"{STAGING}{member.name}")
        for leftover in series.glob(f"{STAGING}*"):
            shutil.rmtree(leftover, ignore_errors=True)


def read_last(form: Format, series: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns what `write_next` was last given. A single Orbax folder reads as a series of one."""
    if not series.exists():
        raise InputError(f"{series} does not exist. {form.remedy}")
    return _despite_writers(series, lambda members: read_folder(form, members[-1] if members else series))


def check_series(form: Format, series: Path) -> list[Path]:
    """Returns the members, oldest first, or refuses a folder that is neither new, empty nor a series of these."""
    if not series.exists():
        parent = next(path for path in series.absolute().parents if path.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write {series}, because {parent} is not a folder that you may write in.")
    if is_vacant(series):
        return []

    def check(members: list[Path]) -> list[Path]:
        try:
            read_metadata(form, members[-1])
        except (IndexError, InputError):
            raise InputError(f"{series} exists and is not a {form.kind}, or is damaged; choose another.") from None
        return members

    return _despite_writers(series, check)


def _despite_writers(series: Path, read: Callable[[list[Path]], Result]) -> Result:
    """Reads the members, and starts again if that failed while a writer replaced them. A reader takes no lock."""
    while True:
        numbered = _numbered(series)
        try:
            return read([path for path in numbered if (path / METADATA).exists()])
        except (InputError, OSError):
            if _numbered(series) == numbered:
                raise


def _numbered(series: Path) -> list[Path]:
    paths = series.iterdir() if series.is_dir() else []
    return sorted((path for path in paths if re.fullmatch("[0-9]+", path.name)), key=lambda path: int(path.name))
