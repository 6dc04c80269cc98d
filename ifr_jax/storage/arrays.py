"""Pytrees as flat dictionaries of named arrays."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

Tensors = Mapping[str, np.ndarray]

_SEPARATOR = ":"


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
