"""ResNet-12 and Conv-4, the small networks that few-shot papers train on images of 84 px."""

import dataclasses
import itertools
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.backbones.contract import Architecture, Backbone
from ifr_jax.backbones.models.layers import COLOURS, batch_norm, conv, with_products
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import register_network
from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.errors import InputError
from ifr_jax.fields import setting
from ifr_jax.runtime import kernels

NUM_BLOCKS = 4

_USUAL_SIZE = 84
_LEAK = 0.1
_LUMA = (0.299, 0.587, 0.114)
_OMNIGLOT = Preprocessing(28, mean=(1.0, 1.0, 1.0), std=(-1.0, -1.0, -1.0))


@dataclasses.dataclass(frozen=True)
class _FourBlocks(Architecture):
    """Each block halves the maps.

    Attributes:
        widths: The channels of each block.
        grey: Whether it reads one channel, the image's brightness. It then starts with the preprocessing that is usual
            for Omniglot: 28 px, and inverted, so that the paper is 0 and the ink is 1.
    """

    widths: tuple[int, ...]
    grey: bool = setting(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.widths) != NUM_BLOCKS:
            raise InputError(f"A {self} needs {NUM_BLOCKS} widths, not {self.widths}.")

    def default_preprocessing(self) -> Preprocessing:
        return _OMNIGLOT if self.grey else Preprocessing(_USUAL_SIZE)


@dataclasses.dataclass(frozen=True)
class ResNet12Architecture(_FourBlocks):
    """The network of MetaOptNet (Lee et al., 2019), without its DropBlock."""

    section = "resnet12"

    widths: tuple[int, ...] = setting((64, 160, 320, 640), minimum=1)

    def __str__(self) -> str:
        return "ResNet-12"


@dataclasses.dataclass(frozen=True)
class Conv4Architecture(_FourBlocks):
    """The network of Matching Networks (Vinyals et al., 2016) and Prototypical Networks (Snell et al., 2017)."""

    section = "conv4"

    widths: tuple[int, ...] = setting((64, 64, 64, 64), minimum=1)

    def __str__(self) -> str:
        return "grey Conv-4" if self.grey else "Conv-4"


class _PlainBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(inputs, outputs, 3, 1, 1, rngs), batch_norm(outputs, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The papers pool last. Pooling first gives the same, if it takes minima where the norm's scale is negative."""
        if not self.bn1.use_running_average:
            return nnx.relu(kernels.halved_training_block(self.conv1, self.bn1, x))
        assert self.bn1.scale is not None
        signs = jnp.where(self.bn1.scale[...] < 0, -1, 1)
        return nnx.relu(self.bn1(signs * kernels.halve(signs * self.conv1(x))))


class _ResidualBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(inputs, outputs, 3, 1, 1, rngs), batch_norm(outputs, rngs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, 1, rngs), batch_norm(outputs, rngs)
        self.conv3, self.bn3 = conv(outputs, outputs, 3, 1, 1, rngs), batch_norm(outputs, rngs)
        self.downsample = nnx.List([conv(inputs, outputs, 1, 1, 0, rngs), batch_norm(outputs, rngs)])

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nnx.leaky_relu(self.bn1(self.conv1(x)), _LEAK)
        hidden = nnx.leaky_relu(self.bn2(self.conv2(hidden)), _LEAK)
        residual = self.bn3(self.conv3(hidden))
        for layer in self.downsample:
            x = layer(x)
        return nnx.max_pool(nnx.leaky_relu(x + residual, _LEAK), (2, 2), strides=(2, 2))


class _HalvingNetwork(Backbone):
    """Each block ends in a max-pool, and is a stage."""

    architecture: _FourBlocks
    block: type[_PlainBlock | _ResidualBlock]

    def __init__(self, architecture: _FourBlocks, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        sizes = itertools.pairwise((1 if architecture.grey else COLOURS, *architecture.widths))
        self.blocks = nnx.List([self.block(inputs, outputs, rngs) for inputs, outputs in sizes])

    def _outputs(self, images: jax.Array) -> Outputs:
        x, stages = images, []
        if self.architecture.grey:
            x = jnp.sum(images * jnp.array(_LUMA, images.dtype), axis=3, keepdims=True)
        for block in self.blocks:
            x = block(x)
            stages.append(Stage(x))
        return Outputs(x, stages=tuple(stages))

    def for_device(self, image_size: int) -> Self:
        last_side = image_size // 2 ** (NUM_BLOCKS - 1)
        is_frozen = self.blocks[0].bn1.use_running_average
        return with_products(self) if is_frozen and kernels.are_quicker(last_side) else self


@register_network(ResNet12Architecture)
class ResNet12(_HalvingNetwork):
    """A frozen ResNet-12. Its embedding is the mean of its maps."""

    block = _ResidualBlock


@register_network(Conv4Architecture)
class Conv4(_HalvingNetwork):
    """A frozen Conv-4. Its embedding is all of its maps, flattened, as in the papers."""

    block = _PlainBlock

    def _outputs(self, images: jax.Array) -> Outputs:
        outputs = super()._outputs(images)
        return outputs.replace(embedding=jax.lax.collapse(outputs.maps, 1))
