"""Soft k-means with a learned share for each class."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import Prototypes, Span, averaging, distance_logits
from ifr_jax.core.support import EXCLUDED, Queries, Support, masked_mean
from ifr_jax.fields import static
from ifr_jax.methods.registry import register

_LEAST_SHARE = 1e-6


class PADDLEState(NamedTuple):
    """The scaling of the channels, and after it each class's centre; and what the classes' shares add to the logits."""

    origin: Float[Array, " C"]
    ranges: Float[Array, " C"]
    centres: Prototypes
    bias: Float[Array, " K"]


@register("paddle")
class PADDLE(Method):
    """PADDLE, `paddle`: soft k-means that also learns each class's share of the unlabelled images.

    It is from [Towards Practical Few-Shot Query Sets: Transductive Minimum Description Length
    Inference](https://arxiv.org/abs/2210.14545) (Martin et al., NeurIPS 2022).

        logit_k(x) = -|x - centre k|^2 / 2 + prior_weight x log(class k's share of the unlabelled images)

    It reads pooled features, and divides each channel by its range over the unlabelled images. Each step labels those
    images by the softmax. It then finds the shares, and the centres as means of all images.

    Attributes:
        prior_weight: The paper's lambda, over the number of unlabelled images. Its authors' 1 is for many classes of
            which few are present, and otherwise lets classes die out that are. Ours was chosen on validation data.
            Default: `0.06`.
        num_steps: How many times the images are labelled. The last time is in `predict`. Default: `100`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(3)[:2], labels=[0, 1], num_classes=2)
        >>> pool = np.eye(3)[:2] + 0.1
        >>> method = methods.PADDLE()
        >>> state = method.fit(support, unlabelled=Queries(pool))
        >>> method.predict(state, pool).argmax(axis=1).tolist()
        [0, 1]
    """

    revision = 2

    prior_weight: float = 0.06
    num_steps: int = static(100)

    @property
    def needs(self) -> Needs:
        return Needs(POOLED, unlabelled=True)

    def _fit(self, support: Support, key: PRNGKeyArray, unlabelled: Queries) -> PADDLEState:
        origin, ranges = masked_mean(support.features, support.mask), _ranges(unlabelled)
        span = Span.of((support.features - origin) / ranges, (unlabelled.features - origin) / ranges)
        members, present = support.members.astype(origin.dtype), support.members.any(axis=1)
        is_pool = jnp.pad(unlabelled.mask, (len(support.labels), 0))
        labels = jnp.pad(members, ((0, 0), (0, len(unlabelled.mask))))

        def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            weights, bias = carry
            logits = jnp.where(present[:, None], span.closeness(weights) / 2 + bias[:, None], EXCLUDED)
            assignments = jax.nn.softmax(logits, axis=0) * is_pool
            shares = assignments.sum(axis=1) / jnp.maximum(is_pool.sum(), 1)
            return averaging(labels + assignments), self.prior_weight * jnp.log(shares + _LEAST_SHARE)

        start = averaging(labels), jnp.zeros(support.num_classes, origin.dtype)
        weights, bias = jax.lax.fori_loop(1, max(1, self.num_steps), step, start)
        return PADDLEState(origin, ranges, Prototypes(span.centres(weights), present), bias)

    def _predict(self, learned: PADDLEState, features: Features) -> Float[Array, "Q K"]:
        scaled = (POOLED.of(features) - learned.origin) / learned.ranges
        return distance_logits(scaled, learned.centres, scale=0.5) + learned.bias


def _ranges(pool: Queries) -> Float[Array, " C"]:
    """Returns each channel's greatest value less its least, or 1 where that is nothing."""
    is_real = pool.mask[:, None]
    ranges = jnp.where(is_real, pool.features, -jnp.inf).max(0) - jnp.where(is_real, pool.features, jnp.inf).min(0)
    return jnp.where(ranges > 0, ranges, 1)
