"""Prototypical Networks."""

from typing import Any

from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.dense import Layer, new_layer, projected
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import Features
from ifr_jax.core.prototypes import Prototypes, class_means, distance_logits
from ifr_jax.core.support import Support
from ifr_jax.fields import static
from ifr_jax.methods.registry import register


@register("protonet")
class ProtoNet(Method):
    """Prototypical Networks, `protonet`. What it learns is the backbone, or a projection of frozen features.

    It is from [Prototypical Networks for Few-shot Learning](https://arxiv.org/abs/1703.05175) (Snell, Swersky and
    Zemel, NeurIPS 2017).

        logit_k(x) = -scale |f(x) - mean of f over class k|^2

    Attributes:
        scale: Default: `1.0`.
        rank: With 0, as in the paper, f is the pooled features. Otherwise they are scaled to a mean square of 1 and
            projected to this many channels, and the method needs training. Default: `0`.
        projection: That layer's `kernel` and `bias`. Default: `None`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> method = methods.ProtoNet()
        >>> method.predict(method.fit(Support(np.eye(2), labels=[0, 1], num_classes=2)), np.eye(2)).argmax(1).tolist()
        [0, 1]
    """

    scale: float = 1.0
    rank: int = static(0)
    projection: Layer | None = None

    @property
    def learned_fields(self) -> tuple[str, ...]:
        return ("scale", "projection") if self.rank else ()

    def _random_start(self, key: PRNGKeyArray, num_channels: int, num_classes: int) -> dict[str, Any]:
        return {"projection": new_layer(key, num_channels, self.rank)} if self.rank else {}

    def _fit(self, support: Support, key: PRNGKeyArray) -> Prototypes:
        return class_means(projected(self.projection, support.features), support)

    def _predict(self, learned: Prototypes, features: Features) -> Float[Array, "Q K"]:
        return distance_logits(projected(self.projection, features), learned, self.scale)
