"""Tensors with PyTorch's names and layout: reading them from weights files, and moving them in and out of modules."""

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import nnx

from ifr_jax.backbones.hub import shards_of
from ifr_jax.errors import InputError, first_few, first_line
from ifr_jax.storage.arrays import Tensors, load_torch, to_numpy

ReadTensor = Callable[[], np.ndarray]

# What data parallelism adds to the start of a tensor's name, and what compiling and sharding add anywhere in it.
_WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")

# Where a state dict is kept by FewTURE's meta fine-tuning; its pre-training, DINO's and iBOT's; URL and Lightning;
# the reference scripts of torchvision and DeiT; and MetaOptNet.
_STATE_KEYS = ("params", "teacher", "state_dict", "model", "embedding")
_UNUSED = ("num_batches_tracked", "relative_position_index", "mask_token", "masked_embed")

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_TORCH_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}


class TensorMismatchError(InputError):
    """Tensors that are not exactly a module's weights."""


def read_weights(path: Path) -> tuple[dict[str, ReadTensor], Mapping[str, Any]]:
    """Opens a weights file or an index of shards.

    Returns a function that reads each tensor, by name; and for a PyTorch checkpoint, everything else in it.
    """
    readers: dict[str, ReadTensor] = {}
    for shard in shards_of(path):
        more, content = _read_file(shard)
        readers |= more
    originals: dict[str, str] = {}
    for name in readers:
        if (first := originals.setdefault(_WRAPPERS.sub("", name), name)) != name:
            raise InputError(f"{path} holds both {first} and {name}; save one network's state_dict() alone.")
    return {name: readers[original] for name, original in originals.items() if not name.endswith(_UNUSED)}, content


def _read_file(path: Path) -> tuple[dict[str, ReadTensor], dict[str, Any]]:
    """Does the same for one file, whose first bytes tell its format."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); give a whole weights file.") from error
    if start[8:] == b"{":
        return _read_safetensors(path), {}
    if start.startswith((b"PK", b"\x80")):
        return _read_torch(path)
    raise InputError(f"{path} is neither a safetensors file nor a PyTorch checkpoint; download it again.")


def _read_safetensors(path: Path) -> dict[str, ReadTensor]:
    def read(name: str) -> np.ndarray:
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: functools.partial(read, name) for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error


def _read_torch(path: Path) -> tuple[dict[str, ReadTensor], dict[str, Any]]:
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f"Reading the PyTorch checkpoint {path} needs PyTorch: run `pip install torch`. "
            "`ifr convert` then makes a copy that loads without it."
        ) from error

    content = load_torch(path)
    content = dict(content) if isinstance(content, Mapping) else {}
    state = _state_dict(content, torch.is_tensor, path)
    return {str(name): value.detach().float().numpy for name, value in state.items() if torch.is_tensor(value)}, content


def _state_dict(content: Mapping[Any, Any], is_tensor: Callable[[Any], bool], path: Path) -> Mapping[Any, Any]:
    """Returns the tensors under a usual key, or else the checkpoint's only mapping that holds any."""

    def holds_tensors(value: Any) -> bool:
        return isinstance(value, Mapping) and any(map(is_tensor, value.values()))

    nested = [key for key, value in content.items() if holds_tensors(value)]
    usual = [key for key in _STATE_KEYS if key in nested]
    if usual or len(nested) == 1:
        return content[(usual or nested)[0]]
    if not nested and holds_tensors(content):
        return content
    found = f"several state_dicts, under {nested}" if nested else f"no state_dict, only the keys {first_few(content)}"
    raise InputError(f"{path} holds {found}; save one model's state_dict() alone.")


def to_tensors(module: nnx.Module) -> dict[str, np.ndarray]:
    """Returns a module's arrays under PyTorch's names and in its layout, except random generators' state."""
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
    """Sets the weights of a module, which may be abstract, from PyTorch's tensors. They must fit exactly."""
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


def rename(tensors: Tensors, replacements: Mapping[str, str]) -> Tensors:
    """Renames the tensors by applying each regular expression and its replacement in turn."""

    def new_name(name: str) -> str:
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {new_name(name): tensor for name, tensor in tensors.items()}


def join(tensors: Tensors, layers: Sequence[str], joined: str) -> Tensors:
    """Concatenates sibling dense layers, such as `q`, `k` and `v`, into one layer named `joined`."""
    result, first = dict(tensors), f".{layers[0]}."
    for name in tensors:
        if first in name:
            parts = [result.pop(name.replace(first, f".{layer}.")) for layer in layers]
            result[name.replace(first, f".{joined}.")] = np.concatenate(parts)
    return result
