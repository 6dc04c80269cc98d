"""ConvNeXt (Liu et al., 2022) and ConvNeXt V2 (Woo et al., 2023)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ifr_jax.backbones.contract import Architecture, Backbone
from ifr_jax.backbones.models.layers import (
    ACTIVATIONS,
    COLOURS,
    LayerScale,
    PatchEmbedding,
    layer_norm,
    run_block,
    stages_of,
)
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import register_network
from ifr_jax.core.outputs import Outputs
from ifr_jax.errors import InputError
from ifr_jax.fields import setting
from ifr_jax.runtime.kernels import DepthwiseConv

_WINDOW = 7
_EXPANSION = 4
_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class ConvNeXtArchitecture(Architecture):
    """By default ConvNeXt-Tiny.

    Attributes:
        widths, depths: The channels and the blocks of each stage.
        layer_scale: Whether each residual branch ends in a learned scale for each channel, as in the first version.
        response_norm: Whether the MLPs have the global response normalisation of the second version.
        final_eps: Of the LayerNorm that gives the embedding.
    """

    widths: tuple[int, ...] = setting((96, 192, 384, 768), minimum=1)
    depths: tuple[int, ...] = setting((3, 3, 9, 3), minimum=1)
    patch_size: int = setting(4, minimum=1)
    activation: str = setting("gelu", choices=ACTIVATIONS)
    layer_scale: bool = setting(True)
    response_norm: bool = setting(False)
    final_eps: float = _EPS

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.widths or len(self.widths) != len(self.depths):
            raise InputError(f"A ConvNeXt needs a width and a depth for each stage, not {self.widths}, {self.depths}.")

    def check_image_size(self, size: int) -> None:
        if size < (least := self.patch_size * 2 ** (len(self.depths) - 1)):
            raise InputError(f"A {self} cannot take image_size {size}; use {least} or more.")

    def __str__(self) -> str:
        return f"ConvNeXt{' V2' if self.response_norm else ''} of width {self.widths[0]}"


@register_network(ConvNeXtArchitecture)
class ConvNeXt(Backbone):
    """A frozen ConvNeXt without its classifier. Its embedding is the mean of its maps, through a last norm."""

    architecture: ConvNeXtArchitecture

    def __init__(self, architecture: ConvNeXtArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        self.layers = nnx.List([_Stage(architecture, index, rngs) for index in range(len(architecture.depths))])
        self.norm = layer_norm(architecture.widths[-1], architecture.final_eps, rngs)

    def _outputs(self, images: jax.Array) -> Outputs:
        x, blocks = images, []
        for stage in self.layers:
            for layer in stage.downsample:
                x = layer(x)
            for block in stage.blocks:
                x = run_block(block, x)
                blocks.append(x)
        return Outputs(x, self.norm(x.mean(axis=(1, 2))), stages_of(blocks, self.architecture.depths))


class _Stage(nnx.Module):
    def __init__(self, architecture: ConvNeXtArchitecture, index: int, rngs: nnx.Rngs) -> None:
        inputs, width = (COLOURS, *architecture.widths)[index : index + 2]
        if index == 0:
            layers = [PatchEmbedding(architecture.patch_size, width, rngs), layer_norm(width, _EPS, rngs)]
        else:
            layers = [layer_norm(inputs, _EPS, rngs), PatchEmbedding(2, width, rngs, inputs)]
        self.downsample = nnx.List(layers)
        self.blocks = nnx.List([_Block(architecture, width, rngs) for _ in range(architecture.depths[index])])


class _Block(nnx.Module):
    def __init__(self, architecture: ConvNeXtArchitecture, width: int, rngs: nnx.Rngs) -> None:
        self.activation = architecture.activation
        self.conv = DepthwiseConv(width, _WINDOW, rngs)
        self.norm = layer_norm(width, _EPS, rngs)
        self.fc1 = nnx.Linear(width, _EXPANSION * width, rngs=rngs)
        self.grn = _ResponseNorm(_EXPANSION * width) if architecture.response_norm else nnx.Sequential()
        self.fc2 = nnx.Linear(_EXPANSION * width, width, rngs=rngs)
        self.ls = LayerScale(width) if architecture.layer_scale else nnx.Sequential()

    def __call__(self, x: jax.Array) -> jax.Array:
        rows = self.norm(jax.lax.collapse(self.conv(x), 0, 3))
        hidden = ACTIVATIONS[self.activation](self.fc1(rows))
        hidden = self.grn(hidden.reshape(len(x), -1, hidden.shape[-1])).reshape(hidden.shape)
        return x + self.ls(self.fc2(hidden)).reshape(x.shape)


class _ResponseNorm(nnx.Module):
    """Strengthens each channel of [N, P, C] by its length over the image, relative to the other channels'."""

    def __init__(self, width: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.zeros(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        lengths = optax.safe_norm(x, 0.0, axis=1, keepdims=True)
        shares = lengths / (lengths.mean(axis=2, keepdims=True) + _EPS)
        return x * (1 + self.scale[...] * shares) + self.bias[...]
