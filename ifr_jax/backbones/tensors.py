"""Between a Flax module and a flat dictionary of tensors with PyTorch's names and layout."""

import collections

import jax
import numpy as np
from flax import nnx

from ifr_jax.errors import InputError, first_few
from ifr_jax.storage.arrays import Tensors, to_numpy

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_TORCH_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}


class TensorMismatchError(InputError):
    """Tensors that are not exactly a module's weights."""


def to_tensors(module: nnx.Module) -> dict[str, np.ndarray]:
    """Returns every array of any NNX module, except the state of its random number generators."""
    state = nnx.to_flat_state(nnx.state(module))
    arrays = {
        (*map(str, path), *(jax.tree_util.keystr((key,), simple=True) for key in inner)): to_numpy(leaf)
        for path, node in state
        if not isinstance(node, nnx.RngState)
        for inner, leaf in jax.tree.leaves_with_path(node.get_value() if isinstance(node, nnx.Variable) else node)
    }
    # A layer with both a kernel and a scale would have two tensors called "weight"; these keep their own names.
    uses = collections.Counter(map(_torch_name, arrays))
    tensors = {}
    for path, array in arrays.items():
        name = _torch_name(path) if uses[_torch_name(path)] == 1 else ".".join(path)
        tensors[name] = np.array(array.transpose(_torch_axes(path, array.ndim)), order="C", copy=None)
    return tensors


def fill(module: nnx.Module, tensors: Tensors) -> None:
    """Sets every weight of the module, which may be abstract, or refuses tensors that do not fit exactly."""
    variables, axes = {}, {}
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            variables[_torch_name(path)], axes[_torch_name(path)] = node, _torch_axes(path, len(node.shape))
    shapes = {name: tuple(variables[name].shape[axis] for axis in axes[name]) for name in variables if name in tensors}
    faults = {
        "missing": [name for name in variables if name not in tensors],
        "unexpected": [name for name in tensors if name not in variables],
        "of the wrong shape": [name for name, shape in shapes.items() if tensors[name].shape != shape],
        "not finite": [name for name in shapes if not np.isfinite(tensors[name]).all()],
    }
    if any(faults.values()):
        found = (f"{fault}: {first_few(names)}" for fault, names in faults.items() if names)
        raise TensorMismatchError("Tensors " + "; ".join(found))
    for name, variable in variables.items():
        in_flax_layout = tensors[name].transpose(np.argsort(axes[name]))
        # `jnp.asarray` would compile for each shape, and without the copy a CPU may share the caller's memory.
        variable.set_value(jax.device_put(np.array(in_flax_layout)))


def _torch_name(path: tuple[object, ...]) -> str:
    *layers, last = map(str, path)
    return ".".join([*layers, _TORCH_NAMES.get(last, last)])


def _torch_axes(path: tuple[object, ...], rank: int) -> tuple[int, ...]:
    """Returns the order in which PyTorch keeps the axes of this Flax array."""
    return _TORCH_KERNEL_AXES[rank] if path[-1] == "kernel" and rank in _TORCH_KERNEL_AXES else tuple(range(rank))
