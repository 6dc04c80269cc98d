"""ViTs with the tensor names of timm, DINO, iBOT and FewTURE."""

import logging
import math
import re

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family, unknown_architecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.recognition import timm_arguments, transformer_facts
from ifr_jax.errors import InputError

_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16}  # By width. Tensors do not show them.
_SHAPING_TENSORS = ("patch_embed.proj.weight", "pos_embed", "blocks.0.mlp.fc1.weight")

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
    tensors = weights.tensors
    match [tensors[name].shape for name in _SHAPING_TENSORS if name in tensors]:
        case [(width, 3, patch_size, _), (1, length, _), (mlp_width, _)] if patch_size and length:
            architecture = ViTArchitecture(
                width=width,
                depth=sum(bool(re.fullmatch(r"blocks\.\d+\.mlp\.fc1\.weight", name)) for name in tensors),
                num_heads=_num_heads(weights, width),
                mlp_width=mlp_width,
                patch_size=patch_size,
                grid_size=math.isqrt(length - 1),
                layer_scale="blocks.0.ls1.gamma" in tensors,
            )
            return Checkpoint(tensors, architecture, transformer_facts(weights))
    raise unknown_architecture(weights)


def _num_heads(weights: Weights, width: int) -> int:
    arguments = timm_arguments(weights, _FREE_ARGUMENTS, _USUAL_ARGUMENTS)
    if "num_heads" in arguments:
        return arguments["num_heads"]
    remedy = 'put {"architecture": "vit_custom", "model_args": {"num_heads": N}} in a config.json beside it'
    if width not in _USUAL_HEADS:
        raise InputError(f"{weights.path} holds a ViT of width {width}, whose number of heads is unknown; {remedy}.")
    if not weights.config:
        _log.info(
            "%s is taken to have the usual %d heads. If it has not, %s.", weights.path, _USUAL_HEADS[width], remedy
        )
    return _USUAL_HEADS[width]
