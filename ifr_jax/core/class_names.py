"""What the classes' names add to a method's logits, weighted by how far the labelled images bear them out."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ifr_jax.core.outputs import Scalar
from ifr_jax.core.prototypes import image_shares, unit
from ifr_jax.core.support import Support
from ifr_jax.runtime.precision import full_precision

TRUST = 0.14  # Chosen with `python -m benchmarks.accuracy class_names`.
COSINE_SCALE = 100.0  # About what CLIP and SigLIP were trained with.
_PRIOR_FREEDOM = 4  # The weight of a prior that the names explain nothing, in degrees of freedom.
_TINY, _NEVER = 1e-12, 1e4


class NameScores(NamedTuple):
    """The score of class k for an embedding x is `weight (cos(x, vectors[k]) - offsets[k])`."""

    vectors: Float[Array, "K E"]
    offsets: Float[Array, " K"]
    weight: Float[Array, ""]

    @full_precision()  # The cosines differ little, and the weight is large.
    def __call__(self, embeddings: Float[Array | np.ndarray, "Q E"]) -> Float[Array, "Q K"]:
        return self.weight * (unit(jnp.asarray(embeddings)) @ self.vectors.T - self.offsets)

    @full_precision()
    def with_unseen(
        self, logits: Float[Array | np.ndarray, "Q K"], embeddings: Float[Array | np.ndarray, "Q E"], unseen: np.ndarray
    ) -> Float[Array, "Q K"]:
        """Gives each class that is 1 in `unseen` [K], having no image, the probability that the names alone give it.

        The other classes share what is left, in the proportions of their logits.
        """
        named = COSINE_SCALE * unit(jnp.asarray(embeddings)) @ self.vectors.T
        left = _log_sum_exp(named - _NEVER * unseen)
        return (1 - unseen) * (logits - _log_sum_exp(logits) + left) + unseen * named

    @classmethod
    @full_precision()
    def fit(
        cls, vectors: Float[Array, "K E"], support: Support, logits: Float[Array, "N K"], trust: Scalar = TRUST
    ) -> "NameScores":
        """Fits to the embeddings of the images that a method was fitted to, given its logits for them.

        If an image's own name leads the others by m, amid noise of variance v, then m / v turns cosines into log-odds.
        One standard error is taken off m, so that meaningless names seldom count. The lead of the method's own logits
        brings the result to their scale. Images repeat what names say, so trust falls as the root of the shots.
        """
        members = support.members.astype(vectors.dtype)
        present = members.any(axis=1)
        size, num_classes = members.sum(), present.sum()
        shares = image_shares(members)
        counts = size * shares[:, None] * present
        targets = members.T - 1 / num_classes

        def total(values: Float[Array, "N K"]) -> Scalar:
            return jnp.sum(counts * values, where=counts > 0)

        def lead(scores: Float[Array, "N K"]) -> Scalar:
            return total(targets * scores) / (total(targets**2) + _TINY)

        cosines = unit(support.features) @ vectors.T
        offsets = shares @ cosines
        scores = cosines - offsets
        scores -= scores.mean(axis=1, keepdims=True, where=present)

        freedom = jnp.maximum((size - 1) * (num_classes - 1), 1)
        unexplained = total((scores - lead(scores) * targets) ** 2)
        imagined = _PRIOR_FREEDOM * total(scores**2) / freedom
        variance = (unexplained + imagined) / (freedom - 1 + _PRIOR_FREEDOM) + _TINY
        sure_lead = lead(scores) - jnp.sqrt(variance / (total(targets**2) + _TINY))
        log_odds = jnp.maximum(sure_lead, 0) / variance
        return cls(vectors, offsets, trust * jnp.sqrt(num_classes / size) * jnp.maximum(lead(logits), 0) * log_odds)


def _log_sum_exp(logits: Float[Array | np.ndarray, "Q K"]) -> Float[Array, "Q 1"]:
    """JAX's own makes comparisons, which not every runtime of an export has."""
    top = jnp.max(logits, axis=1, keepdims=True)
    return top + jnp.log(jnp.exp(logits - top).sum(axis=1, keepdims=True))
