"""The original ViT as the `transformers` library saves it, which is also how DINO's is on the Hub.

DINOv2 in every size, with or without registers, as the `transformers` library saves it.

DINOv3's ViTs, as the `transformers` library saves them.

CLIP's ViTs, as the `transformers` library saves them.

SigLIP, and SigLIP 2 at a fixed resolution, as the `transformers` library saves them.

ResNets as the `transformers` library saves them.

ConvNeXt and ConvNeXt V2 as the `transformers` library saves them.
"""

import math
from collections.abc import Mapping
from typing import Any

from ifr_jax.backbones.checkpoints import rename
from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.families import Weights, register_family
from ifr_jax.backbones.families.transformers_configs import (
    BASE_SIZES,
    CLASS_DEFAULTS,
    TEXT_NAMES,
    VISION_TENSOR,
    Config,
    TextCheckpoint,
    activation_of,
    following_config,
    in_our_names,
    pretrained_facts,
    register_text_tower,
    text_architecture,
    tower_config,
    tower_tensors,
    vit_architecture,
)
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.models.resnet import NUM_STAGES, ResNetArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError

# What the library assumes where the config is silent.
_VIT_CONFIG = BASE_SIZES | {"image_size": 224, "patch_size": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-12}


@register_family("ViT (transformers)", config={"model_type": "vit"}, tensor=r"(vit\.)?embeddings\.cls_token")
def read_google_vit(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_VIT_CONFIG, **stated}
        unbiased = () if config.get("qkv_bias", True) else (".q", ".k", ".v")
        tensors = in_our_names(weights.tensors, {r"^vit\.": ""}, unbiased)
        return Checkpoint(tensors, vit_architecture(config), pretrained_facts(weights, CLASS_DEFAULTS["ViT"]))


