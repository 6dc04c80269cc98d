"""For methods that tune the backbone: finding and wrapping its layers, and running it in bounded memory.

A method that only changes existing parameters needs no wrapping. It names them with a filter for `nnx.split`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from flax import nnx
from jaxtyping import Array, Float

from ifr_jax.core.shapes import Images
from ifr_jax.runtime.blocks import in_blocks
from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.precision import is_mixed, with_mixed_convolutions

LayerPath: TypeAlias = tuple[Any, ...]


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


def embed_in_blocks(network: Any, images: Images) -> Float[Array, "N E"]:
    """Returns the network's pooled vectors. A gradient keeps the activations of only some images at a time."""
    if is_mixed():
        network = with_mixed_convolutions(network)
    one_image = jax.eval_shape(network.outputs, images[:1])
    largest_map = max(maps.size for maps in jax.tree.leaves((one_image.maps, one_image.stages)))
    size = max(1, device_policy().kept_activations // largest_map)
    return in_blocks(lambda block: network.outputs(block).pooled, images, size)


def _child(parent: Any, name: str | int) -> Any:
    return parent[name] if isinstance(name, int) else getattr(parent, name)
