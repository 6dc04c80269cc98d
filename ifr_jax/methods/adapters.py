"""Task-specific adapters: a 1 x 1 convolution beside each 3 x 3 convolution of a backbone."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ifr_jax.core.tuning import LayerPath, Weights, weight_name, wrap_layers
from ifr_jax.runtime.convolutions import multiply_positions

Adapters: TypeAlias = list[Float[Array, "_inputs _outputs"]]
"""A matrix for each adapted convolution, in the order of their paths."""

Convolutions: TypeAlias = Mapping[LayerPath, nnx.Conv]

_INIT_SCALE = 1e-4
_ADAPTED_KERNEL = (3, 3)


class AdaptedConvolution(nnx.Module):
    """A convolution, plus a 1 x 1 convolution of the same stride."""

    def __init__(self, conv: Any, adapter: Float[Array, "C D"], stride: int) -> None:
        self.conv, self.adapter, self.stride = conv, nnx.data(adapter), stride

    def __call__(self, maps: Float[Array, "N H W C"]) -> Float[Array, "N h w D"]:
        return self.conv(maps) + multiply_positions(maps, self.adapter, self.stride)


def takes_adapter(layer: Any) -> bool:
    """Tells whether this is a full 3 x 3 convolution with an output for each position that its stride reaches."""
    is_3_by_3 = isinstance(layer, nnx.Conv) and tuple(layer.kernel_size) == _ADAPTED_KERNEL
    return is_3_by_3 and layer.padding in (1, "SAME") and layer.feature_group_count == 1


def can_fold_adapter(layer: Any) -> bool:
    """Tells whether, besides, the adapter reads the middle of each window. With a stride, "SAME" may shift that."""
    return takes_adapter(layer) and (layer.padding == 1 or _stride(layer) == 1)


def start_adapters(convolutions: Convolutions, dtype: DTypeLike) -> Adapters:
    """Returns 1e-4 times the identity for each."""
    return [_INIT_SCALE * jnp.eye(conv.in_features, conv.out_features, dtype=dtype) for conv in convolutions.values()]


def with_adapters(network: Any, convolutions: Convolutions, adapters: Adapters) -> Any:
    """Returns a copy of a backbone, or of its quickest form, with the adapters in place."""
    wrappers = {
        path: functools.partial(AdaptedConvolution, adapter=adapter, stride=_stride(conv))
        for (path, conv), adapter in zip(convolutions.items(), adapters, strict=True)
    }
    return wrap_layers(network, wrappers)


def fold_adapters(convolutions: Convolutions, adapters: Adapters) -> Weights:
    """Returns kernels that do the same alone."""
    return {
        weight_name(*path, "kernel"): conv.kernel[...].at[1, 1].add(adapter)
        for (path, conv), adapter in zip(convolutions.items(), adapters, strict=True)
    }


def _stride(conv: nnx.Conv) -> int:
    return int(np.max(conv.strides or 1))
