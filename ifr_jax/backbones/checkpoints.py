"""Reads other people's weights files: safetensors and PyTorch checkpoints."""

import argparse
import functools
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ifr_jax.backbones.lazy_tensors import LazyTensors, ReadTensor
from ifr_jax.backbones.model_folder import shards_of
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage.arrays import Tensors

# Where a state dict is kept by FewTURE's meta fine-tuning; its pre-training, DINO's and iBOT's; and URL.
_STATE_KEYS = ("params", "teacher", "state_dict")
_HEADS = ("fc.", "cls_fn.", "head.", "classifier.", "pooler.")
_UNUSED = ("num_batches_tracked", "relative_position_index", "mask_token", "masked_embed")


def read_weights(path: Path) -> tuple[Tensors, Tensors, Mapping[str, Any]]:
    """Returns the backbone's tensors, those of any head, and all that a PyTorch checkpoint holds."""
    readers: dict[str, ReadTensor] = {}
    for shard in shards_of(path):
        more, content = _read_file(shard)
        readers |= more
    named = {name.removeprefix("module.").removeprefix("backbone."): read for name, read in readers.items()}
    used = {name: read for name, read in named.items() if not name.endswith(_UNUSED)}
    heads = {name: read for name, read in used.items() if name.startswith(_HEADS)}
    return LazyTensors({name: read for name, read in used.items() if name not in heads}), LazyTensors(heads), content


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
    state = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), Mapping)), content)
    tensors = {str(name): value.detach().float().numpy for name, value in state.items() if torch.is_tensor(value)}
    if not tensors:
        raise InputError(f"{path} holds no state_dict; save the model's state_dict().")
    return tensors, content
