"""Works out what a weights file holds, from its tensors and what was saved with them."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ifr_jax.backbones import hub
from ifr_jax.backbones.architectures import SUPPORTED, Checkpoint
from ifr_jax.backbones.checkpoints import read_weights
from ifr_jax.backbones.hugging_face import from_hugging_face, is_hugging_face
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.resnet import STEMS, ResNetArchitecture
from ifr_jax.backbones.swin import SwinArchitecture
from ifr_jax.backbones.vit import ViTArchitecture
from ifr_jax.core.errors import InputError, first_line
from ifr_jax.storage.arrays import Tensors

DINO = Preprocessing(interpolation="bicubic", crop_fraction=224 / 256, keep_aspect_ratio=True)
FEWTURE = Preprocessing(crop_fraction=224 / 256)
FEWTURE_CIFAR_FS = dataclasses.replace(FEWTURE, mean=(0.5071, 0.4866, 0.4409), std=(0.2009, 0.1984, 0.2023))

# By the dataset that a pre-trained checkpoint's arguments name. DINO's and iBOT's name none.
_FEWTURE_DATASETS = {"miniimagenet": FEWTURE, "tieredimagenet": FEWTURE, "fc100": FEWTURE, "cifar_fs": FEWTURE_CIFAR_FS}
# Tensors do not show the number of heads, so only the standard sizes can load without a config.
_VIT_HEADS = {192: 3, 384: 6, 768: 12}


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads and describes a weights file from another library."""
    tensors, extras = read_weights(path)
    if is_hugging_face(tensors):
        return from_hugging_face(tensors, path.parent)
    if any(name.startswith("layer1.") for name in tensors):
        checkpoint = _resnet(tensors)
    elif "layers.0.blocks.0.attn.relative_position_bias_table" in tensors:
        checkpoint = _transformer(tensors, SwinArchitecture(), extras, path)
    elif vit := _vit_architecture(tensors):
        checkpoint = _transformer(tensors, vit, extras, path)
    else:
        raise InputError(f"{path} holds no known architecture. {SUPPORTED}")
    return _with_timm_config(checkpoint, path.with_name(hub.CONFIG)) if path.name in hub.WEIGHTS else checkpoint


def _resnet(tensors: Tensors) -> Checkpoint:
    is_urls = "conv1.weight" in tensors and tensors["conv1.weight"].shape[-1:] == (STEMS["url"].kernel_size,)
    stem = "url" if is_urls else "imagenet"
    return Checkpoint(tensors, ResNetArchitecture(stem), STEMS[stem].preprocessing, saw_imagenet=not is_urls)


def _vit_architecture(tensors: Tensors) -> ViTArchitecture | None:
    match [tensors[name].shape for name in ("patch_embed.proj.weight", "pos_embed") if name in tensors]:
        case [(width, 3, patch_size, _), (1, length, _)] if width in _VIT_HEADS and patch_size and length:
            return ViTArchitecture(
                width=width,
                depth=12,
                num_heads=_VIT_HEADS[width],
                mlp_width=4 * width,
                patch_size=patch_size,
                grid_size=math.isqrt(length - 1),
                layer_scale="blocks.0.ls1.gamma" in tensors,
                eps=1e-6,
                grid_offset=0.1,
            )
    return None


def _transformer(
    tensors: Tensors, architecture: ViTArchitecture | SwinArchitecture, extras: Mapping[str, Any], path: Path
) -> Checkpoint:
    """Tells FewTURE's two kinds of checkpoint from the releases of DINO, iBOT and timm."""
    if "params" in extras:
        return Checkpoint(tensors, architecture, FEWTURE, False, _temperature(extras.get("temp_sim"), path))
    if preprocessing := _FEWTURE_DATASETS.get(str(getattr(extras.get("args"), "dataset", None))):
        return Checkpoint(tensors, architecture, preprocessing, saw_imagenet=False)
    return Checkpoint(tensors, architecture, DINO, saw_imagenet=True)


def _temperature(tau: object, path: Path) -> float | None:
    """FewTURE learns log tau, but saves tau itself."""
    if tau is None:
        return None
    if not (isinstance(tau, numbers.Real) and 0 < float(tau) < math.inf):
        raise InputError(f"temp_sim in {path} is {tau!r}; it must be a positive number, or left out.")
    return float(tau)


def _with_timm_config(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Applies the config that timm keeps beside its weights. A ResNet keeps its size, and is not cropped."""
    settings = hub.read_json(path).get("pretrained_cfg", {})
    names = {"mean": "mean", "std": "std"}
    try:
        fields = {}
        if not isinstance(checkpoint.architecture, ResNetArchitecture):
            names |= {"interpolation": "interpolation", "crop_pct": "crop_fraction"}
            fields = {"image_size": settings["input_size"][-1]} if "input_size" in settings else {}
        fields |= {field: settings[key] for key, field in names.items() if key in settings}
        return checkpoint._replace(preprocessing=dataclasses.replace(checkpoint.preprocessing, **fields))
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error
