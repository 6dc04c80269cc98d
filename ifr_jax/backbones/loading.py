"""From a name or a path to a backbone."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ifr_jax.backbones import hub
from ifr_jax.backbones.architectures import Checkpoint, Pretrained, build
from ifr_jax.backbones.backbone import Backbone
from ifr_jax.backbones.converted import read_converted
from ifr_jax.backbones.hugging_face import check_model_type
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.recognition import read_checkpoint
from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, is_remote

DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".tar", ".bin", ".ckpt")


def load_backbone(
    name: Location = DEFAULT_BACKBONE, *, image_size: int | None = None, preprocessing: Mapping[str, Any] | None = None
) -> Pretrained:
    """Loads a frozen ResNet-18, ViT or Swin-Tiny, with the preprocessing that its weights expect.

    Args:
        name: A Hub id, a safetensors file, a PyTorch checkpoint, a model folder as the Hub keeps them, or a
            folder written by `ifr convert`. A path may be in a bucket. A local one takes precedence over a Hub id.
        image_size: Replaces the backbone's own. A ViT takes multiples of its patch size, and Swin of 32.
        preprocessing: Other fields of `Preprocessing` to replace, by name.

    Returns:
        A Flax NNX module from normalised images [N, size, size, 3] to maps [N, H, W, C]. Its
        `preprocessing` has `resize` and `normalise`, which make that input from a PIL image.

    Raises:
        ValueError: If the weights cannot be found or read, are not exactly those of a supported architecture, or
            cannot take this image size.
    """
    changes: dict[str, Any] = dict(preprocessing or {}) | ({} if image_size is None else {"image_size": image_size})
    for field in changes:
        check_choice("field of preprocessing", field, (known.name for known in dataclasses.fields(Preprocessing)))
    checkpoint = _find(name)
    changed = dataclasses.replace(checkpoint.preprocessing, **changes)
    return build(checkpoint._replace(preprocessing=changed), str(name))


def as_backbone(
    backbone: Location | Backbone, image_size: int | None, preprocessing: Mapping[str, Any] | None
) -> Backbone:
    """Loads a backbone that is given by name, and passes on one that is loaded already."""
    if isinstance(backbone, str | os.PathLike):
        return load_backbone(backbone, image_size=image_size, preprocessing=preprocessing)
    if image_size is not None or preprocessing:
        raise InputError("A loaded backbone has its own image_size and preprocessing; pass them to load_backbone.")
    return backbone


def _find(name: Location) -> Checkpoint:
    if not str(name):
        raise InputError(f"No backbone was given; use a path or a Hub id such as {DEFAULT_BACKBONE}.")
    if is_remote(name):
        with files.local_copy(name) as copy:
            try:
                return _find(copy)
            except InputError as error:
                raise InputError(str(error).replace(str(copy), str(name))) from error
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        weights = [path / file for file in hub.WEIGHTS if (path / file).is_file()]
        return read_checkpoint(weights[0]) if weights else read_converted(path)
    if path.is_file():
        return read_checkpoint(path)
    if isinstance(name, str) and _HUB_ID.fullmatch(name) and not name.endswith(_WEIGHT_SUFFIXES):
        return read_checkpoint(hub.download(name, functools.partial(_check_hub_config, name)))
    raise InputError(f"Backbone {name} does not exist; check the path, or use a Hub id such as {DEFAULT_BACKBONE}.")


def _check_hub_config(hub_id: str, config: dict[str, Any]) -> None:
    if "model_type" in config:
        check_model_type(config, hub_id)
