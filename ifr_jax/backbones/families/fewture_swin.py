"""Swin-Tiny with the tensor names of FewTURE and iBOT."""

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.models.swin import SwinArchitecture
from ifr_jax.backbones.recognition import transformer_facts


@register_family("Swin-Tiny (FewTURE, iBOT)", tensor=r"layers\.0\.blocks\.0\.attn\.relative_position_bias_table")
def read_swin(weights: Weights) -> Checkpoint:
    return Checkpoint(weights.tensors, SwinArchitecture(), transformer_facts(weights))
