"""The PyTorch counterpart of each of our backbones and methods, on any device and at each of our precisions."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import torch
from torch import Tensor

from benchmarks.pytorch.backbones import FoldedResNet, TorchSwin, TorchViT, fit_tsa
from benchmarks.pytorch.methods import fit_copa, fit_fewture, fit_ifr, fit_ncc, fit_pyramid, fit_release, fit_url
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.models.resnet import ResNet18
from ifr_jax.backbones.models.swin import Swin
from ifr_jax.backbones.models.vit import ViT
from ifr_jax.core.outputs import Features
from ifr_jax.core.support import Support
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.precision import BFLOAT16, MIXED, PRECISION

Device: TypeAlias = torch.device | str
Prepared: TypeAlias = tuple[Callable[[], Callable[[Any], Tensor]], Any]
"""A function that fits and returns the predictor, and the queries in the form that the predictor takes."""


def torch_network(backbone: Backbone, device: Device) -> Callable[[Tensor], Tensor]:
    """Returns the function from normalised images [N, 3, S, S] on the device to the last maps [N, C, H, W]."""
    if isinstance(backbone, ResNet18):
        return FoldedResNet(_weights(backbone, device))
    if isinstance(backbone, ViT):
        architecture = backbone.architecture
        return TorchViT(_weights(backbone, device), architecture.num_heads, architecture.eps, architecture.grid_offset)
    if isinstance(backbone, Swin):
        return TorchSwin(_weights(backbone, device))
    raise ValueError(f"A {type(backbone).__name__} has no PyTorch counterpart; use a ResNet18, a ViT or a Swin.")


def torch_episode(
    name: str, backbone: Backbone, support: Support, query: Features, device: Device, *, num_steps: int | None = None
) -> Callable[[], Tensor]:
    """Moves an episode to the device, and returns a function that fits and then returns the logits [Q, K].

    That function needs autograd, so it cannot run under `torch.no_grad`. It may return before the device has finished.
    The steps of "ifr_release" can amplify rounding until the logits are unrelated, so compare it after only a few.

    Args:
        name: The method, which has its default settings. "ifr" always computes its attention.
        backbone: What gave the features. TSA runs it, and FewTURE takes its temperature.
        support: In the form of the method's readout, with no padding, and sorted into classes of equal size.
        query: In the same form.
        device: Where to compute.
        num_steps: In place of the method's default, if it takes steps.
    """
    if name not in _EPISODES:
        raise ValueError(f"{name!r} has no PyTorch counterpart; use one of {', '.join(_EPISODES)}.")
    shots = len(support.labels) // support.num_classes
    is_balanced = np.array_equal(support.labels, np.repeat(np.arange(support.num_classes), shots))
    if not is_balanced or not (support.mask is None or np.all(support.mask)):
        raise ValueError("Give a support with no padding and as many images of each class, sorted by class.")
    method: Any = METHODS[name]().for_backbone(backbone)
    if num_steps is not None and hasattr(method, "num_steps"):
        method = method.replace(num_steps=num_steps)
    fit, queries = _EPISODES[name](method, support, query, device)
    return lambda: fit()(queries)


def _ncc(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    fit = functools.partial(fit_ncc, _tensor(support.features, device), _labels(support, device))
    return fit, _tensor(query, device)


def _url(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    maps, queries = (_tensor(vectors, device)[:, :, None, None] for vectors in (support.features, query))
    return functools.partial(fit_url, maps, _labels(support, device), method.learning_rate, method.num_steps), queries


def _ifr(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    settings = method.alpha, method.init_scale, method.learning_rate, method.num_steps
    return functools.partial(fit_ifr, *_maps_labels_views(support, device), *settings), _maps(query, device)


def _ifr_release(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    fit = functools.partial(fit_release, *_maps_labels_views(support, device), method.num_steps)
    return fit, _maps(query, device)


def _copa(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    settings = method.learning_rate, method.weight_decay, method.num_steps
    fit = functools.partial(fit_copa, _tensor(support.features, device), _labels(support, device), *settings)
    return fit, _tensor(query, device)


def _tsa(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    resnet = FoldedResNet(_weights(method.backbone, device))
    images, queries = (_tensor(x, device).permute(0, 3, 1, 2) for x in (support.features, query))  # Channels last.
    return functools.partial(fit_tsa, resnet, images, _labels(support, device), method.num_steps), queries


def _fewture(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    tokens, queries = (_tensor(maps, device).flatten(1, 2) for maps in (support.features, query))
    temperature = float(method.for_training(tokens.shape[-1]).temperature)
    settings = method.learning_rate, method.num_steps, method.mask_window, method.mask_across_images
    by_class = tokens.unflatten(0, (support.num_classes, -1))
    return functools.partial(fit_fewture, by_class, temperature, *settings), queries


def _pyramid(method: Any, support: Support, query: Features, device: Device) -> Prepared:
    groups, queries = ([_tensor(x, device) for x in stages.groups] for stages in (support.features, query))
    return functools.partial(fit_pyramid, groups, _labels(support, device), support.features.family, method), queries


_EPISODES: dict[str, Callable[[Any, Support, Features, Device], Prepared]] = {
    "ncc": _ncc,
    "url": _url,
    "ifr": _ifr,
    "ifr_release": _ifr_release,
    "copa": _copa,
    "tsa": _tsa,
    "fewture": _fewture,
    "pyramid": _pyramid,
}


def _tensor(array: Any, device: Device) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), device=device)


def _weights(backbone: Backbone, device: Device) -> dict[str, Tensor]:
    return {name: _tensor(array, device) for name, array in to_tensors(backbone).items()}


def _labels(support: Support, device: Device) -> Tensor:
    return _tensor(support.labels, device).long()


def _maps(maps: Any, device: Device) -> Tensor:
    """Lays maps [..., H, W, C] out as [N, C, H, W], as the papers' code has them."""
    return _tensor(maps, device).flatten(0, -4).permute(0, 3, 1, 2).contiguous()


def _maps_labels_views(support: Support, device: Device) -> tuple[Tensor, Tensor, Tensor]:
    if support.views is None:
        raise ValueError("This method needs augmented views; pass Support(..., views=maps) with shape [V, N, H, W, C].")
    return _maps(support.features, device), _labels(support, device), _maps(support.views, device)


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
