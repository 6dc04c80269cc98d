"""Weights in other people's formats: the Hugging Face Hub, safetensors and PyTorch checkpoints."""

import argparse
import json
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from ifr_jax.backbones.tensors import Tensors
from ifr_jax.core.errors import InputError, first_line

HUB_WEIGHTS, _HUB_CONFIG = "model.safetensors", "config.json"


class Checkpoint(NamedTuple):
    """A backbone's tensors, and the fields of `Preprocessing` that came with them."""

    tensors: Tensors
    preprocessing: Mapping[str, Any]


def download(hub_id: str) -> Path:
    """Returns the weights file of a timm model on the Hub, from the Hub's cache if it is there."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        paths = []
        for name in (_HUB_CONFIG, HUB_WEIGHTS):
            cached = try_to_load_from_cache(hub_id, name)
            paths.append(cached if isinstance(cached, str) else hf_hub_download(hub_id, name))
    except Exception as error:  # The client raises its own errors, its HTTP library's and OSError.
        raise InputError(
            f"Backbone {hub_id!r} is not a local path, and the Hugging Face Hub did not supply it "
            f"({first_line(error)}). Check the name and the connection."
        ) from error
    return Path(paths[-1])


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a safetensors file or a PyTorch checkpoint, told apart by content, less any classifier."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        tensors = _read_safetensors(path)
    elif start.startswith((b"PK", b"\x80")):
        tensors = _read_torch(path)
    else:
        raise InputError(f"{path} is neither a safetensors file nor a PyTorch checkpoint; download it again.")

    named = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    backbone = {
        name: tensor.astype(np.float32)
        for name, tensor in named.items()
        if not name.startswith(("fc.", "cls_fn.")) and not name.endswith("num_batches_tracked")
    }
    return Checkpoint(backbone, _timm_preprocessing(path))


def _timm_preprocessing(weights: Path) -> dict[str, Any]:
    """Reads the mean and deviation from the config that timm keeps beside its weights."""
    config = weights.with_name(_HUB_CONFIG)
    if weights.name not in (HUB_WEIGHTS, "pytorch_model.bin") or not config.is_file():
        return {}
    try:
        settings = json.loads(config.read_bytes()).get("pretrained_cfg", {})
        return {key: tuple(map(float, settings[key])) for key in ("mean", "std") if key in settings}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {config} ({first_line(error)}); download it again.") from error


def _read_safetensors(path: Path) -> Tensors:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error


def _read_torch(path: Path) -> Tensors:
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f"Reading the PyTorch checkpoint {path} needs PyTorch: run `pip install torch`. "
            "`ifr convert` then makes a copy that loads without it."
        ) from error

    # URL stores its validation scores as NumPy scalars. Nothing outside this list is ever unpickled.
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

    state = content.get("state_dict", content) if isinstance(content, Mapping) else None
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds no state_dict; save the model's state_dict().")
    return {str(name): value.detach().float().numpy() for name, value in state.items() if torch.is_tensor(value)}
