"""How much Pyramid trusts each group of features before it has seen a label."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_SLOPE = 8.0  # Left free, it doubles; but a sharp switch would be brittle on domains between the two.
_MARGIN = 0.1  # So that a doubtful domain is taken for photographs, on which the backbone was trained.


class Prior(NamedTuple):
    """Two sets of logits for the groups, between which the support's variety chooses.

    Photographs differ from one another at every depth, and are best told apart by the last blocks. Drawings and
    aligned images differ little, and their layout in the middle blocks says more.

    Attributes:
        midpoint: Where the two count alike, on the mean over the groups of the log of the support's spread.
    """

    varied: Any
    alike: Any
    midpoint: float

    def logits(self, spreads: jax.Array) -> jax.Array:
        """Returns the groups' logits, given the support's variance in each, from 0 to 1."""
        variety = jax.nn.sigmoid(_SLOPE * (jnp.log(spreads + 1e-4).mean() - self.midpoint))
        return variety * jnp.asarray(self.varied, spreads.dtype) + (1 - variety) * jnp.asarray(
            self.alike, spreads.dtype
        )


# By `Stages.family`. `python -m benchmarks.tune_pyramid` learned the first two; the last is a guess.
PRIORS = {
    "four stages": Prior(
        varied=(3.07, 2.06, 0.26, 0.34, -0.1, -0.16, -0.21, -0.41, -0.07, 0.03, 0.16, 0.04),
        alike=(-0.21, -0.16, -0.05, 0.42, -0.37, -0.58, -0.73, -1.05, 0.02, -0.12, 1.03, 1.65),
        midpoint=-2.23 - _MARGIN,
    ),
    "tokens": Prior(
        varied=(2.9, 3.17, -0.15, 0.16, -0.11, -0.16, -0.36, -0.06, -0.16, -0.24),
        alike=(-0.55, 1.11, -0.97, 1.22, -0.43, -0.84, -1.1, 0.27, 1.6, -0.34),
        midpoint=-1.52 - _MARGIN,
    ),
    "output": Prior((1.0, 0.0, 0.0), (1.0, 0.0, 0.0), 0.0),
}
