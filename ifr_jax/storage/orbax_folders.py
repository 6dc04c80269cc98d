"""One Orbax folder: a flat dictionary of arrays, and metadata that has `format`, `version` and two checksums.

`sha256` is of the arrays' names and values. `metadata_sha256` is of the rest of the metadata, and of the arrays' shapes
and types. The first release wrote only the former.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from ifr_jax.errors import InputError, first_line
from ifr_jax.storage.arrays import Tensors, digest
from ifr_jax.storage.descriptions import describe
from ifr_jax.storage.formats import Format
from ifr_jax.storage.paths import looks_like_a_bucket
from ifr_jax.storage.vacancy import STAGING, remove_vacant

METADATA = "_CHECKPOINT_METADATA"

_FINISHED = "commit_success.txt"  # Orbax asks only whether it exists, but writes the folder's whole path in it.
_METADATA_CHECKSUM = "metadata_sha256"
_MAX_CAUSE_LENGTH = 200


def write_folder(form: Format, folder: Path, arrays: Tensors, metadata: Mapping[str, Any]) -> None:
    """Saves as a new or empty folder, which appears whole or not at all."""
    from ifr_jax.storage.checkpointer import open_checkpointer

    header = {"format": f"ifr_jax.{form.kind}", "version": form.version, "sha256": digest(arrays)}
    metadata = describe({**metadata, **header})
    metadata |= {_METADATA_CHECKSUM: _metadata_digest(metadata, arrays)}
    try:
        folder = folder.resolve()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder.parent) as scratch:
            staged = Path(scratch, "new")
            with _plain_place(staged) as place:
                with open_checkpointer() as checkpointer:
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
    """Returns the arrays that `write_folder` was given, and the metadata in this release's version."""
    from ifr_jax.storage.checkpointer import open_checkpointer

    stored = read_metadata(form, folder)
    try:
        metadata = form.upgrade(stored, stored.get("version"), folder)
    except (AttributeError, KeyError, TypeError) as error:
        raise _damaged(folder, f"its metadata lacks {error}") from error
    if not (folder / "manifest.ocdbt").is_file():
        raise _damaged(folder, "manifest.ocdbt is missing")
    try:
        with _plain_place(folder.resolve()) as place, open_checkpointer() as checkpointer:
            if place != folder.resolve():
                shutil.copytree(folder, place)
            arrays = checkpointer.restore(place)
        checksums = {"sha256": digest(arrays), _METADATA_CHECKSUM: _metadata_digest(stored, arrays)}
    except Exception as error:  # A damaged folder raises whatever Orbax or TensorStore trips on.
        raise _damaged(folder, first_line(error)) from error
    is_always_checked = form.checked_from is not None and stored["version"] >= form.checked_from
    if not is_always_checked and _METADATA_CHECKSUM not in stored:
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
    """Orbax uses epath, globs, splits a name at a backslash, and needs Unicode. Windows' separators are in no name."""
    return looks_like_a_bucket(path) or bool(re.search(r"[][\\\ud800-\udfff]", path.as_posix()))
