"""R2-D2: ridge regression as a differentiable head."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.support import EXCLUDED, Support
from ifr_jax.methods.registry import register


class R2D2State(NamedTuple):
    """The regression's solution, and whether each class has any image."""

    weight: Float[Array, "C K"]
    present: Bool[Array, " K"]


@register("r2d2")
class R2D2(Method):
    """Ridge regression, `r2d2`, from the support's pooled features X to its one-hot labels Y.

    It is from [Meta-learning with Differentiable Closed-form Solvers](https://arxiv.org/abs/1805.08136) (Bertinetto et
    al., ICLR 2019).

        logits(x) = scale x X' (X X' + ridge I)^-1 Y

    The paper also adds one learned number to all the logits, which changes no probability.

    Attributes:
        ridge: Default: `50.0`.
        scale: Default: `1.0`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> method = methods.R2D2()
        >>> method.predict(method.fit(Support(np.eye(2), labels=[0, 1], num_classes=2)), np.eye(2)).argmax(1).tolist()
        [0, 1]
    """

    ridge: float = 50.0
    scale: float = 1.0

    @property
    def learned_fields(self) -> tuple[str, ...]:
        return ("ridge", "scale")

    def _fit(self, support: Support, key: PRNGKeyArray) -> R2D2State:
        vectors, targets = support.features, support.members.T.astype(support.features.dtype)
        ridges = jnp.where(support.mask, self.ridge, 1)  # Padding stays solvable without a ridge.
        coefficients = jnp.linalg.solve(vectors @ vectors.T + jnp.diag(ridges), targets)
        return R2D2State(vectors.T @ coefficients, support.members.any(axis=1))

    def _predict(self, learned: R2D2State, features: Features) -> Float[Array, "Q K"]:
        return jnp.where(learned.present, self.scale * POOLED.of(features) @ learned.weight, EXCLUDED)
