"""Classification by cosine to class means, and the loss that methods adapt on."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from ifr_jax.core.masking import EXCLUDED, masked_mean
from ifr_jax.core.support import Support

LOGIT_SCALE = 10.0  # Absent from the papers' equations, present in their code.


class Prototypes(NamedTuple):
    """The mean vector [K, C] of each class, and whether the class has any image [K]."""

    vectors: jax.Array
    present: jax.Array


def class_means(vectors: jax.Array, support: Support) -> Prototypes:
    """Averages the vectors [N, C] of each class's real images."""
    chex.assert_shape(vectors, (len(support.labels), None))
    members = support.members
    counts = members.sum(axis=1, dtype=vectors.dtype)
    return Prototypes((members / jnp.maximum(counts, 1)[:, None]) @ vectors, counts > 0)


def cosine_logits(vectors: jax.Array, prototypes: Prototypes, scale: float = LOGIT_SCALE) -> jax.Array:
    """Returns scale x cos(vector, prototype), as [Q, K]."""
    directions = unit(prototypes.vectors)
    cosines = inverse_length(vectors) * (vectors @ directions.T)
    return jnp.where(prototypes.present, scale * cosines, EXCLUDED)


def support_loss(vectors: jax.Array, support: Support) -> jax.Array:
    """Returns the mean cross-entropy of the support's vectors [N, C] against their own class means."""
    logits = cosine_logits(vectors, class_means(vectors, support))
    targets = jax.nn.one_hot(support.labels, support.num_classes, dtype=logits.dtype)
    return masked_mean(optax.softmax_cross_entropy(logits, targets), support.mask)


def unit(vectors: jax.Array) -> jax.Array:
    """Scales to unit length along the last axis. A zero vector stays zero."""
    return vectors * inverse_length(vectors)


def inverse_length(vectors: jax.Array) -> jax.Array:
    """Bounds the square, not the length, so that the gradient at a zero vector is finite."""
    return jax.lax.rsqrt(jnp.maximum(jnp.sum(vectors**2, axis=-1, keepdims=True), 1e-24))
