"""The nearest centroid classifier."""

import jax

from ifr_jax.core.method import Method
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.support import Support


class NCC(Method):
    """Nearest centroid, the baseline of Li, Liu and Bilen (ICCV 2021). It learns nothing.

        logit_k(x) = 10 cos(x, mean of class k),  on pooled features

    Example:
        >>> support = Support(jax.numpy.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> NCC().predict(NCC().fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    def _fit(self, support: Support, key: jax.Array) -> Prototypes:
        return class_means(support.features, support)

    def _predict(self, learned: Prototypes, features: Features) -> jax.Array:
        return cosine_logits(Representation.POOLED.of(features), learned)
