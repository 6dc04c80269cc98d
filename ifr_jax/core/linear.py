"""A learned C x C map in front of the cosine classifier."""

from typing import NamedTuple

import optax
from jaxtyping import Array, Float

from ifr_jax.core.adaptation import descend
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits, support_loss
from ifr_jax.core.support import Support
from ifr_jax.runtime.kernels import project


class LinearHead(NamedTuple):
    """A weight, and the class means of the support after it."""

    weight: Float[Array, "C C"]
    prototypes: Prototypes

    @classmethod
    def of(cls, weight: Float[Array, "C C"], vectors: Float[Array, "N C"], support: Support) -> "LinearHead":
        """Completes a learned weight with the support's vectors."""
        return cls(weight, class_means(vectors @ weight, support))

    def logits(self, vectors: Float[Array, "Q C"]) -> Float[Array, "Q K"]:
        """Classifies vectors."""
        return cosine_logits(vectors @ self.weight, self.prototypes)


def fit_linear_head(
    weight: Float[Array, "C C"],
    vectors: Float[Array, "N C"],
    support: Support,
    optimizer: optax.GradientTransformation,
    num_steps: int,
) -> LinearHead:
    """Trains the weight on the support's fixed vectors."""

    def loss(weight: Float[Array, "C C"]) -> tuple[Float[Array, ""], None]:
        return support_loss(project(vectors, weight), support), None

    weight, _ = descend(loss, weight, optimizer, num_steps)
    return LinearHead.of(weight, vectors, support)
