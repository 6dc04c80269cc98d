"""The nearest centroid classifier."""

from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits
from ifr_jax.core.support import Support
from ifr_jax.methods.registry import register


@register("ncc")
class NCC(Method):
    """The nearest centroid classifier, `ncc`. It learns nothing, and has no settings.

    It is the baseline of [Universal Representation Learning from Multiple Domains for Few-shot
    Classification](https://arxiv.org/abs/2103.13841) (Li, Liu and Bilen, ICCV 2021).

        logit_k(x) = 10 cos(x, mean of class k),  on pooled features

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> support = Support(np.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> method = methods.NCC()
        >>> method.predict(method.fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    def _fit(self, support: Support, key: PRNGKeyArray) -> Prototypes:
        return class_means(support.features, support)

    def _predict(self, learned: Prototypes, features: Features) -> Float[Array, "Q K"]:
        return cosine_logits(POOLED.of(features), learned)
