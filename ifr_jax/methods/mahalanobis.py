"""Simple CNAPs' head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import Prototypes, class_means, distance_logits
from ifr_jax.core.support import Support, masked_mean
from ifr_jax.methods.registry import register
from ifr_jax.runtime.precision import full_precision


class MahalanobisState(NamedTuple):
    """The class means less the support's, and class k's inverse covariance as I - basis' corrections[k] basis."""

    mean: Float[Array, " C"]
    prototypes: Prototypes
    basis: Float[Array, "R C"]
    corrections: Float[Array, "K R R"]


@register("mahalanobis")
class Mahalanobis(Method):
    """The head of Simple CNAPs, `mahalanobis`, which allows for how each class varies. It has no settings.

    It is from [Improved Few-Shot Visual Classification](https://arxiv.org/abs/1912.03432) (Bateni et al., CVPR 2020).

        S_k = r cov(class k) + (1 - r) cov(support) + I,  with r = n / (n + 1) for a class of n images
        logit_k(x) = -(x - mean of class k)' S_k^-1 (x - mean of class k),  on pooled features

    A class of one image has no covariance of its own, as in the paper. The authors' code fills that matrix with the
    variance over the image's channels. The fit always runs at full precision.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> support = Support(np.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> method = methods.Mahalanobis()
        >>> method.predict(method.fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    @full_precision()  # The solve would amplify rounding.
    def _fit(self, support: Support, key: PRNGKeyArray) -> MahalanobisState:
        mean = masked_mean(support.features, support.mask)
        centred = support.features - mean
        # Centred vectors are coordinates @ basis. By Woodbury's identity, only the smaller side need be inverted.
        identity = jnp.eye(min(centred.shape), dtype=centred.dtype)
        coordinates, basis = (identity, centred) if len(centred) < centred.shape[1] else (centred, identity)
        gram, task = basis @ basis.T, _covariance(coordinates, support.mask)

        def correction(members: Bool[Array, " N"]) -> Float[Array, "R R"]:
            shots = members.sum(dtype=centred.dtype)
            blend = (shots * _covariance(coordinates, members) + task) / (shots + 1)
            return jnp.linalg.solve(identity + blend @ gram, blend)

        return MahalanobisState(mean, class_means(centred, support), basis, jax.lax.map(correction, support.members))

    def _predict(self, learned: MahalanobisState, features: Features) -> Float[Array, "Q K"]:
        centred = POOLED.of(features) - learned.mean
        offsets = centred @ learned.basis.T - (learned.prototypes.vectors @ learned.basis.T)[:, None]
        explained = jnp.sum(offsets @ learned.corrections * offsets, axis=2)
        return distance_logits(centred, learned.prototypes) + explained.T


def _covariance(rows: Float[Array, "N R"], mask: Bool[Array, " N"]) -> Float[Array, "R R"]:
    deviations = (rows - masked_mean(rows, mask)) * mask[:, None]
    return deviations.T @ deviations / jnp.maximum(mask.sum() - 1, 1)
