"""Between a Flax module and a flat dictionary of tensors with PyTorch's names and layout."""

import hashlib
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx

from ifr_jax.core.errors import InputError

Tensors = Mapping[str, np.ndarray]

_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_TORCH_TO_FLAX_AXES, _FLAX_TO_TORCH_AXES = (2, 3, 1, 0), (3, 2, 0, 1)


def to_tensors(module: nnx.Module) -> dict[str, np.ndarray]:
    """Returns the module's weights."""
    return {
        name: np.ascontiguousarray(_transposed(np.asarray(variable[...]), _FLAX_TO_TORCH_AXES))
        for name, variable in _variables(module).items()
    }


def fill(module: nnx.Module, tensors: Tensors) -> None:
    """Sets every weight of the module, which may be abstract, or refuses tensors that do not fit exactly."""
    variables = _variables(module)
    found = {name: _transposed(tensor, _TORCH_TO_FLAX_AXES) for name, tensor in tensors.items()}
    shared = [name for name in variables if name in found]
    faults = {
        "missing": [name for name in variables if name not in found],
        "unexpected": [name for name in found if name not in variables],
        "of the wrong shape": [name for name in shared if found[name].shape != variables[name].shape],
        "not finite": [name for name in shared if not np.isfinite(found[name]).all()],
    }
    if any(faults.values()):
        raise InputError("; ".join(_listed(fault, names) for fault, names in faults.items() if names))
    for name, variable in variables.items():
        variable.set_value(jnp.asarray(found[name], jnp.float32))


def digest(tensors: Tensors) -> str:
    """Returns a SHA-256 of the names and values, which no file format affects."""
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode() + tensors[name].tobytes())
    return hasher.hexdigest()


def _variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    return {
        ".".join([*map(str, path[:-1]), _TORCH_NAMES.get(str(path[-1]), str(path[-1]))]): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable)
    }


def _transposed(tensor: np.ndarray, kernel_axes: tuple[int, ...]) -> np.ndarray:
    return tensor.transpose(kernel_axes) if tensor.ndim == 4 else tensor


def _listed(fault: str, names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"{fault}: {', '.join(names[:5])}{more}"
