"""Matching Networks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.dense import Layer, new_layer, projected
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import Features
from ifr_jax.core.prototypes import unit
from ifr_jax.core.support import EXCLUDED, Support
from ifr_jax.fields import static
from ifr_jax.methods.registry import register


class MatchingState(NamedTuple):
    """The support's unit vectors, and whether each is a real one of each class."""

    directions: Float[Array, "N C"]
    members: Bool[Array, "K N"]


@register("matching")
class Matching(Method):
    """Matching Networks, `matching`, in which each query attends to the support's images.

    It is from [Matching Networks for One Shot Learning](https://arxiv.org/abs/1606.04080) (Vinyals et al., NeurIPS
    2016), without the LSTMs of its full context embeddings.

        logit_k(x) = log of the sum, over the images n of class k, of exp(scale cos(f(x), f(x_n)))

    So a class's probability is the attention that its images get.

    Attributes:
        scale: The paper has none, which is 1. Default: `10.0`.
        rank: With 0, f is the pooled features. Otherwise they are projected as for `protonet`, and the method needs
            training. Default: `0`.
        projection: That layer's `kernel` and `bias`. Default: `None`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> method = methods.Matching()
        >>> method.predict(method.fit(Support(np.eye(2), labels=[0, 1], num_classes=2)), np.eye(2)).argmax(1).tolist()
        [0, 1]
    """

    scale: float = 10.0
    rank: int = static(0)
    projection: Layer | None = None

    @property
    def learned_fields(self) -> tuple[str, ...]:
        return ("scale", "projection") if self.rank else ("scale",)

    def _random_start(self, key: PRNGKeyArray, num_channels: int, num_classes: int) -> dict[str, Any]:
        return {"projection": new_layer(key, num_channels, self.rank)} if self.rank else {}

    def _fit(self, support: Support, key: PRNGKeyArray) -> MatchingState:
        return MatchingState(unit(projected(self.projection, support.features)), support.members)

    def _predict(self, learned: MatchingState, features: Features) -> Float[Array, "Q K"]:
        cosines = unit(projected(self.projection, features)) @ learned.directions.T
        by_class = jnp.where(learned.members, self.scale * cosines[:, None], EXCLUDED)
        return jnp.where(learned.members.any(axis=1), jax.nn.logsumexp(by_class, axis=2), EXCLUDED)
