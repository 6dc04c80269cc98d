"""ViTs with the tensor names of timm, DINO, iBOT and FewTURE."""

import logging
import math

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family, unknown_architecture
from ifr_jax.backbones.model_folder import CONFIG
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.recognition import timm_arguments, transformer_facts
from ifr_jax.errors import InputError

# Tensors show neither the heads nor whether the last blocks are missing, so a config or the usual sizes must.
_LARGE_WIDTH, _LARGE_DEPTH = 1024, 24
_USUAL_WIDTHS = (192, 384, 768, _LARGE_WIDTH)
_HEAD_WIDTH, _MLP_RATIO = 64, 4
_FIRST_MLP = "blocks.0.mlp.fc1.weight"

# Of timm's `model_args`: those that are followed or show in the tensors, and the values that others may have.
_FREE_ARGUMENTS = "num_heads|img_size|patch_size|embed_dim|depth|mlp_ratio|init_values|dynamic_img_size|\\w+_init"
_USUAL_ARGUMENTS = {
    "global_pool": "token",
    "class_token": True,
    "qkv_bias": True,
    "act_layer": "gelu",
    "reg_tokens": 0,
    "no_embed_class": False,
    "pre_norm": False,
}

_log = logging.getLogger(__name__)


@register_family("ViT (FewTURE, DINO, iBOT, timm)", config={"architecture": "(vit|deit)_.*"}, tensor="pos_embed")
def read_vit(weights: Weights) -> Checkpoint:
    tensors, arguments = weights.tensors, timm_arguments(weights, _FREE_ARGUMENTS, _USUAL_ARGUMENTS)
    match [tensors[name].shape for name in ("patch_embed.proj.weight", "pos_embed") if name in tensors]:
        case [(width, 3, patch_size, _), (1, length, _)] if patch_size and length:
            architecture = ViTArchitecture(
                width=width,
                depth=arguments.get("depth", _LARGE_DEPTH if width == _LARGE_WIDTH else ViTArchitecture.depth),
                num_heads=arguments["num_heads"] if "num_heads" in arguments else _usual_heads(weights, width),
                mlp_width=len(tensors[_FIRST_MLP]) if _FIRST_MLP in tensors else _MLP_RATIO * width,
                patch_size=patch_size,
                grid_size=math.isqrt(length - 1),
                layer_scale="blocks.0.ls1.gamma" in tensors,
            )
            return Checkpoint(tensors, architecture, transformer_facts(weights))
    raise unknown_architecture(weights)


def _usual_heads(weights: Weights, width: int) -> int:
    remedy = f'put {{"architecture": "vit_own", "model_args": {{"num_heads": N}}}} in a {CONFIG} beside it'
    if width not in _USUAL_WIDTHS:
        raise InputError(f"For a ViT of width {width}, {remedy}. {unknown_architecture(weights)}")
    if not weights.config:
        message = "No %s says how many heads %s has, so it is given %d. For another number, %s."
        _log.info(message, CONFIG, weights.path, width // _HEAD_WIDTH, remedy)
    return width // _HEAD_WIDTH
