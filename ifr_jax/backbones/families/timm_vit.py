"""The standard sizes of ViT, with the tensor names of timm, DINO, iBOT and FewTURE."""

import math

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family, supported
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.recognition import transformer_facts
from ifr_jax.errors import InputError

_HEADS = {192: 3, 384: 6, 768: 12}  # By width. Tensors do not show them, so only the standard sizes can load.
_MLP_RATIO = 4


@register_family(
    "ViT tiny, small and base (FewTURE, DINO, iBOT, timm)", config={"architecture": "(vit|deit)_.*"}, tensor="pos_embed"
)
def read_vit(weights: Weights) -> Checkpoint:
    tensors = weights.tensors
    match [tensors[name].shape for name in ("patch_embed.proj.weight", "pos_embed") if name in tensors]:
        case [(width, 3, patch_size, _), (1, length, _)] if width in _HEADS and patch_size and length:
            architecture = ViTArchitecture(
                width=width,
                num_heads=_HEADS[width],
                mlp_width=_MLP_RATIO * width,
                patch_size=patch_size,
                grid_size=math.isqrt(length - 1),
                layer_scale="blocks.0.ls1.gamma" in tensors,
            )
            return Checkpoint(tensors, architecture, transformer_facts(weights))
    raise InputError(f"{weights.path} holds no known architecture. {supported()}")
