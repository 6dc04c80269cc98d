"""A folder whose contents can be replaced at one stroke.

A series is a folder of numbered Orbax folders, of which the highest counts. One rename adds the next, whereas no
portable call swaps two folders.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ifr_jax.errors import InputError
from ifr_jax.storage.arrays import Tensors
from ifr_jax.storage.formats import Format
from ifr_jax.storage.orbax_folders import METADATA, STAGING, read_folder, read_metadata, write_folder


def write_next(form: Format, series: Path, arrays: Tensors, metadata: Mapping[str, Any]) -> None:
    """Replaces what a series holds. Whenever this is killed, `read_last` gives the old contents or the new.

    Nothing is deleted but earlier members and leftovers of this function.
    """
    earlier = check_series(form, series)
    number = str(int(earlier[-1].name) + 1 if earlier else 1)
    if series.exists():
        write_folder(form, series / number, arrays, metadata)
    else:
        write_folder(form, series, arrays, metadata, inside=number)
    for member in earlier:
        with contextlib.suppress(InputError):
            read_metadata(form, member)
            member.rename(series / f"{STAGING}{member.name}")
    for leftover in series.glob(f"{STAGING}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def read_last(form: Format, series: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns what `write_next` was last given. A single Orbax folder reads as a series of one."""
    if not series.exists():
        raise InputError(f"{series} does not exist. {form.remedy}")
    members = _members(series)
    return read_folder(form, members[-1] if members else series)


def check_series(form: Format, series: Path) -> list[Path]:
    """Returns the members, oldest first, or refuses a folder that is neither new, empty nor a series of these."""
    if not series.exists():
        parent = next(path for path in series.absolute().parents if path.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write {series}, because {parent} is not a folder that you may write in.")
        return []
    if series.is_dir() and all(path.name.startswith(STAGING) for path in series.iterdir()):
        return []
    try:
        members = _members(series)
        read_metadata(form, members[-1])
    except (IndexError, InputError):
        raise InputError(f"{series} exists and is not a {form.kind}, or is damaged; choose another.") from None
    return members


def _members(series: Path) -> list[Path]:
    numbered = [path for path in series.iterdir() if re.fullmatch("[0-9]+", path.name)] if series.is_dir() else []
    return sorted((path for path in numbered if (path / METADATA).exists()), key=lambda path: int(path.name))
