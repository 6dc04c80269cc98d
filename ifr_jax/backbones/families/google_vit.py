"""The original ViT as the `transformers` library saves it, which is also how DINO's is on the Hub."""

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.image_processor import CLASS_DEFAULTS
from ifr_jax.backbones.pretrained import following_config, pretrained_facts
from ifr_jax.backbones.transformer_configs import BASE_SIZES, in_our_names, vit_architecture

# What the library assumes where the config is silent.
_CONFIG = BASE_SIZES | {"image_size": 224, "patch_size": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-12}


@register_family("ViT (transformers)", config={"model_type": "vit"}, tensor=r"(vit\.)?embeddings\.cls_token")
def read_google_vit(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_CONFIG, **stated}
        unbiased = () if config.get("qkv_bias", True) else (".q", ".k", ".v")
        tensors = in_our_names(weights.tensors, {r"^vit\.": ""}, unbiased)
        return Checkpoint(tensors, vit_architecture(config), pretrained_facts(weights, CLASS_DEFAULTS["ViT"]))
