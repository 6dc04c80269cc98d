"""Reads other people's weights files: safetensors and PyTorch checkpoints.

Tensors that are read only when they are asked for.

Finds a network's tensors under the prefixes that wrappers put before their names.

From another library's names for tensors to those of our layers.
"""

import argparse
import collections
import functools
import pickle
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import nnx

from ifr_jax.backbones.hub import shards_of
from ifr_jax.errors import InputError, first_few, first_line
from ifr_jax.storage.arrays import Tensors, check_torch_version, to_numpy

ReadTensor = Callable[[], np.ndarray]


class LazyTensors(Mapping[str, np.ndarray]):
    """Listing the names reads nothing. Each look-up reads one tensor, as float32."""

    def __init__(self, readers: Mapping[str, ReadTensor]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> np.ndarray:
        return self._readers[name]().astype(np.float32, copy=False)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


# PyTorch's own wrappers. All but the first may stand around any layer.
_WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_USUAL_PREFIX = "backbone."


def without_wrappers(name: str) -> str:
    """Drops what compiling, sharding and data parallelism add to a name."""
    return _WRAPPERS.sub("", name)


def outermost_prefixes(names: Collection[str], markers: Collection[str]) -> list[str]:
    """Returns the prefixes, of the fewest parts, after which some name matches one of the regular expressions.

    If none does, the usual prefix counts wherever a name has it.
    """
    split = [name.split(".") for name in names]
    for depth in range(max(map(len, split), default=0)):
        marked = (parts for parts in split if any(re.fullmatch(marker, ".".join(parts[depth:])) for marker in markers))
        if prefixes := {"".join(f"{part}." for part in parts[:depth]) for parts in marked}:
            return sorted(prefixes)
    return [_USUAL_PREFIX] if any(name.startswith(_USUAL_PREFIX) for name in names) else []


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


# Where a state dict is kept by FewTURE's meta fine-tuning; its pre-training, DINO's and iBOT's; URL and Lightning;
# the reference scripts of torchvision and DeiT; and MetaOptNet.
_STATE_KEYS = ("params", "teacher", "state_dict", "model", "embedding")
_UNUSED = ("num_batches_tracked", "relative_position_index", "mask_token", "masked_embed")


def read_weights(path: Path) -> tuple[dict[str, ReadTensor], Mapping[str, Any]]:
    """Returns a function that reads each tensor, and all that a PyTorch checkpoint holds."""
    readers: dict[str, ReadTensor] = {}
    for shard in shards_of(path):
        more, content = _read_file(shard)
        readers |= more
    originals: dict[str, str] = {}
    for name in readers:
        if (first := originals.setdefault(without_wrappers(name), name)) != name:
            raise InputError(f"{path} holds both {first} and {name}; save one network's state_dict() alone.")
    return {name: readers[original] for name, original in originals.items() if not name.endswith(_UNUSED)}, content


def _read_file(path: Path) -> tuple[dict[str, ReadTensor], dict[str, Any]]:
    """Tells the two formats apart by content."""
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

    check_torch_version(path)

    # URL and FewTURE store their scores as NumPy scalars. Nothing outside this list is ever unpickled.
    scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    allowed += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects that are not safe to load; save only its state_dict."
        ) from error
    except Exception as error:  # A damaged file raises whatever the reader trips on.
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error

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
