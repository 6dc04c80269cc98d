"""For methods that tune the backbone: finding and changing its layers, and running it in bounded memory."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ifr_jax.core.outputs import Outputs
from ifr_jax.errors import InputError
from ifr_jax.runtime.devices import device_policy
from ifr_jax.runtime.kernels import in_blocks
from ifr_jax.runtime.precision import is_mixed, with_mixed_convolutions

LayerPath: TypeAlias = tuple[Any, ...]

Weights: TypeAlias = dict[str, Array]
"""Some of a network's parameters, by their paths joined with dots."""

_PRODUCTS_SHARE = 0.5  # Of a network's activations.


def backbone_of(method: Any) -> Any:
    """Returns what `for_backbone` gave the method."""
    if method.backbone is None:
        name = type(method).__name__
        raise InputError(f"{name} runs the backbone in every step; use {name}().for_backbone(backbone).")
    return method.backbone


def find_layers(network: Any, is_wanted: Callable[[Any], bool]) -> dict[LayerPath, Any]:
    """Returns the wanted modules of a network, in the order of their paths."""
    found = {path: layer for path, layer in nnx.iter_modules(network) if is_wanted(layer)}
    return {path: found[path] for path in sorted(found)}


def wrap_layers(network: Any, wrappers: Mapping[LayerPath, Callable[[Any], nnx.Module]]) -> Any:
    """Returns a copy of the network in which the layer at each path is what its wrapper makes of it."""
    copy = nnx.clone(network)
    for (*parents, name), wrap in wrappers.items():
        parent = functools.reduce(_child, parents, copy)
        wrapped = wrap(_child(parent, name))
        if isinstance(name, int):
            parent[name] = wrapped
        else:
            setattr(parent, name, wrapped)
    return copy


def weight_name(*path: Any) -> str:
    """Returns the key of a parameter in `Weights`."""
    return ".".join(map(str, path))


def weights_in(layers: Mapping[LayerPath, Any]) -> Weights:
    """Returns every parameter of these layers. The network itself is the layer at the empty path."""
    return {
        weight_name(*path, *inner): jnp.asarray(parameter[...])
        for path, layer in layers.items()
        for inner, parameter in nnx.to_flat_state(nnx.state(layer, nnx.Param))
    }


def with_weights(network: Any, weights: Weights) -> Any:
    """Returns a copy of the network with these parameters in place of its own."""
    copy = nnx.clone(network)
    for path, parameter in nnx.to_flat_state(nnx.state(copy, nnx.Param)):
        if (name := weight_name(*path)) in weights:
            parameter.set_value(weights[name])
    return copy


def first_tuned_block(network: Any, tuned: Iterable[LayerPath]) -> int | None:
    """Returns the number of the first of `blocks_in_order` with a tuned layer, or None if any lies outside them."""
    blocks = network.blocks_in_order
    numbers = [[number for number, block in enumerate(blocks) if path[: len(block)] == block] for path in tuned]
    return min(numbers)[0] if all(numbers) else None


def run_frozen_part(network: Any, images: Array, first_block: int | None) -> Array:
    """Runs the layers before `first_block` once, so that each step's `embed_in_blocks` can start from there."""
    if first_block is None:
        return images
    network = _in_current_precision(network)
    size = blocking(network.outputs, images).size
    return in_blocks(lambda block: network.hidden_before(block, first_block), images, size)


def embed_in_blocks(
    network: Any,
    inputs: Array,
    first_block: int | None = None,
    read: Callable[[Outputs], Array] = lambda outputs: outputs.pooled,
) -> Float[Array, "N E"]:
    """Returns a vector for each image. A gradient keeps the activations of only some images at a time.

    Args:
        network: A backbone.
        inputs: Normalised images, or what `run_frozen_part` made of them.
        first_block: The block at which the frozen part ended, or None for images.
        read: From the outputs to the vectors. By default it pools.
    """
    network = _in_current_precision(network)

    def run(block: Array) -> Outputs:
        return network.outputs(block) if first_block is None else network.outputs_from(block, first_block)

    return in_blocks(lambda block: read(run(block)), inputs, *blocking(run, inputs))


def embed_tuned(backbone: Any, weights: Weights, images: Array, **reading: Any) -> Float[Array, "N E"]:
    """Returns a vector for each image from the backbone with these weights. It costs what the frozen backbone does."""
    return embed_in_blocks(with_weights(backbone, weights).for_device(images.shape[1]), images, **reading)


class Blocking(NamedTuple):
    """How many images pass at a time, and whether their products are kept for the gradient, as for `in_blocks`."""

    size: int
    keeps_products: bool


def blocking(run: Callable[[Array], Outputs], inputs: Array) -> Blocking:
    """Chooses one block if all the activations fit in memory, and otherwise the size that the device runs best."""
    one_image, policy = jax.eval_shape(run, inputs[:1]), device_policy()
    values = sum(maps.size for maps in jax.tree.leaves((one_image.maps, one_image.stages)))
    kept, quick = policy.kept_activations // values, policy.positions_per_batch / math.prod(one_image.maps.shape[1:3])
    size = len(inputs) if len(inputs) <= kept else max(1, int(min(kept, quick)))
    return Blocking(size, keeps_products=len(inputs) * _PRODUCTS_SHARE <= kept)


def _in_current_precision(network: Any) -> Any:
    return with_mixed_convolutions(network) if is_mixed() else network


def _child(parent: Any, name: str | int) -> Any:
    return parent[name] if isinstance(name, int) else getattr(parent, name)
