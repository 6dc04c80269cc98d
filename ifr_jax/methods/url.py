"""URL's pre-classifier alignment."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import adadelta
from ifr_jax.core.linear import LinearHead, fit_linear_head
from ifr_jax.core.method import Method
from ifr_jax.core.readouts import POOLED
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support
from ifr_jax.fields import static
from ifr_jax.methods.registry import register


@register("url")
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

    def _fit(self, support: Support, key: PRNGKeyArray) -> LinearHead:
        pooled = support.features
        identity = jnp.eye(pooled.shape[-1], dtype=pooled.dtype)
        return fit_linear_head(identity, pooled, support, adadelta(self.learning_rate), self.num_steps)

    def _predict(self, learned: LinearHead, features: Features) -> Float[Array, "Q K"]:
        return learned.logits(POOLED.of(features))
