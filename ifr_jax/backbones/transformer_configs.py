"""What the configs and tensor names of all the `transformers` library's ViTs and text towers share."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ifr_jax.backbones.models.encoder import BlockDesign
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.renaming import join, rename
from ifr_jax.errors import InputError, check_choice, check_integer
from ifr_jax.storage.arrays import Tensors

Config = Mapping[str, Any]

BASE_SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
"""Those of ViT-Base, which most configs leave out."""

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}

# From the names in the library's files, and in its modules, to timm's.
_NAMES = {
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"^embeddings\.patch_embeddings?(\.projection)?": "patch_embed.proj",
    r"^embeddings\.position_embedding(s|\.weight)": "pos_embed",
    r"^embeddings\.(cls_token|class_embedding)": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^(post_layernorm|final_layer_norm|layernorm)\.": "norm.",
    r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
    r"\.(attention\.attention|attention|self_attn)\.": ".attn.",
    r"\.attn\.(output\.dense|out_proj|o_proj)\.": ".attn.proj.",
    r"\.attn\.([qkv])(_proj|uery|ey|alue)\.": r".attn.\1.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.down_proj|mlp\.weights_out)\.": ".mlp.fc2.",
    r"\.mlp\.weights_in\.": ".mlp.fc1.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}


def activation_of(config: Config) -> str:
    """Returns our name for the config's `hidden_act`."""
    check_choice("hidden_act", config["hidden_act"], _ACTIVATIONS)
    return _ACTIVATIONS[config["hidden_act"]]


def block_design(config: Config) -> BlockDesign:
    """Reads the keys that every one of these configs has."""
    for key in BASE_SIZES:
        check_integer(key, config[key], minimum=1)
    if config["hidden_size"] % config["num_attention_heads"]:
        raise InputError("num_attention_heads does not divide hidden_size")
    return BlockDesign(
        width=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        eps=float(config["layer_norm_eps"]),
        activation=activation_of(config),
    )


def vit_architecture(config: Config, **own: Any) -> ViTArchitecture:
    """Returns what the config describes, with a family's own fields."""
    for key in ("patch_size", "image_size"):
        check_integer(key, config[key], minimum=1)
    grid_size, margin = divmod(config["image_size"], config["patch_size"])
    sizes = {"depth": config["num_hidden_layers"], "patch_size": config["patch_size"], "grid_size": grid_size}
    return ViTArchitecture(**block_design(config)._asdict() | sizes | own, grid_offset=0.0, margin=margin)


def in_our_names(tensors: Tensors, own: Mapping[str, str], unbiased: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Renames tensors by a family's own patterns and the shared ones, and joins the layers that lie side by side.

    Layers whose new names end in one of `unbiased` get a bias of zeros.
    """
    named = dict(rename(rename(tensors, own), _NAMES))
    for name, tensor in list(named.items()):
        layer = name.removesuffix(".weight")
        if layer.endswith(tuple(unbiased)):
            named.setdefault(f"{layer}.bias", np.zeros(len(tensor), tensor.dtype))
    joined = join(join(named, ("q", "k", "v"), "qkv"), ("gate_proj", "up_proj"), "fc1")
    return {name: tensor for name, tensor in joined.items() if tensor.size}  # A model without registers has none.
