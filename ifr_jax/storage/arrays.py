"""Named arrays: pytrees as flat dictionaries of them, and the files of NumPy, safetensors and PyTorch that hold them.

Nothing in such a file is run, as a pickle would be. PyTorch's `weights_only` loader refuses any class that it does not
know, yet checkpoints often hold such objects beside their tensors. So each of those classes is replaced by a stand-in
that does nothing, and is never imported.
"""

import argparse
import collections
import contextlib
import hashlib
import pickle
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from ifr_jax.errors import InputError, first_line
from ifr_jax.storage import files
from ifr_jax.storage.files import is_remote

Tensors = Mapping[str, np.ndarray]

_SEPARATOR = ":"

NPZ = ".npz"

_SAVED_BFLOAT16 = np.dtype("V2")  # NumPy's format has no name for the type, and keeps only its size.

_OLDEST_TORCH = "2.6"  # In earlier ones, a file can run code in spite of `weights_only`.

# Only the format of PyTorch 1.6 and later can be asked for its classes. In older files, these are expected.
_USUAL_CLASSES = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "collections.defaultdict"),
    *("builtins.dict", "builtins.list", "builtins.int", "builtins.float", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


def digest(tensors: Tensors) -> str:
    """Returns a SHA-256 of the names and values, which no file format affects."""
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(np.ravel(tensors[name]).view(np.uint8).data)  # Unlike `tobytes`, this copies nothing.
    return hasher.hexdigest()


def named_leaves(tree: Any) -> dict[str, np.ndarray]:
    """Flattens a pytree to NumPy arrays named as `outer:inner`."""
    return {_name(path): to_numpy(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def fill_leaves(structure: Any, arrays: Tensors) -> Any:
    """Undoes `named_leaves`, given any pytree of the same structure and shapes."""

    def fill(path: tuple[Any, ...], leaf: Any) -> Any:
        array: Any = arrays[_name(path)]
        return (jax.random.wrap_key_data(array, dtype=leaf.dtype) if _is_key(leaf) else array).reshape(leaf.shape)

    return jax.tree.map_with_path(fill, structure)


def to_numpy(leaf: Any) -> np.ndarray:
    """Returns an array or a number on the host, and a random key as its words."""
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def section(arrays: Tensors, outer: str) -> dict[str, np.ndarray]:
    """Returns the arrays under one outer name, without it."""
    prefix = outer + _SEPARATOR
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=_SEPARATOR)


class Arrays(NamedTuple):
    """The names of all that a file holds, and those of its arrays that were asked for."""

    names: list[str]
    found: dict[str, np.ndarray]


def is_array_file(path: str) -> bool:
    """Tells whether the name promises named arrays, and is not a folder's."""
    with files.explaining_failure(path):
        return Path(path).suffix.lower() in _READERS and not files.is_folder(path)


def read_arrays(path: str, wanted: Collection[str]) -> Arrays:
    """Reads a file on a disk or in a bucket, in the format that its suffix names."""
    with files.local_copy(path) if is_remote(path) else contextlib.nullcontext(Path(path)) as local:
        try:
            return _READERS[local.suffix.lower()](local, wanted)
        except InputError:
            raise
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"Cannot read {path} ({files.cause(error)}); check the path and your access.") from error
        except MemoryError as error:
            raise InputError(f"{path} does not fit in memory; save fewer rows, or pooled vectors.") from error
        except Exception as error:  # A damaged file raises whatever the reader trips on.
            raise InputError(f"Cannot read {path} ({first_line(error)}); copy or save it again.") from error


def _read_npz(path: Path, wanted: Collection[str]) -> Arrays:
    def read(name: str) -> np.ndarray:
        try:
            array = np.asarray(archive[name])
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InputError(
                f"In {path}, `{name}` holds Python objects, which are not safe to load; "
                "save it with np.stack if it is a list of rows, or with .astype(str) if it is text."
            ) from error
        return array.view(jnp.bfloat16) if array.dtype == _SAVED_BFLOAT16 else array

    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return Arrays(list(archive), {name: read(name) for name in wanted if name in archive})


def _read_safetensors(path: Path, wanted: Collection[str]) -> Arrays:
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        return Arrays(names, {name: file.get_tensor(name) for name in wanted if name in names})


def _read_torch(path: Path, wanted: Collection[str]) -> Arrays:
    try:
        import torch
    except ImportError as error:
        raise InputError(f"Reading {path} needs PyTorch; run `pip install torch`, or use np.savez.") from error

    def as_array(value: Any) -> np.ndarray:
        if isinstance(value, Unread | Mapping):
            raise InputError(f"{path} has more than tensors and lists under {' or '.join(wanted)}; use np.savez.")
        if not torch.is_tensor(value):
            return np.asarray(value)
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)

    content = load_torch(path)
    named = content if isinstance(content, Mapping) else {}
    return Arrays(list(map(str, named)), {name: as_array(named[name]) for name in wanted if name in named})


_READERS = {NPZ: _read_npz, ".safetensors": _read_safetensors, ".pt": _read_torch, ".pth": _read_torch}


class Unread:
    """Stands for an object that was not loaded. `made_of` holds what its class would have been called with."""

    made_of: tuple[Any, ...]

    def __new__(cls, *made_of: Any) -> "Unread":
        unread = super().__new__(cls)
        unread.made_of = made_of
        return unread

    def __setstate__(self, state: Any) -> None:
        pass


class _Record:
    """Stands for a kind of dictionary or a plain object, whose items and attributes are kept."""

    def __new__(cls, *made_of: Any) -> Any:
        return collections.OrderedDict()


def load_torch(path: Path) -> Any:
    """Returns a file's tensors, numbers and containers, with stand-ins for all else. PyTorch must be installed."""
    import torch

    if torch.__version__ < _OLDEST_TORCH:  # It compares as a version, not as text.
        raise InputError(f"Reading {path} needs PyTorch {_OLDEST_TORCH} or later, not {torch.__version__}; upgrade it.")

    def load(otherwise: type) -> Any:
        is_zip = zipfile.is_zipfile(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _USUAL_CLASSES
        stand_ins: list[Any] = [(_stand_in(name, otherwise), name) for name in names]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)

    try:
        with contextlib.suppress(pickle.UnpicklingError, TypeError, ValueError):  # Some object is no record.
            return load(_Record)
        return load(Unread)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects that are not safe to load; save only its tensors."
        ) from error
    except Exception as error:  # A damaged file raises whatever the reader trips on.
        raise InputError(f"Cannot read {path} ({first_line(error)}); download or save it again.") from error


def _stand_in(name: str, otherwise: type) -> Any:
    if name.startswith("numpy."):
        return _number if name.endswith(".scalar") else Unread
    if "dict" in name.lower():
        return _Record
    return {"argparse.Namespace": argparse.Namespace, "collections.deque": _empty_list}.get(name, otherwise)


def _number(dtype: Unread, data: bytes = b"") -> Any:
    """Reads a NumPy scalar from its bytes, which NumPy refuses to do for a Python object."""
    return np.frombuffer(data, dtype.made_of[0])[0] if data else None


def _empty_list(*made_of: Any) -> list[Any]:
    return []
