"""URL's pre-classifier alignment."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import LinearHead, adadelta, fit_linear_head
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.support import Support
from ifr_jax.fields import static
from ifr_jax.methods.registry import register


@register("url")
class URL(Method):
    """URL's head, `url`, which learns one matrix for the pooled features.

    It is from [Universal Representation Learning from Multiple Domains for Few-shot
    Classification](https://arxiv.org/abs/2103.13841) (Li, Liu and Bilen, ICCV 2021).

        logit_k(x) = 10 cos(W x, W mean of class k),  on pooled features

    W starts at the identity. Adadelta trains it on the cross-entropy of the support against its own class means.

    Attributes:
        learning_rate: The authors use 1.0 on new domains, and 0.1 on those that the backbone was trained on. Default:
            `1.0`.
        num_steps: The number of Adadelta steps. Default: `40`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> support = Support(np.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> method = methods.URL(learning_rate=0.1)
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
