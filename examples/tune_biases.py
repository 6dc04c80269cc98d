"""A method that tunes the backbone: gradient descent on its biases, under a nearest-mean classifier."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ifr_jax import Support, methods

TUNED = nnx.All(nnx.Param, nnx.PathContains("bias"))


@methods.register("tune_biases")
class TuneBiases(methods.Method):
    """It works on any backbone, since the filter names what moves."""

    learning_rate: float = 0.01
    num_steps: int = methods.static(5)
    backbone: Any = methods.weights()

    @property
    def needs(self) -> methods.Needs:
        return methods.Needs(methods.Representation.IMAGES)

    def for_backbone(self, backbone: Any) -> "TuneBiases":
        return self.replace(backbone=backbone)

    def _fit(self, support: Support, key: jax.Array) -> Any:
        def loss(biases: nnx.State) -> jax.Array:
            vectors = self._embed(biases, support.features)
            logits = cosine_logits(vectors, support.members @ vectors, support.members.any(axis=1))
            return optax.softmax_cross_entropy_with_integer_labels(logits, support.labels).mean(where=support.mask)

        def step(_: jax.Array, biases: nnx.State) -> nnx.State:
            return optax.tree.add_scale(biases, -self.learning_rate, jax.grad(loss)(biases))

        biases = jax.lax.fori_loop(0, self.num_steps, step, nnx.state(self.backbone, TUNED))
        return biases, support.members @ self._embed(biases, support.features), support.members.any(axis=1)

    def _predict(self, learned: Any, features: Any) -> jax.Array:
        biases, class_sums, present = learned
        return cosine_logits(self._embed(biases, features), class_sums, present)

    def _embed(self, biases: nnx.State, images: jax.Array) -> jax.Array:
        frozen = nnx.state(self.backbone, nnx.Not(TUNED))
        return nnx.merge(nnx.graphdef(self.backbone), biases, frozen).outputs(images).pooled


def cosine_logits(vectors: jax.Array, class_sums: jax.Array, present: jax.Array) -> jax.Array:
    cosines = optax.losses.cosine_similarity(vectors[:, None], class_sums, epsilon=1e-12)
    return jnp.where(present, 10 * cosines, -1e9)
