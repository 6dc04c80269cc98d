"""What the convolutional networks share, and the grouping of blocks into stages."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

from ifr_jax.core.outputs import Stage
from ifr_jax.core.tuning import find_layers, wrap_layers
from ifr_jax.runtime.convolutions import WindowConv, as_products

Network = TypeVar("Network", bound=nnx.Module)

COLOURS = 3


def conv(inputs: int, outputs: int, size: int, stride: int, padding: int, rngs: nnx.Rngs, groups: int = 1) -> nnx.Conv:
    """Returns PyTorch's convolution without a bias. "SAME" would pad a strided one on one side only."""
    layer = WindowConv if size == 3 and groups == 1 else nnx.Conv
    return layer(
        inputs, outputs, (size, size), stride, padding=padding, feature_group_count=groups, use_bias=False, rngs=rngs
    )


def batch_norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    """Returns PyTorch's, in evaluation mode."""
    return nnx.BatchNorm(channels, use_running_average=True, momentum=0.9, epsilon=1e-5, rngs=rngs)


def with_products(network: Network) -> Network:
    """Returns a copy whose convolutions are matrix products, except those that read the image or have groups."""

    def gains(layer: Any) -> bool:
        return isinstance(layer, nnx.Conv) and layer.in_features != COLOURS and layer.feature_group_count == 1

    return wrap_layers(network, dict.fromkeys(find_layers(network, gains), as_products))


def stages_of(blocks: Sequence[jax.Array], depths: Sequence[int]) -> tuple[Stage, ...]:
    """Groups the outputs of all blocks into stages of these depths."""
    stages, start = [], 0
    for depth in depths:
        own, start = blocks[start : start + depth], start + depth
        stages.append(Stage(own[-1], midway=own[depth // 2 - 1] if depth > 1 else None))
    return tuple(stages)