# What the library assumes where the configs are silent.
_DINOV2_SHARED = BASE_SIZES | {"image_size": 224, "mlp_ratio": 4, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
_CONFIGS = {
    "dinov2": _DINOV2_SHARED | {"patch_size": 14},
    "dinov2_with_registers": _DINOV2_SHARED | {"patch_size": 16, "num_register_tokens": 4},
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


# What the library assumes where the config is silent.
_DINOV3_CONFIG = {
    "hidden_size": 384,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "intermediate_size": 1536,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "num_register_tokens": 0,
    "use_gated_mlp": False,
    "key_bias": False,
}
_BIASED_LAYERS = {
    "query_bias": (".q",),
    "key_bias": (".k",),
    "value_bias": (".v",),
    "proj_bias": (".attn.proj",),
    "mlp_bias": (".gate_proj", ".up_proj", ".fc1", ".fc2"),
}


@register_family(
    "DINOv3 ViT (transformers)", config={"model_type": "dinov3_vit"}, tensor=r"(model\.)?layer\.0\.mlp\.up_proj\..*"
)
def read_dinov3(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_DINOV3_CONFIG, **stated}
        architecture = vit_architecture(
            config,
            layer_scale=True,
            positions="rotary",
            rotary_base=float(config["rope_theta"]),
            num_registers=config["num_register_tokens"],
            gated=config["use_gated_mlp"],
        )
        unbiased = [layer for key, layers in _BIASED_LAYERS.items() if not config.get(key, True) for layer in layers]
        tensors = in_our_names(weights.tensors, {} if architecture.gated else {"up_proj": "fc1"}, unbiased)
        return Checkpoint(tensors, architecture, pretrained_facts(weights, CLASS_DEFAULTS["DINOv3ViT"]))


# What the library assumes where the config is silent.
_CLIP_SHARED = BASE_SIZES | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_CLIP_VISION = _CLIP_SHARED | {"image_size": 224, "patch_size": 32}
_CLIP_TEXT = _CLIP_SHARED | {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 49_408,
    "max_position_embeddings": 77,
}
_PROJECTION_WIDTH = 512

_CLIP_VISION_NAMES = {r"^vision_model\.": "", r"^pre_layrnorm": "norm_pre", r"^visual_projection": "projection"}


@register_family("CLIP ViT (transformers)", config={"model_type": "clip(_vision_model)?"}, tensor=VISION_TENSOR)
def read_clip(weights: Weights) -> Checkpoint:
    """An image tower that was saved without its projection gives the class token as its embedding."""
    with following_config(weights) as stated:
        tensors = in_our_names(tower_tensors(weights, "vision"), _CLIP_VISION_NAMES, unbiased=["patch_embed.proj"])
        tensors |= {"pos_embed": tensors["pos_embed"][None], "cls_token": tensors["cls_token"][None, None]}
        width = stated.get("projection_dim", _PROJECTION_WIDTH) if "projection.weight" in tensors else 0
        architecture = vit_architecture(
            tower_config(stated, "vision", _CLIP_VISION), pre_norm=True, projection_width=width
        )
        return Checkpoint(tensors, architecture, pretrained_facts(weights, CLASS_DEFAULTS["CLIP"]))


@register_text_tower("clip")
def read_clip_text(weights: Weights) -> TextCheckpoint:
    config, width = (
        tower_config(weights.config, "text", _CLIP_TEXT),
        weights.config.get("projection_dim", _PROJECTION_WIDTH),
    )
    architecture = text_architecture(config, projection_width=width, projection_bias=False, is_causal=True)
    tensors = in_our_names(tower_tensors(weights, "text"), TEXT_NAMES | {r"^text_projection": "projection"})
    return TextCheckpoint(tensors, architecture)


# What the library assumes where the config is silent.
_SIGLIP_SHARED = BASE_SIZES | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_SIGLIP_VISION = _SIGLIP_SHARED | {"image_size": 224, "patch_size": 16}
_SIGLIP_TEXT = _SIGLIP_SHARED | {"vocab_size": 32_000, "max_position_embeddings": 64}

_SIGLIP_VISION_NAMES = {
    r"^vision_model\.": "",
    r"^head\.layernorm": "head.norm",
    r"^head\.": "attn_pool.",
    r"in_proj_": "qkv.",
}


@register_family("SigLIP (transformers)", config={"model_type": "siglip(_vision_model)?"}, tensor=VISION_TENSOR)
def read_siglip(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = tower_config(stated, "vision", _SIGLIP_VISION)
        if not config.get("vision_use_head", True):
            raise InputError("it was saved without the layer that pools its tokens")
        pool = {name: weights.heads[name] for name in weights.heads if name.startswith("head.")}
        tensors = in_our_names({**tower_tensors(weights, "vision"), **pool}, _SIGLIP_VISION_NAMES)
        tensors["pos_embed"] = tensors["pos_embed"][None]
        return Checkpoint(
            tensors, vit_architecture(config, class_token=False), pretrained_facts(weights, CLASS_DEFAULTS["Siglip"])
        )


@register_text_tower("siglip")
def read_siglip_text(weights: Weights) -> TextCheckpoint:
    config = tower_config(weights.config, "text", _SIGLIP_TEXT)
    width = config.get("projection_size") or config["hidden_size"]
    architecture = text_architecture(config, projection_width=width, projection_bias=True, is_causal=False)
    tensors = in_our_names(tower_tensors(weights, "text"), TEXT_NAMES | {r"^head\.": "projection."})
    return TextCheckpoint(tensors, architecture)


_MAX_CONVOLUTIONS_PER_BLOCK = 3

_TORCHVISION_NAMES = {
    r"^resnet\.": "",
    r"^embedder\.embedder": "layer.0",
    **{rf"^encoder\.stages\.{index}\.layers": f"layer{index + 1}" for index in range(NUM_STAGES)},
    **{rf"layer\.{index}\.convolution": f"conv{index + 1}" for index in range(_MAX_CONVOLUTIONS_PER_BLOCK)},
    **{rf"layer\.{index}\.normalization": f"bn{index + 1}" for index in range(_MAX_CONVOLUTIONS_PER_BLOCK)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


@register_family("ResNet (transformers)", config={"model_type": "resnet"}, tensor=r"(resnet\.)?embedder\.embedder\..*")
def read_transformers_resnet(weights: Weights) -> Checkpoint:
    """These models use ConvNeXt's image processor."""
    with following_config(weights) as config:
        tensors = rename(weights.tensors, _TORCHVISION_NAMES)
        return Checkpoint(tensors, _architecture(config), pretrained_facts(weights, CLASS_DEFAULTS["ConvNext"]))


def _architecture(config: Mapping[str, Any]) -> ResNetArchitecture:
    if config.get("hidden_act", "relu") != "relu":
        raise InputError(f"its hidden_act is {config['hidden_act']!r}, and only 'relu' is supported")
    if config.get("downsample_in_first_stage"):
        raise InputError("it sets downsample_in_first_stage, which is not supported")
    architecture = ResNetArchitecture(
        stem="imagenet",
        width=config["embedding_size"],
        block=config["layer_type"],
        depths=tuple(config["depths"]),
        strides_early=config["layer_type"] == "bottleneck" and bool(config.get("downsample_in_bottleneck")),
    )
    if tuple(config["hidden_sizes"]) != architecture.widths:
        raise InputError(f"its hidden_sizes are {config['hidden_sizes']}, and only {architecture.widths} are supported")
    return architecture


# What the library assumes where the config is silent.
_CONVNEXT_CONFIG = {
    "hidden_sizes": (96, 192, 384, 768),
    "depths": (3, 3, 9, 3),
    "patch_size": 4,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "layer_scale_init_value": 1e-6,
}

_NAMES = {
    r"^(convnext(v2)?\.)?(encoder\.)?": "",
    r"^embeddings\.patch_embeddings": "stages.0.downsample.0.proj",
    r"^embeddings\.layernorm": "stages.0.downsample.1",
    r"downsampling_layer\.0": "downsample.0",
    r"downsampling_layer\.1": "downsample.1.proj",
    r"\.layers\.": ".blocks.",
    "^stages": "layers",
    "layernorm": "norm",
    "dwconv": "conv",
    "pwconv": "fc",
    "layer_scale_parameter": "ls.gamma",
}


@register_family(
    "ConvNeXt and ConvNeXt V2 (transformers)",
    config={"model_type": "convnext(v2)?"},
    tensor=r"(convnext(v2)?\.)?encoder\.stages\.0\.layers\.0\.dwconv\.weight",
)
def read_convnext(weights: Weights) -> Checkpoint:
    with following_config(weights) as stated:
        config = {**_CONVNEXT_CONFIG, **stated}
        is_second = config["model_type"] == "convnextv2"
        architecture = ConvNeXtArchitecture(
            widths=tuple(config["hidden_sizes"]),
            depths=tuple(config["depths"]),
            patch_size=config["patch_size"],
            activation=activation_of(config),
            layer_scale=not is_second and config["layer_scale_init_value"] > 0,
            response_norm=is_second,
            final_eps=float(config["layer_norm_eps"]),
        )
        named = rename(weights.tensors, _NAMES)
        tensors = {name: tensor.ravel() if ".grn." in name else tensor for name, tensor in named.items()}
        return Checkpoint(tensors, architecture, pretrained_facts(weights, CLASS_DEFAULTS["ConvNext"]))
