"""One Orbax folder: a flat dictionary of arrays, and metadata that has `format`, `version` and `sha256`."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ifr_jax.errors import InputError, first_line
from ifr_jax.storage.arrays import Tensors, digest
from ifr_jax.storage.formats import Format

STAGING = ".ifr-saving-"
"""Starts the name of a folder that is being written or removed."""

METADATA = "_CHECKPOINT_METADATA"

_MAX_CAUSE_LENGTH = 200


def write_folder(form: Format, folder: Path, arrays: Tensors, metadata: Mapping[str, Any], inside: str = "") -> None:
    """Saves as a new or empty folder, or as its subfolder `inside`. The folder appears whole or not at all."""
    header = {"format": f"ifr_jax.{form.kind}", "version": form.version, "sha256": digest(arrays)}
    try:
        folder = folder.resolve()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder.parent) as scratch:
            staged = Path(scratch, "new", inside)
            with _plain_place(staged) as place:
                with _checkpointer() as checkpointer:
                    checkpointer.save(place, dict(arrays), custom_metadata={**metadata, **header})
                if place != staged:
                    shutil.copytree(place, staged)
            read_folder(form, staged)  # Nothing is replaced by what does not load.
            Path(scratch, "new").rename(folder)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        cause = getattr(error, "strerror", None) or first_line(error)[:_MAX_CAUSE_LENGTH]
        raise InputError(f"Cannot write {folder} ({cause}); check permissions and free space.") from error


def read_folder(form: Format, folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the arrays that `write_folder` was given, and the metadata in this release's version."""
    stored = read_metadata(form, folder)
    try:
        metadata = form.upgrade(stored, stored.get("version"), folder)
    except (KeyError, TypeError) as error:
        raise _damaged(folder, f"its metadata lacks {error}") from error
    if not (folder / "manifest.ocdbt").is_file():
        raise _damaged(folder, "manifest.ocdbt is missing")
    try:
        with _plain_place(folder.resolve()) as place, _checkpointer() as checkpointer:
            if place != folder.resolve():
                shutil.copytree(folder, place)
            arrays = checkpointer.restore(place)
    except Exception as error:  # A damaged folder raises whatever Orbax or TensorStore trips on.
        raise _damaged(folder, first_line(error)) from error
    if digest(arrays) != metadata.get("sha256"):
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


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"{folder} is damaged ({cause[:_MAX_CAUSE_LENGTH]}); copy it again, or make it anew.")


@contextlib.contextmanager
def _plain_place(path: Path) -> Iterator[Path]:
    """Yields the path, or a temporary one if Orbax would misread it: it globs, and splits at backslashes."""
    if not re.search(r"[][\\\ud800-\udfff]", str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch, "copy")


def _checkpointer() -> Any:
    """Returns a checkpointer that waits for no other process."""
    import orbax.checkpoint as ocp

    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(own, active_processes={own}, barrier_sync_key_prefix=f"process{own}")
    return ocp.Checkpointer(ocp.StandardCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)
