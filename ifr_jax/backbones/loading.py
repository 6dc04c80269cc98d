"""From a name or a path to a backbone."""

import dataclasses
import os
import re
from pathlib import Path

from flax import nnx

from ifr_jax.backbones.checkpoints import HUB_WEIGHTS, Checkpoint, download, read_checkpoint
from ifr_jax.backbones.converted import read_converted
from ifr_jax.backbones.resnet import STEMS, ResNet18
from ifr_jax.backbones.tensors import fill
from ifr_jax.core.errors import InputError

DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".tar", ".bin", ".ckpt")


def load_backbone(name: str | os.PathLike[str] = DEFAULT_BACKBONE, *, image_size: int | None = None) -> ResNet18:
    """Loads a frozen backbone, with the preprocessing that its weights expect.

    Args:
        name: A Hub id, a safetensors file, a PyTorch checkpoint, a folder holding `model.safetensors`, or a
            folder written by `ifr convert`. A local path takes precedence over a Hub id.
        image_size: Replaces the backbone's own.

    Returns:
        A Flax NNX module from normalised images [N, size, size, 3] to maps [N, H, W, C]. Its
        `preprocessing` has `resize` and `normalise`, which make that input from a PIL image.

    Raises:
        ValueError: If the weights cannot be found or read, or are not exactly a ResNet-18's.
    """
    tensors, fields = _find(name)
    first_kernel = tensors["conv1.weight"].shape[-1:] if "conv1.weight" in tensors else None
    stem = "url" if first_kernel == (STEMS["url"].kernel_size,) else "imagenet"
    if image_size is not None:
        fields = {**fields, "image_size": image_size}
    preprocessing = dataclasses.replace(STEMS[stem].preprocessing, **fields)

    backbone = nnx.eval_shape(lambda: ResNet18(stem, preprocessing, rngs=nnx.Rngs(0)))
    try:
        fill(backbone, tensors)
    except InputError as error:
        raise InputError(
            f"The weights in {name} do not fit a ResNet-18 from URL, timm or torchvision. Tensors {error}."
        ) from None
    return backbone


def _find(name: str | os.PathLike[str]) -> Checkpoint:
    if not str(name):
        raise InputError(f"No backbone was given; use a path or a Hub id such as {DEFAULT_BACKBONE}.")
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return read_checkpoint(path / HUB_WEIGHTS) if (path / HUB_WEIGHTS).is_file() else read_converted(path)
    if path.is_file():
        return read_checkpoint(path)
    if isinstance(name, str) and _HUB_ID.fullmatch(name) and not name.endswith(_WEIGHT_SUFFIXES):
        return read_checkpoint(download(name))
    raise InputError(f"Backbone {name} does not exist; check the path, or use a Hub id such as {DEFAULT_BACKBONE}.")
