"""The nearest centroid classifier."""

from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Method
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits
from ifr_jax.core.readouts import POOLED
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support
from ifr_jax.methods.registry import register


@register("ncc")
class NCC(Method):
    """Nearest centroid, the baseline of Li, Liu and Bilen (ICCV 2021). It learns nothing.

        logit_k(x) = 10 cos(x, mean of class k),  on pooled features

    Example:
        >>> import jax.numpy as jnp
        >>> support = Support(jnp.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> NCC().predict(NCC().fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    def _fit(self, support: Support, key: PRNGKeyArray) -> Prototypes:
        return class_means(support.features, support)

    def _predict(self, learned: Prototypes, features: Features) -> Float[Array, "Q K"]:
        return cosine_logits(POOLED.of(features), learned)
