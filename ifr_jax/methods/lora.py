"""Changes of low rank to a network's kernels (Hu et al., ICLR 2022)."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.tuning import LayerPath, Weights, find_layers, weight_name, with_weights, wrap_layers


class LowRank(NamedTuple):
    """A change of down x up to a kernel. A convolution's inputs are all those of its window."""

    down: Float[Array, "inputs rank"]
    up: Float[Array, "rank outputs"]

    def added_to(self, kernel: Float[Array, "*window outputs"]) -> Float[Array, "*window outputs"]:
        return kernel + (self.down @ self.up).reshape(kernel.shape)


class LowRankDense(nnx.Module):
    """A dense layer with the change beside it, whose gradient needs none for the whole kernel."""

    def __init__(self, dense: nnx.Linear, change: LowRank) -> None:
        self.dense, self.change = dense, nnx.data(change)

    def __call__(self, x: Float[Array, "*rows C"]) -> Float[Array, "*rows D"]:
        return self.dense(x) + x @ self.change.down @ self.change.up

    @property
    def kernel(self) -> Float[Array, "C D"]:
        """For a module that reads the layer's parameters and does not call it."""
        return self.change.added_to(self.dense.kernel[...])

    @property
    def bias(self) -> Any:
        return self.dense.bias


def layers_with_kernels(network: Any) -> dict[LayerPath, Any]:
    """Returns the dense layers and the convolutions."""
    return find_layers(network, lambda layer: isinstance(layer, nnx.Linear | nnx.Conv))


def start_changes(network: Any, rank: int, key: PRNGKeyArray) -> dict[LayerPath, LowRank]:
    """Returns changes that are zero: `down` is uniform within one over the root of its inputs, and `up` is zero."""
    kernels = {path: layer.kernel[...] for path, layer in layers_with_kernels(network).items()}
    sizes = [math.prod(kernel.shape[:-1]) for kernel in kernels.values()]
    draws = jax.lax.split(jax.random.uniform(key, (sum(sizes), rank), jnp.float32, -1, 1), sizes)
    return {
        path: LowRank(draw.astype(kernel.dtype) / len(draw) ** 0.5, jnp.zeros((rank, kernel.shape[-1]), kernel.dtype))
        for (path, kernel), draw in zip(kernels.items(), draws, strict=True)
    }


def fold_changes(network: Any, changes: dict[LayerPath, LowRank]) -> Weights:
    """Returns the changed kernels."""
    layers = layers_with_kernels(network)
    return {weight_name(*path, "kernel"): change.added_to(layers[path].kernel[...]) for path, change in changes.items()}


def with_changes(network: Any, changes: dict[LayerPath, LowRank]) -> Any:
    """Returns a copy of the network that is quick to differentiate by the changes."""
    dense = find_layers(network, lambda layer: isinstance(layer, nnx.Linear))
    folded = fold_changes(network, {path: change for path, change in changes.items() if path not in dense})
    wrappers = {path: functools.partial(LowRankDense, change=changes[path]) for path in dense}
    return wrap_layers(with_weights(network, folded), wrappers)
