"""DINOv2 in every size, with or without registers, as the `transformers` library saves it."""

import math

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.pretrained import following_config, pretrained_facts
from ifr_jax.backbones.transformer_configs import BASE_SIZES, Config, in_our_names, vit_architecture

# What the library assumes where the configs are silent.
_SHARED = BASE_SIZES | {"image_size": 224, "mlp_ratio": 4, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
_CONFIGS = {
    "dinov2": _SHARED | {"patch_size": 14},
    "dinov2_with_registers": _SHARED | {"patch_size": 16, "num_register_tokens": 4},
}
_PROCESSOR = {
    "size": {"shortest_edge": 256},
    "do_center_crop": True,
    "crop_size": 224,
    "resample": 3,
    "image_mean": Preprocessing.mean,
    "image_std": Preprocessing.std,
}
_SWIGLU_STEP = 8


@register_family(
    "DINOv2, with or without registers (transformers)",
    config={"model_type": "|".join(_CONFIGS)},
    tensor=r"(dinov2(_with_registers)?\.)?encoder\.layer\.0\.layer_scale1\.lambda1",
)
def read_dinov2(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_CONFIGS[stated["model_type"]], **stated}
        config["intermediate_size"] = int(config["hidden_size"] * config["mlp_ratio"])
        architecture = vit_architecture(config, layer_scale=True, **_swiglu(config), **_registers(config))
        unbiased = () if config.get("qkv_bias", True) else (".q", ".k", ".v")
        tensors = in_our_names(weights.tensors, {r"^dinov2(_with_registers)?\.": ""}, unbiased)
        return Checkpoint(tensors, architecture, pretrained_facts(weights, _PROCESSOR))


def _swiglu(config: Config) -> Config:
    """A gated MLP has three matrices for a plain one's two, so it is two thirds as wide."""
    if not config.get("use_swiglu_ffn"):
        return {}
    width = _SWIGLU_STEP * math.ceil(2 * config["intermediate_size"] // 3 / _SWIGLU_STEP)
    return {"activation": "silu", "gated": True, "mlp_width": width}


def _registers(config: Config) -> Config:
    if config["model_type"] == "dinov2":
        return {}
    return {"num_registers": config["num_register_tokens"], "positions": "antialiased"}
