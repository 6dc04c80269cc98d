"""URL's pre-classifier alignment."""

import jax
import jax.numpy as jnp

from ifr_jax.core.adaptation import adadelta
from ifr_jax.core.errors import check_integer
from ifr_jax.core.linear import LinearHead, fit_linear_head
from ifr_jax.core.method import Method, static
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.support import Support


class URL(Method):
    """The head of "Universal Representation Learning from Multiple Domains" (Li, Liu and Bilen, ICCV 2021).

        logit_k(x) = 10 cos(W x, W mean of class k),  on pooled features

    W starts at the identity and is trained by Adadelta on the support's cross-entropy.

    Attributes:
        learning_rate: The authors use 1.0 on new domains, and 0.1 on those the backbone was trained on.
        num_steps: Adadelta steps, each on the whole support.

    Example:
        >>> support = Support(jnp.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> method = URL(learning_rate=0.1)
        >>> method.predict(method.fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    learning_rate: float = 1.0
    num_steps: int = static(40)

    def __post_init__(self) -> None:
        check_integer("num_steps", self.num_steps, minimum=0)

    def _fit(self, support: Support, key: jax.Array) -> LinearHead:
        pooled = support.features
        identity = jnp.eye(pooled.shape[-1], dtype=pooled.dtype)
        return fit_linear_head(identity, pooled, support, adadelta(self.learning_rate), self.num_steps)

    def _predict(self, learned: LinearHead, features: Features) -> jax.Array:
        return learned.logits(Representation.POOLED.of(features))
