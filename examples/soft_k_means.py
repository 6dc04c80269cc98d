"""A method that reads unlabelled images: soft k-means, started from the class means."""

from typing import Any

import jax
import jax.numpy as jnp

from ifr_jax import Queries, Support, methods


@methods.register("soft_k_means")
class SoftKMeans(methods.Method):
    """Each step shares the unlabelled images among the classes, and moves each class's centre towards its share."""

    scale: float = 10.0
    num_steps: int = methods.static(3)

    @property
    def needs(self) -> methods.Needs:
        return methods.Needs(methods.Representation.POOLED, unlabelled=True)

    def _fit(self, support: Support, key: jax.Array, unlabelled: Queries) -> Any:
        pool, present = unit(unlabelled.features), support.members.any(axis=1)
        labelled_sums = support.members @ unit(support.features)
        centres = unit(labelled_sums)
        for _ in range(self.num_steps):
            shares = jax.nn.softmax(self._predict((centres, present), pool)) * unlabelled.mask[:, None]
            centres = unit(labelled_sums + shares.T @ pool)
        return centres, present

    def _predict(self, learned: Any, features: Any) -> jax.Array:
        centres, present = learned
        cosines = unit(methods.Representation.POOLED.of(features)) @ centres.T
        return jnp.where(present, self.scale * cosines, -1e9)


def unit(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=1, keepdims=True) + 1e-12)
