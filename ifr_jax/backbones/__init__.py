"""Frozen Flax backbones, and what a new network or a new family of weights files is made of."""

from ifr_jax.backbones.contract import Architecture, Backbone, Checkpoint, Facts
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.networks import register_network
from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.registration import import_all as _import_all

__all__ = [
    "Architecture",
    "Backbone",
    "Checkpoint",
    "Facts",
    "Outputs",
    "Stage",
    "Weights",
    "register_family",
    "register_network",
]

_import_all(f"{__name__}.models")
_import_all(f"{__name__}.families")
