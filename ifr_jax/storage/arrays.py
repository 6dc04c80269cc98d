"""Versioned Orbax folders of named arrays."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ifr_jax.core.errors import InputError, first_line

_STAGING = ".ifr-saving-"

Tensors = Mapping[str, np.ndarray]


def digest(tensors: Tensors) -> str:
    """Returns a SHA-256 of the names and values, which no file format affects."""
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode() + tensors[name].tobytes())
    return hasher.hexdigest()


def named_leaves(tree: Any, convert: bool = True) -> dict[str, Any]:
    """Flattens a pytree, in JAX's order, to NumPy arrays named as `outer:inner`."""
    leaves = {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in jax.tree.leaves_with_path(tree)}
    return {name: np.asarray(x) for name, x in leaves.items()} if convert else leaves


def section(arrays: Tensors, outer: str) -> dict[str, np.ndarray]:
    """Returns the arrays under one outer name, without it."""
    return {name.partition(":")[2]: array for name, array in arrays.items() if name.partition(":")[0] == outer}


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of folder. Its tree is a flat dictionary, and its custom metadata has `format`, `version` and `sha256`.

    Attributes:
        remedy: What to tell a user who gave a folder of another kind.
    """

    kind: str
    version: int
    remedy: str

    def write(self, folder: Path, arrays: Tensors, metadata: Mapping[str, Any], inside: str = "") -> None:
        """Saves as a new or empty folder, or as its subfolder `inside`. The folder appears whole or not at all."""
        header = {"format": f"ifr_jax.{self.kind}", "version": self.version, "sha256": digest(arrays)}
        try:
            folder = folder.resolve()
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder.parent) as scratch:
                staged = Path(scratch, "new", inside)
                with _plain_place(staged) as place:
                    with _checkpointer() as checkpointer:
                        checkpointer.save(place, dict(arrays), custom_metadata={**metadata, **header})
                    if place != staged:
                        shutil.copytree(place, staged)
                self.read(staged)  # Nothing is replaced by what does not load.
                Path(scratch, "new").rename(folder)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            cause = getattr(error, "strerror", None) or first_line(error)[:200]
            raise InputError(f"Cannot write {folder} ({cause}); check permissions and free space.") from error

    def read(self, folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Returns the arrays and the metadata that `write` was given."""
        metadata = self._metadata(folder)
        if metadata.get("version") != self.version:
            found = metadata.get("version")
            raise InputError(f"{folder} has format version {found}, not {self.version}; upgrade ifr_jax.")
        if not (folder / "manifest.ocdbt").is_file():
            raise _damaged(folder, "manifest.ocdbt is missing")
        try:
            with _plain_place(folder.resolve()) as place, _checkpointer() as checkpointer:
                if place != folder.resolve():
                    shutil.copytree(folder, place)
                arrays = checkpointer.restore(place)
        except Exception as error:  # A damaged folder raises whatever Orbax or TensorStore trips on.
            raise _damaged(folder, first_line(error)[:200]) from error
        if digest(arrays) != metadata.get("sha256"):
            raise _damaged(folder, "its checksum differs")
        return arrays, metadata

    def write_next(self, series: Path, arrays: Tensors, metadata: Mapping[str, Any]) -> None:
        """Replaces what a series holds. Whenever this is killed, `read_last` gives the old contents or the new.

        A series is a folder of numbered folders, of which the highest counts. One rename adds the next, whereas
        no portable call swaps two folders. Nothing is deleted but earlier members and leftovers of this method.
        """
        if not (earlier := self.check_series(series)):
            self.write(series / "1" if series.exists() else series, arrays, metadata, "" if series.exists() else "1")
        else:
            self.write(series / str(int(earlier[-1].name) + 1), arrays, metadata)
        for member in earlier:
            with contextlib.suppress(InputError):
                self._metadata(member)
                member.rename(series / f"{_STAGING}{member.name}")
        for leftover in series.glob(f"{_STAGING}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def read_last(self, series: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Returns what `write_next` was last given."""
        if not series.exists():
            raise InputError(f"{series} does not exist. {self.remedy}")
        return self.read((_members(series) or [series])[-1])

    def check_series(self, series: Path) -> list[Path]:
        """Returns the members, oldest first, or refuses a folder that is neither new, empty nor a series of these."""
        parent = next(path for path in (series.absolute(), *series.absolute().parents) if path.exists())
        if not series.exists() and not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write {series}, because {parent} is not a folder that you may write in.")
        if not series.exists() or (series.is_dir() and all(p.name.startswith(_STAGING) for p in series.iterdir())):
            return []
        try:
            members = _members(series)
            self._metadata(members[-1])
        except (IndexError, InputError):
            raise InputError(f"{series} exists and is not a {self.kind}, or is damaged; choose another.") from None
        return members

    def _metadata(self, folder: Path) -> dict[str, Any]:
        if not (folder / "_CHECKPOINT_METADATA").is_file():
            raise InputError(f"{folder} holds no {self.kind}. {self.remedy}")
        try:
            metadata = dict(json.loads((folder / "_CHECKPOINT_METADATA").read_bytes()).get("custom_metadata") or {})
        except (AttributeError, TypeError, ValueError) as error:
            raise _damaged(folder, first_line(error)[:200]) from error
        if metadata.get("format") != f"ifr_jax.{self.kind}":
            raise InputError(f"{folder} is an Orbax checkpoint of something else. {self.remedy}")
        return metadata


def _members(series: Path) -> list[Path]:
    found = [path for path in series.iterdir() if re.fullmatch("[0-9]+", path.name)] if series.is_dir() else []
    return sorted((path for path in found if (path / "_CHECKPOINT_METADATA").exists()), key=lambda p: int(p.name))


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"{folder} is damaged ({cause}); copy it again, or make it anew.")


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
