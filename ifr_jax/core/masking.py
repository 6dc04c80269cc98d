"""Operations that ignore padding. A mask is true where data is real."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from ifr_jax.core.readouts import Moments
from ifr_jax.core.shapes import Features

EXCLUDED = -1e9
"""A logit whose probability is exactly zero. It is finite, so that zero times it is zero."""

BATCH_NORM_EPSILON = 1e-5


def zero_padding(features: Features, mask: Bool[Array | np.ndarray, " N"]) -> Features:
    """Sets padded images to zero. Unlike a product with the mask, this also removes NaN."""
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(mask, range(1, x.ndim)), x, 0), features)


def masked_mean(values: Float[Array, " N *rest"], mask: Bool[Array | np.ndarray, " N"]) -> Float[Array, " *rest"]:
    """Averages over the real images of the first axis."""
    return zero_padding(values, mask).sum(axis=0) / jnp.maximum(mask.sum(), 1).astype(values.dtype)


def keys_for(key: PRNGKeyArray, mask: Bool[Array, " N"]) -> Shaped[Array, " N *words"]:
    """Returns a key for each entry. A real one's does not depend on the padding."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.cumsum(mask))


def channel_statistics(moments: Moments, mask: Bool[Array, " N"]) -> Moments:
    """Pools the moments [N, C] of real images into those [C] of all their positions together."""
    mean = masked_mean(moments.mean, mask)
    # The mean of squares less the squared mean would cancel in float32.
    return Moments(mean, masked_mean(moments.variance + (moments.mean - mean) ** 2, mask))


def standardise(vectors: Float[Array, "N C"], statistics: Moments) -> Float[Array, "N C"]:
    """Applies batch normalisation with scale 1 and shift 0. It is affine, so it commutes with pooling."""
    return (vectors - statistics.mean) * jax.lax.rsqrt(statistics.variance + BATCH_NORM_EPSILON)
