"""ViT and DINOv2 as the `transformers` library saves them."""

from collections.abc import Mapping
from typing import Any

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family, supported
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.pretrained import following_config, pretrained_facts
from ifr_jax.backbones.renaming import join, rename
from ifr_jax.errors import InputError, check_integer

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
    with following_config(weights) as config:
        if config.get("hidden_act", "gelu") != "gelu" or config.get("use_swiglu_ffn"):
            raise InputError(f"it has an activation other than GELU. {supported()}")
        tensors = join(rename(weights.tensors, _TIMM_NAMES), ("query", "key", "value"), "qkv")
        return Checkpoint(tensors, _architecture(config), pretrained_facts(weights, _PROCESSORS[config["model_type"]]))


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
