"""Reads what `torch.save` wrote, and runs no code from the file.

PyTorch's `weights_only` loader refuses any class that it does not know. Checkpoints often hold such objects beside
their tensors, so each of those classes is replaced by a stand-in that does nothing, and is never imported.
"""

import argparse
import collections
import contextlib
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ifr_jax.errors import InputError, first_line

_OLDEST_TORCH = "2.6"  # In earlier ones, a file can run code in spite of `weights_only`.

# Only the format of PyTorch 1.6 and later can be asked for its classes. In older files, these are expected.
_USUAL_CLASSES = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "collections.defaultdict"),
    *("builtins.dict", "builtins.list", "builtins.int", "builtins.float", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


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
