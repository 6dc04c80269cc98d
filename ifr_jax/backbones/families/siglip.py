"""SigLIP, and SigLIP 2 at a fixed resolution, as the `transformers` library saves them."""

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
from ifr_jax.errors import InputError

# What the library assumes where the config is silent.
_SHARED = BASE_SIZES | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_VISION = _SHARED | {"image_size": 224, "patch_size": 16}
_TEXT = _SHARED | {"vocab_size": 32_000, "max_position_embeddings": 64}

_VISION_NAMES = {
    r"^vision_model\.": "",
    r"^head\.layernorm": "head.norm",
    r"^head\.": "attn_pool.",
    r"in_proj_": "qkv.",
}


@register_family("SigLIP (transformers)", config={"model_type": "siglip(_vision_model)?"}, tensor=VISION_TENSOR)
def read_siglip(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = tower_config(stated, "vision", _VISION)
        if not config.get("vision_use_head", True):
            raise InputError("it was saved without the layer that pools its tokens")
        pool = {name: weights.heads[name] for name in weights.heads if name.startswith("head.")}
        tensors = in_our_names({**tower_tensors(weights, "vision"), **pool}, _VISION_NAMES)
        tensors["pos_embed"] = tensors["pos_embed"][None]
        return Checkpoint(
            tensors, vit_architecture(config, class_token=False), pretrained_facts(weights, CLASS_DEFAULTS["Siglip"])
        )


@register_text_tower("siglip")
def read_siglip_text(weights: Weights) -> TextCheckpoint:
    config = tower_config(weights.config, "text", _TEXT)
    width = config.get("projection_size") or config["hidden_size"]
    architecture = text_architecture(config, projection_width=width, projection_bias=True, is_causal=False)
    tensors = in_our_names(tower_tensors(weights, "text"), TEXT_NAMES | {r"^head\.": "projection."})
    return TextCheckpoint(tensors, architecture)
