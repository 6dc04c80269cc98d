"""Contrastive prototype-image adaptation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import LinearHead, adam, descend
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import class_means, cosine_logits
from ifr_jax.core.support import EXCLUDED, Support, masked_mean
from ifr_jax.fields import static
from ifr_jax.methods.registry import register
from ifr_jax.runtime.kernels import project

_TRAINING_SCALE = math.exp(2)  # Of the cosines in the loss.


class CoPAWeights(NamedTuple):
    """The matrix A for images, and the matrix B for class means."""

    image: Float[Array, "C C"]
    prototype: Float[Array, "C C"]

    def loss(self, pooled: Float[Array, "N C"], support: Support) -> Float[Array, ""]:
        """Returns CoPA's loss. Images of one class have equal columns, so an N x K matrix holds all the N x N one."""
        means, members = class_means(pooled, support), support.members.T.astype(pooled.dtype)
        log_shots = jnp.log(jnp.maximum(members.sum(axis=0), 1))
        prototypes = means._replace(vectors=project(means.vectors, self.prototype))
        logits = cosine_logits(project(pooled, self.image), prototypes, scale=_TRAINING_SCALE)
        rows = jax.nn.logsumexp(logits + log_shots, axis=1)
        columns = members @ jax.nn.logsumexp(jnp.where(support.mask[:, None], logits, EXCLUDED), axis=0)
        diagonal = jnp.sum(members * logits, axis=1)
        return masked_mean((rows + columns) / 2 - diagonal, support.mask)

    def head(self, pooled: Float[Array, "N C"], support: Support) -> LinearHead:
        """Returns the classifier with these matrices, given the support's vectors."""
        means = class_means(pooled, support)
        return LinearHead(self.image, means._replace(vectors=means.vectors @ self.prototype))


@register("copa")
class CoPA(Method):
    """CoPA, `copa`, which learns one matrix for images and another for class means.

    It is from [Mind the Gap Between Prototypes and Images in Cross-domain Finetuning](https://arxiv.org/abs/2410.12474)
    (Tian et al., NeurIPS 2024).

        logit_k(x) = 10 cos(A x, B mean of class k),  on pooled features

    A and B start at the identity. Adam trains them on the N x N matrix `exp(2) cos(A x_i, B mean of j's class)`, by the
    mean of its rows' and its columns' cross-entropies against the diagonal.

    Attributes:
        learning_rate: The paper uses 5e-3 for Traffic Sign and MNIST, and 1e-3 elsewhere. Default: `0.001`.
        weight_decay: The paper uses none for those two datasets. Default: `0.1`.
        num_steps: The number of Adam steps. Default: `50`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> support = Support(np.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> method = methods.CoPA()
        >>> method.predict(method.fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    learning_rate: float = 1e-3
    weight_decay: float = 0.1
    num_steps: int = static(50)

    def _fit(self, support: Support, key: PRNGKeyArray) -> LinearHead:
        pooled = support.features

        def loss(weights: CoPAWeights) -> tuple[Float[Array, ""], None]:
            return weights.loss(pooled, support), None

        identity = jnp.eye(pooled.shape[-1], dtype=pooled.dtype)
        start = CoPAWeights(identity, identity)
        weights, _ = descend(loss, start, adam(self.learning_rate, self.weight_decay), self.num_steps)
        return weights.head(pooled, support)

    def _predict(self, learned: LinearHead, features: Features) -> Float[Array, "Q K"]:
        return learned.logits(POOLED.of(features))
