"""Classification by cosine or distance to class means, and the loss that methods adapt on."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from ifr_jax.core.outputs import Scalar
from ifr_jax.core.support import EXCLUDED, Support, masked_mean

LOGIT_SCALE = 10.0  # Absent from the papers' equations, present in their code.

MIN_SQUARED_LENGTH = 1e-24
"""Bounding the square, and not the length, keeps the gradient at a zero vector finite."""


class Prototypes(NamedTuple):
    """The mean vector of each class, and whether the class has any image."""

    vectors: Float[Array, "K C"]
    present: Bool[Array, " K"]


def class_means(vectors: Float[Array, "N C"], support: Support) -> Prototypes:
    """Averages the vectors of each class's real images."""
    chex.assert_shape(vectors, (len(support.labels), None))
    members = support.members
    counts = members.sum(axis=1, dtype=vectors.dtype)
    return Prototypes((members / jnp.maximum(counts, 1)[:, None]) @ vectors, counts > 0)


def averaging(counts: Float[Array, "K N"]) -> Float[Array, "K N"]:
    """Returns the matrix that takes each class's mean, given how much each image counts in it."""
    return counts / jnp.maximum(counts.sum(axis=1, keepdims=True), 1)


def image_shares(members: Float[Array, "K N"]) -> Float[Array, " N"]:
    """Returns each image's share of a mean in which every class counts alike."""
    return averaging(members).sum(axis=0) / members.any(axis=1).sum()


def cosine_logits(
    vectors: Float[Array, "Q C"], prototypes: Prototypes, scale: Scalar = LOGIT_SCALE
) -> Float[Array, "Q K"]:
    """Returns scale x cos(vector, prototype)."""
    directions = unit(prototypes.vectors)
    cosines = inverse_length(vectors) * (vectors @ directions.T)
    return jnp.where(prototypes.present, scale * cosines, EXCLUDED)


def distance_logits(vectors: Float[Array, "Q C"], prototypes: Prototypes, scale: Scalar = 1.0) -> Float[Array, "Q K"]:
    """Returns -scale x |vector - prototype|^2."""
    lengths, prototype_lengths = jnp.sum(vectors**2, axis=1), jnp.sum(prototypes.vectors**2, axis=1)
    squared_distances = lengths[:, None] - 2 * vectors @ prototypes.vectors.T + prototype_lengths
    return jnp.where(prototypes.present, -scale * squared_distances, EXCLUDED)


def support_loss(vectors: Float[Array, "N C"], support: Support) -> Float[Array, ""]:
    """Returns the mean cross-entropy of the support's vectors against their own class means."""
    return cross_entropy(cosine_logits(vectors, class_means(vectors, support)), support)


def cross_entropy(logits: Float[Array, "N K"], support: Support) -> Float[Array, ""]:
    """Returns the mean cross-entropy of the support's logits, over its real images."""
    chex.assert_shape(logits, (len(support.labels), support.num_classes))
    targets = jax.nn.one_hot(support.labels, support.num_classes, dtype=logits.dtype)
    return masked_mean(optax.softmax_cross_entropy(logits, targets), support.mask)


def unit(vectors: Float[Array, "*batch C"]) -> Float[Array, "*batch C"]:
    """Scales to unit length along the last axis. A zero vector stays zero."""
    return vectors * inverse_length(vectors)


def inverse_length(vectors: Float[Array, "*batch C"]) -> Float[Array, "*batch 1"]:
    """Returns one over each vector's length, which is finite even for a zero vector."""
    squares = jnp.sum(vectors**2, axis=-1, keepdims=True)
    return jax.lax.rsqrt(jnp.maximum(squares, MIN_SQUARED_LENGTH))


class Span(NamedTuple):
    """M vectors, for methods whose class centres are weighted sums of them.

    If they are fewer than their channels it keeps their inner products, `gram`, with which a step costs less.
    """

    vectors: Float[Array, "M C"]
    gram: Float[Array, "M M"] | None

    @classmethod
    def of(cls, *parts: Float[Array, "_ C"]) -> "Span":
        vectors = jnp.vstack(parts)
        return cls(vectors, vectors @ vectors.T if len(vectors) < vectors.shape[1] else None)

    def centres(self, weights: Float[Array, "K M"]) -> Float[Array, "K C"]:
        return weights @ self.vectors

    def products(self, weights: Float[Array, "K M"]) -> Float[Array, "K M"]:
        """Returns each centre's inner product with each vector."""
        return self.centres(weights) @ self.vectors.T if self.gram is None else weights @ self.gram

    def closeness(self, weights: Float[Array, "K M"]) -> Float[Array, "K M"]:
        """Returns -|centre - vector|^2, less what is the same for all centres."""
        products = self.products(weights)
        return 2 * products - jnp.sum(weights * products, axis=1, keepdims=True)
