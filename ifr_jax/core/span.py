"""Class centres that are weighted sums of an episode's vectors."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Span(NamedTuple):
    """M vectors, and if they are fewer than their channels, their inner products, with which a step costs less."""

    vectors: Float[Array, "M C"]
    gram: Float[Array, "M M"] | None

    @classmethod
    def of(cls, *parts: Float[Array, "_ C"]) -> "Span":
        vectors = jnp.vstack(parts)
        return cls(vectors, vectors @ vectors.T if len(vectors) < vectors.shape[1] else None)

    def centres(self, weights: Float[Array, "K M"]) -> Float[Array, "K C"]:
        return weights @ self.vectors

    def closeness(self, weights: Float[Array, "K M"]) -> Float[Array, "K M"]:
        """Returns -|centre - vector|^2, less what is the same for all centres."""
        products = self.centres(weights) @ self.vectors.T if self.gram is None else weights @ self.gram
        return 2 * products - jnp.sum(weights * products, axis=1, keepdims=True)
