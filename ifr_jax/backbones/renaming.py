"""From another library's names for tensors to those of our layers."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ifr_jax.storage.arrays import Tensors


def rename(tensors: Tensors, replacements: Mapping[str, str]) -> Tensors:
    """Replaces each regular expression in turn, in every name."""

    def new_name(name: str) -> str:
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {new_name(name): tensor for name, tensor in tensors.items()}


def join(tensors: Tensors, layers: Sequence[str], joined: str) -> Tensors:
    """Makes one dense layer of those that lie side by side, such as a query, a key and a value."""
    result, first = dict(tensors), f".{layers[0]}."
    for name in tensors:
        if first in name:
            parts = [result.pop(name.replace(first, f".{layer}.")) for layer in layers]
            result[name.replace(first, f".{joined}.")] = np.concatenate(parts)
    return result
