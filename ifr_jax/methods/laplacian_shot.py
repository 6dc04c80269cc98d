"""Labels smoothed over the unlabelled images' neighbours."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ifr_jax.core.attention import for_whole_batch
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import Prototypes, distance_logits, unit
from ifr_jax.core.support import EXCLUDED, Queries, Support
from ifr_jax.fields import static
from ifr_jax.methods.bd_cspn import rectified_prototypes
from ifr_jax.methods.registry import register
from ifr_jax.runtime.kernels import places_of_largest

_SAME_IMAGE = 1e-8  # A squared distance between unit vectors.
_ROWS_AT_ONCE = 1024


class Neighbours(NamedTuple):
    """Each image's nearest in the pool, with one to spare in case the first is itself, and which of them count."""

    places: Int[Array, "*Q n"]
    counts: Bool[Array, "*Q n"]

    def votes(self, assignments: Float[Array, "K M"]) -> Float[Array, "K Q"]:
        terms = (assignments[:, at] * counts for at, counts in zip(self.places.T, self.counts.T, strict=True))
        return functools.reduce(jnp.add, terms)


class LaplacianShotState(NamedTuple):
    """The unlabelled images at unit length, and their soft labels before the last step, which `predict` takes."""

    prototypes: Prototypes
    pool: Queries
    neighbours: Neighbours
    assignments: Float[Array, "K M"]


@register("laplacian_shot")
class LaplacianShot(Method):
    """LaplacianShot, `laplacian_shot`, which smooths the labels over each unlabelled image's neighbours.

    It is from [Laplacian Regularized Few-Shot Learning](https://arxiv.org/abs/2006.15486) (Ziko et al., ICML 2020), in
    the form that EasyFSL gives it.

        logit_k(x) = -|x - prototype k|^2 + smoothing x the sum of y_k over x's nearest unlabelled images

    It reads pooled features at unit length, and has `BDCSPN`'s prototypes. Each step sets every unlabelled image's y to
    the softmax of its logits. EasyFSL stops early once nothing changes, whereas this takes every step.

    The fitted state keeps the unlabelled images' features. No image is its own neighbour, so `predict` gives one of
    them the label that it got in `fit`. The time grows with the square of their number.

    Attributes:
        smoothing: The paper's lambda. Default: `0.1`.
        num_neighbours: This is one less than EasyFSL's `knn`, which counts the image itself. Default: `2`.
        num_steps: The number of smoothing steps. Default: `10`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(3)[:2], labels=[0, 1], num_classes=2)
        >>> pool = np.eye(3)[:2] + 0.1
        >>> method = methods.LaplacianShot()
        >>> state = method.fit(support, unlabelled=Queries(pool))
        >>> method.predict(state, pool).argmax(axis=1).tolist()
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
        closeness, neighbours = distance_logits(pool.features, prototypes).T, self._nearest(pool.features, pool)

        def step(_: Array, assignments: Float[Array, "K M"]) -> Float[Array, "K M"]:
            return jax.nn.softmax(closeness + self.smoothing * neighbours.votes(assignments), axis=0)

        assignments = jax.lax.fori_loop(0, self.num_steps, step, jnp.zeros_like(closeness))
        return LaplacianShotState(prototypes, pool, neighbours, assignments)

    def _predict(self, learned: LaplacianShotState, features: Features) -> Float[Array, "Q K"]:
        vectors, pool = unit(POOLED.of(features)), learned.pool
        if vectors.shape == pool.features.shape:  # In an evaluation they are the pool, whose neighbours are known.
            is_pool = for_whole_batch(_are_same(vectors, pool.features).all())
            neighbours = jax.lax.cond(is_pool, lambda: learned.neighbours, lambda: self._nearest(vectors, pool))
        else:
            neighbours = self._nearest(vectors, pool)
        return distance_logits(vectors, learned.prototypes) + self.smoothing * neighbours.votes(learned.assignments).T

    def _nearest(self, vectors: Float[Array, "Q C"], pool: Queries) -> Neighbours:
        def of_one(vector: Float[Array, " C"]) -> Neighbours:
            cosines = jnp.where(pool.mask, pool.features @ vector, EXCLUDED)
            places = places_of_largest(cosines, min(self.num_neighbours + 1, len(cosines)))
            ranks = jnp.arange(len(places)) - _are_same(pool.features[places[0]], vector)
            return Neighbours(places, pool.mask[places] & (ranks >= 0) & (ranks < self.num_neighbours))

        return jax.lax.map(of_one, vectors, batch_size=_ROWS_AT_ONCE)


def _are_same(first: Float[Array, "*images C"], second: Float[Array, "*images C"]) -> Bool[Array, " *images"]:
    return jax.lax.stop_gradient(jnp.sum((first - second) ** 2, axis=-1)) < _SAME_IMAGE
