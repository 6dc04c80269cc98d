"""The dense layers that meta-learned methods hold, as dictionaries of arrays."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import unit
from ifr_jax.errors import InputError

Layer: TypeAlias = dict[str, Any]
"""A `kernel` [inputs, outputs] and a `bias` [outputs]."""


def new_layer(key: PRNGKeyArray, inputs: int, outputs: int) -> Layer:
    """Returns a random layer whose kernel is orthogonal, so that it keeps what it can of distances."""
    return {"kernel": jax.nn.initializers.orthogonal()(key, (inputs, outputs)), "bias": jnp.zeros(outputs)}


def dense(layer: Layer, vectors: Float[Array, "N C"]) -> Float[Array, "N D"]:
    check_width(layer["kernel"], vectors)
    return vectors @ layer["kernel"] + layer["bias"]


def projected(projection: Layer | None, features: Features) -> Float[Array, "N D"]:
    """Returns pooled features. With a projection, they are scaled to a mean square of 1 and pass through it."""
    vectors = POOLED.of(features)
    return vectors if projection is None else dense(projection, math.sqrt(vectors.shape[1]) * unit(vectors))


def check_width(kernel: Any, vectors: Float[Array, "N C"]) -> None:
    """Refuses features that cannot be those that the kernel was trained on."""
    if len(kernel) != vectors.shape[1]:
        raise InputError(
            f"The method was trained on features of {len(kernel)} channels, and these have {vectors.shape[1]}; "
            "use the backbone that it was trained on."
        )
