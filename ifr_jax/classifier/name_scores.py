"""What the classes' names add to a method's logits, weighted by how far the labelled images bear them out."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int

_TRUST = 0.08  # Chosen with `python -m benchmarks.class_names`.
_PRIOR_FREEDOM = 4  # So many imagined degrees of freedom in which the names explain nothing.
_TINY = 1e-12


class NameScores(NamedTuple):
    """The score of class k for an embedding x is `weight (cos(x, vectors[k]) - offsets[k])`."""

    vectors: Float[np.ndarray, "K E"]
    offsets: Float[np.ndarray, " K"]
    weight: Float[np.ndarray, ""]

    def __call__(self, embeddings: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
        return self.weight * (_cosines(embeddings, self.vectors) - self.offsets)

    @classmethod
    def fit(
        cls,
        vectors: Float[np.ndarray, "K E"],
        embeddings: Float[np.ndarray, "N E"],
        labels: Int[np.ndarray, " N"],
        logits: Float[np.ndarray, "N K"],
        trust: float = _TRUST,
    ) -> Self:
        """Fits to the images that a method was fitted to, given its logits for them. Every class needs an image.

        If an image's own name leads the others by m, amid noise of variance v, then m / v turns cosines into log-odds.
        One standard error is taken off m, so that meaningless names seldom count. The lead of the method's own logits
        brings the result to their scale.
        """
        (size, num_classes), shots = logits.shape, np.bincount(labels)
        shares = (size / num_classes / shots[labels])[:, None]  # Every class counts alike.
        targets = np.eye(num_classes)[labels] - 1 / num_classes
        target_squares = np.sum(shares * targets**2)

        def lead(scores: np.ndarray) -> float:
            return np.sum(shares * targets * scores) / target_squares

        cosines = np.asarray(_cosines(embeddings, vectors), np.float64)
        offsets = np.mean(shares * cosines, axis=0)
        scores = cosines - offsets
        scores -= scores.mean(axis=1, keepdims=True)

        freedom = (size - 1) * (num_classes - 1)
        unexplained = np.sum(shares * (scores - lead(scores) * targets) ** 2)
        imagined = _PRIOR_FREEDOM * np.sum(shares * scores**2) / freedom
        variance = (unexplained + imagined) / (freedom - 1 + _PRIOR_FREEDOM) + _TINY
        sure_lead = lead(scores) - np.sqrt(variance / target_squares)
        weight = trust * max(lead(logits), 0) * max(sure_lead, 0) / variance
        return cls(vectors, offsets.astype(np.float32), np.asarray(weight, np.float32))


def _cosines(embeddings: np.ndarray | jax.Array, unit_vectors: np.ndarray) -> np.ndarray | jax.Array:
    lengths = ((embeddings**2).sum(axis=1, keepdims=True) + _TINY) ** 0.5
    return embeddings @ unit_vectors.T / lengths
