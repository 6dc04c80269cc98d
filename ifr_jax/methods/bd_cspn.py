"""Prototypes rectified by the unlabelled images."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits, unit
from ifr_jax.core.support import Queries, Support, masked_mean
from ifr_jax.methods.registry import register


@register("bd_cspn")
class BDCSPN(Method):
    """BD-CSPN, `bd_cspn`, which rebuilds each class's prototype with the unlabelled images. It has no settings.

    It is from [Prototype Rectification for Few-Shot Learning](https://arxiv.org/abs/1911.10713) (Liu, Song and Qin,
    ECCV 2020), in the form that EasyFSL gives it.

        logit_k(x) = cos(x, prototype k),  on pooled features at unit length

    The unlabelled images are shifted onto the support's mean, and each joins the class with the nearest mean. A
    prototype is the mean of its class's images of both kinds, each weighted by exp(its cosine to the class's mean).

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(3)[:2], labels=[0, 1], num_classes=2)
        >>> pool = np.eye(3)[:2] + 0.1
        >>> method = methods.BDCSPN()
        >>> state = method.fit(support, unlabelled=Queries(pool))
        >>> method.predict(state, pool).argmax(axis=1).tolist()
        [0, 1]
    """

    @property
    def needs(self) -> Needs:
        return Needs(POOLED, unlabelled=True)

    def _fit(self, support: Support, key: PRNGKeyArray, unlabelled: Queries) -> Prototypes:
        return rectified_prototypes(support, unlabelled)

    def _predict(self, learned: Prototypes, features: Features) -> Float[Array, "Q K"]:
        return cosine_logits(POOLED.of(features), learned, scale=1.0)


def rectified_prototypes(support: Support, unlabelled: Queries) -> Prototypes:
    """Returns BD-CSPN's."""
    labelled, pool = unit(support.features), unit(unlabelled.features)
    means = class_means(labelled, support)
    shifted = pool + masked_mean(labelled, support.mask) - masked_mean(pool, unlabelled.mask)
    own_cosines, pool_cosines = cosine_logits(labelled, means, scale=1.0), cosine_logits(shifted, means, scale=1.0)
    joins = (pool_cosines.argmax(axis=1) == jnp.arange(support.num_classes)[:, None]) & unlabelled.mask
    own_weights, pool_weights = support.members * jnp.exp(own_cosines.T), joins * jnp.exp(pool_cosines.T)
    totals = jnp.where(means.present, own_weights.sum(axis=1) + pool_weights.sum(axis=1), 1)
    return means._replace(vectors=(own_weights @ labelled + pool_weights @ shifted) / totals[:, None])
