"""Labels smoothed over the unlabelled images' neighbours."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.masking import EXCLUDED
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.prototypes import Prototypes, distance_logits, unit
from ifr_jax.core.queries import Queries
from ifr_jax.core.readouts import POOLED
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support
from ifr_jax.fields import static
from ifr_jax.methods.bd_cspn import rectified_prototypes
from ifr_jax.methods.registry import register

_SAME_IMAGE = 1e-8  # A squared distance between unit vectors.
_ROWS_AT_ONCE = 1024


class LaplacianShotState(NamedTuple):
    """The unlabelled images at unit length, and their soft labels before the last step, which `predict` takes."""

    prototypes: Prototypes
    pool: Queries
    assignments: Float[Array, "M K"]


@register("laplacian_shot")
class LaplacianShot(Method):
    """LaplacianShot, from "Laplacian Regularized Few-Shot Learning" (Ziko et al., ICML 2020), as in EasyFSL.

        logit_k(x) = -|x - prototype k|^2 + smoothing x the sum of y_k over x's nearest unlabelled images

    on pooled features at unit length, with `BDCSPN`'s prototypes. Each step sets every unlabelled image's y to the
    softmax of its logits. No image is its own neighbour, so one of the pool gets its label back from `predict`. The
    defaults are those of EasyFSL's benchmark, which also stops early once nothing changes.

    Attributes:
        smoothing: The paper's lambda.
        num_neighbours: One less than EasyFSL's `knn`, which counts the image itself.
        num_steps: Of smoothing.

    Example:
        >>> support, pool = Support(jnp.eye(3)[:2], labels=[0, 1], num_classes=2), jnp.eye(3)[:2] + 0.1
        >>> state = LaplacianShot().fit(support, unlabelled=Queries(pool))
        >>> LaplacianShot().predict(state, pool).argmax(axis=1).tolist()
        [0, 1]
    """

    smoothing: float = 0.1
    num_neighbours: int = static(2, minimum=1)
    num_steps: int = static(10)

    @property
    def needs(self) -> Needs:
        return Needs(POOLED, unlabelled=True)

    def _fit(self, support: Support, key: PRNGKeyArray, unlabelled: Queries) -> LaplacianShotState:
        prototypes = rectified_prototypes(support, unlabelled)
        pool = unlabelled.replace(features=unit(unlabelled.features))
        closeness, (neighbours, counts) = distance_logits(pool.features, prototypes), self._nearest(pool.features, pool)

        def step(_: Array, assignments: Float[Array, "M K"]) -> Float[Array, "M K"]:
            return jax.nn.softmax(closeness + self.smoothing * assignments[neighbours].sum(axis=1, where=counts))

        assignments = jax.lax.fori_loop(0, self.num_steps, step, jnp.zeros_like(closeness))
        return LaplacianShotState(prototypes, pool, assignments)

    def _predict(self, learned: LaplacianShotState, features: Features) -> Float[Array, "Q K"]:
        vectors = unit(POOLED.of(features))
        neighbours, counts = self._nearest(vectors, learned.pool)
        votes = learned.assignments[neighbours].sum(axis=1, where=counts)
        return distance_logits(vectors, learned.prototypes) + self.smoothing * votes

    def _nearest(self, vectors: Float[Array, "Q C"], pool: Queries) -> tuple[Array, Bool[Array, "Q n 1"]]:
        """Returns the nearest images of the pool, with one to spare, and which of them count as neighbours."""

        def of_one(vector: Float[Array, " C"]) -> tuple[Array, Bool[Array, "n 1"]]:
            cosines = jnp.where(pool.mask, pool.features @ vector, EXCLUDED)
            _, nearest = jax.lax.top_k(cosines, min(self.num_neighbours + 1, len(cosines)))
            is_itself = jnp.sum((pool.features[nearest[0]] - vector) ** 2) < _SAME_IMAGE
            ranks = jnp.arange(len(nearest)) - is_itself
            return nearest, (pool.mask[nearest] & (ranks >= 0) & (ranks < self.num_neighbours))[:, None]

        return jax.lax.map(of_one, vectors, batch_size=_ROWS_AT_ONCE)
