"""A learned C x C map in front of the cosine classifier, as URL and IFR have."""

from typing import NamedTuple

import jax
import optax

from ifr_jax.core.adaptation import descend
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits, support_loss
from ifr_jax.core.support import Support


@jax.custom_jvp
def project(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `rows @ weight`, with a quicker gradient for the weight."""
    return rows @ weight


@project.defjvp
def _project_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (rows, weight), (rows_dot, weight_dot) = primals, tangents
    # The weight's gradient sums over the first axis of `rows`, a product for which XLA's CPU backend has
    # only a slow kernel. The barrier makes it transpose the rows first and use the fast one.
    columns = jax.lax.optimization_barrier(rows.T)
    return rows @ weight, rows_dot @ weight + jax.lax.dot_general(columns, weight_dot, (((0,), (0,)), ((), ())))


class LinearHead(NamedTuple):
    """A weight [C, C], and the class means of the support after it."""

    weight: jax.Array
    prototypes: Prototypes

    @classmethod
    def of(cls, weight: jax.Array, vectors: jax.Array, support: Support) -> "LinearHead":
        """Completes a learned weight with the support's vectors [N, C]."""
        return cls(weight, class_means(vectors @ weight, support))

    def logits(self, vectors: jax.Array) -> jax.Array:
        """Classifies vectors [Q, C]."""
        return cosine_logits(vectors @ self.weight, self.prototypes)


def fit_linear_head(
    weight: jax.Array,
    vectors: jax.Array,
    support: Support,
    optimizer: optax.GradientTransformation,
    num_steps: int,
) -> LinearHead:
    """Trains the weight on the support's fixed vectors [N, C]."""
    weight, _ = descend(lambda w: (support_loss(project(vectors, w), support), None), weight, optimizer, num_steps)
    return LinearHead.of(weight, vectors, support)
