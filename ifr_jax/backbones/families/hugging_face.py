"""ViT and DINOv2 as the `transformers` library saves them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ifr_jax.backbones.contract import Checkpoint, Facts
from ifr_jax.backbones.family import Weights, check_config, register_family, supported
from ifr_jax.backbones.hub import CONFIG, PREPROCESSOR_CONFIG, read_json
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_integer, first_line
from ifr_jax.storage.arrays import Tensors

_TIMM_NAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.cls_token": "cls_token",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_FILTERS = {2: "bilinear", 3: "bicubic"}

# What each model's image processor does where its config is silent.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "vit": {"size": 224, "resample": 2, "image_mean": (0.5,) * 3, "image_std": (0.5,) * 3},
    "dinov2": {
        "size": {"shortest_edge": 256},
        "do_center_crop": True,
        "crop_size": 224,
        "resample": 3,
        "image_mean": Preprocessing.mean,
        "image_std": Preprocessing.std,
    },
}


@register_family(
    "Hugging Face's ViT and DINOv2", config={"model_type": "vit|dinov2"}, tensor=r".*embeddings\.cls_token"
)
def read_transformers_vit(weights: Weights) -> Checkpoint:
    """Describes the tensors by the configs in their folder."""
    config, folder = weights.config, weights.path.parent
    check_config(config, folder)
    if config.get("model_type") not in _PROCESSORS:
        raise InputError(f"Weights from `transformers` need their {CONFIG}; put it in {folder}.")
    if config.get("hidden_act", "gelu") != "gelu" or config.get("use_swiglu_ffn"):
        raise InputError(f"The model in {folder} has an activation other than GELU, so it cannot load. {supported()}")
    processor = _PROCESSORS[config["model_type"]] | read_json(folder / PREPROCESSOR_CONFIG)
    try:
        facts = Facts(_preprocessing(processor), saw_imagenet=True)
        return Checkpoint(_rename(weights.tensors), _architecture(config), facts)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot use the model in {folder} ({cause}); download or save it again.") from error


def _rename(tensors: Tensors) -> Tensors:
    """Gives the tensors timm's names, and joins each block's query, key and value."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for query in [name for name in renamed if ".query." in name]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("query", "qkv")] = np.concatenate(parts)
    return renamed


def _architecture(config: Mapping[str, Any]) -> ViTArchitecture:
    for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size", "image_size"):
        check_integer(key, config[key], minimum=1)
    width, is_dinov2 = config["hidden_size"], config["model_type"] == "dinov2"
    if width % config["num_attention_heads"]:
        raise InputError("num_attention_heads does not divide hidden_size")
    return ViTArchitecture(
        width=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_width=int(width * config["mlp_ratio"] if is_dinov2 else config["intermediate_size"]),
        patch_size=config["patch_size"],
        grid_size=config["image_size"] // config["patch_size"],
        layer_scale=is_dinov2,
        eps=float(config["layer_norm_eps"]),
        grid_offset=0.0,
    )


def _preprocessing(processor: dict[str, Any]) -> Preprocessing:
    size = processor["size"]
    keep_aspect_ratio = isinstance(size, dict) and "shortest_edge" in size
    resized = size["shortest_edge"] if keep_aspect_ratio else _side(size)
    cropped = _side(processor["crop_size"]) if processor.get("do_center_crop") else resized
    normalises = processor.get("do_normalize", True)
    return Preprocessing(
        image_size=cropped,
        mean=processor["image_mean"] if normalises else (0, 0, 0),
        std=processor["image_std"] if normalises else (1, 1, 1),
        interpolation=_FILTERS.get(processor["resample"], processor["resample"]),
        crop_fraction=cropped / resized,
        keep_aspect_ratio=keep_aspect_ratio,
    )


def _side(size: int | dict[str, int]) -> int:
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else (size, size)
    check_integer("size", height, minimum=1)
    if height != width:
        raise InputError(f"its images are {height} x {width}, not square")
    return height
