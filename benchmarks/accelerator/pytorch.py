"""Where PyTorch runs, and its settings for each of our precisions."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import torch
from torch import Tensor

from benchmarks.rivals import torch_network
from ifr_jax.backbones.contract import Backbone
from ifr_jax.runtime.precision import BFLOAT16, MIXED, PRECISION

_WHITE = 255


class Placement(NamedTuple):
    """PyTorch's device, whether its speed there can be set beside JAX's, and what a reader must know of that."""

    device: str
    is_comparable: bool
    note: str = ""


def placement() -> Placement:
    """Puts PyTorch on JAX's device if it can."""
    backend, has_cuda, num_devices = jax.default_backend(), torch.cuda.is_available(), jax.local_device_count()
    if backend != "cpu" and not (backend == "gpu" and has_cuda):
        lacks = "has no CUDA" if backend == "gpu" else "cannot use it"
        note = f"JAX runs on a {backend.upper()} and this PyTorch {lacks}, so PyTorch is not timed."
        return Placement("cpu", False, f"{note} It computes the references for parity on the CPU.")
    device = "cpu" if backend == "cpu" else "cuda"
    if device == "cuda" and num_devices > 1:
        note = f"JAX uses {num_devices} GPUs and PyTorch would use one, so it is not timed; set CUDA_VISIBLE_DEVICES=0."
        return Placement(device, False, note)
    if device == "cpu" and has_cuda:
        return Placement(device, True, "PyTorch sees a GPU that JAX does not, so both run on the CPU.")
    return Placement(device, True)


def set_precision(precision: str, device: str) -> contextlib.AbstractContextManager:
    """Sets the process's TF32 flags, and returns the autocast for the thread that computes to enter."""
    torch.backends.cuda.matmul.allow_tf32 = precision != PRECISION
    torch.backends.cudnn.allow_tf32 = precision != PRECISION
    torch.backends.cudnn.benchmark = True
    # With its cache, autocast would use a parameter's first value in every step of an episode.
    return torch.autocast(device, torch.bfloat16, enabled=precision in (MIXED, BFLOAT16), cache_enabled=False)


def network_from_bytes(backbone: Backbone, device: str) -> Callable[[Tensor], Tensor]:
    """Returns the function from bytes [N, size, size, 3] on the host to maps [N, C, H, W] on the device."""
    network = torch_network(backbone, device)
    mean = torch.tensor(backbone.preprocessing.mean, device=device)
    deviation = torch.tensor(backbone.preprocessing.std, device=device)

    @torch.no_grad()
    def embed(pixels: Tensor) -> Tensor:
        fractions = pixels.to(device, non_blocking=True) / _WHITE
        images = (fractions - mean) / deviation
        return network(images.permute(0, 3, 1, 2))

    return embed
