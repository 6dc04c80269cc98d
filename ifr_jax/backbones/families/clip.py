"""CLIP's ViTs, as the `transformers` library saves them."""

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.image_processor import CLASS_DEFAULTS
from ifr_jax.backbones.pretrained import following_config, pretrained_facts
from ifr_jax.backbones.towers import (
    TEXT_NAMES,
    VISION_TENSOR,
    TextCheckpoint,
    register_text_tower,
    text_architecture,
    tower_config,
    tower_tensors,
)
from ifr_jax.backbones.transformer_configs import BASE_SIZES, in_our_names, vit_architecture

# What the library assumes where the config is silent.
_SHARED = BASE_SIZES | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_VISION = _SHARED | {"image_size": 224, "patch_size": 32}
_TEXT = _SHARED | {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 49_408,
    "max_position_embeddings": 77,
}
_PROJECTION_WIDTH = 512

_VISION_NAMES = {r"^vision_model\.": "", r"^pre_layrnorm": "norm_pre", r"^visual_projection": "projection"}


@register_family("CLIP ViT (transformers)", config={"model_type": "clip(_vision_model)?"}, tensor=VISION_TENSOR)
def read_clip(weights: Weights) -> Checkpoint:
    """An image tower that was saved without its projection gives the class token as its embedding."""
    with following_config(weights) as stated:
        tensors = in_our_names(tower_tensors(weights, "vision"), _VISION_NAMES, unbiased=["patch_embed.proj"])
        tensors |= {"pos_embed": tensors["pos_embed"][None], "cls_token": tensors["cls_token"][None, None]}
        width = stated.get("projection_dim", _PROJECTION_WIDTH) if "projection.weight" in tensors else 0
        architecture = vit_architecture(tower_config(stated, "vision", _VISION), pre_norm=True, projection_width=width)
        return Checkpoint(tensors, architecture, pretrained_facts(weights, CLASS_DEFAULTS["CLIP"]))


@register_text_tower("clip")
def read_clip_text(weights: Weights) -> TextCheckpoint:
    config, width = tower_config(weights.config, "text", _TEXT), weights.config.get("projection_dim", _PROJECTION_WIDTH)
    architecture = text_architecture(config, projection_width=width, projection_bias=False, is_causal=True)
    tensors = in_our_names(tower_tensors(weights, "text"), TEXT_NAMES | {r"^text_projection": "projection"})
    return TextCheckpoint(tensors, architecture)
