"""FEAT: few-shot embedding adaptation with a transformer."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.dense import Layer, check_width, dense, new_layer, projected
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import Features
from ifr_jax.core.prototypes import Prototypes, class_means, distance_logits
from ifr_jax.core.support import EXCLUDED, Support
from ifr_jax.fields import static
from ifr_jax.methods.registry import register

_NORM_EPSILON = 1e-5


@register("feat")
class FEAT(Method):
    """FEAT, `feat`, in which the class means P attend to each other. It needs training.

    It is from [Few-Shot Learning via Embedding Adaptation with Set-to-Set Functions](https://arxiv.org/abs/1812.03664)
    (Ye, Hu, Zhan and Sha, CVPR 2020).

        P'         = LayerNorm(P + output(softmax(P W_query (P W_key)' / sqrt(C)) P W_value))
        logit_k(x) = -scale |f(x) - P'_k|^2

    Training leaves out the paper's dropout and its contrastive loss, and starts with an `output` of zero.

    Attributes:
        scale: One over the paper's temperature. Default: `0.015625`.
        rank: With 0, as in the paper, f is the pooled features. Otherwise they are projected as for `protonet`.
            Default: `0`.
        projection: That layer's `kernel` and `bias`. Default: `None`.
        attention: The matrices `query`, `key` and `value`; the layer `output`; and the `norm`, with its `scale` and
            `bias`. Default: `None`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> method = methods.FEAT().initialised(jax.random.key(0), num_channels=2, num_classes=2)
        >>> method.predict(method.fit(Support(np.eye(2), labels=[0, 1], num_classes=2)), np.eye(2)).argmax(1).tolist()
        [0, 1]
    """

    scale: float = 1 / 64
    rank: int = static(0)
    projection: Layer | None = None
    attention: dict[str, Any] | None = None

    @property
    def learned_fields(self) -> tuple[str, ...]:
        return ("scale", "attention", "projection") if self.rank else ("scale", "attention")

    def _random_start(self, key: PRNGKeyArray, num_channels: int, num_classes: int) -> dict[str, Any]:
        width, (projection_key, attention_key) = self.rank or num_channels, jax.random.split(key)
        matrices = jax.random.normal(attention_key, (3, width, width)) * width**-0.5
        attention: dict[str, Any] = dict(zip(("query", "key", "value"), matrices, strict=True))
        attention["output"] = {"kernel": jnp.zeros((width, width)), "bias": jnp.zeros(width)}
        attention["norm"] = {"scale": jnp.ones(width), "bias": jnp.zeros(width)}
        projection = new_layer(projection_key, num_channels, width) if self.rank else None
        return {"attention": attention, "projection": projection}

    def _fit(self, support: Support, key: PRNGKeyArray) -> Prototypes:
        assert self.attention is not None
        means, present = class_means(projected(self.projection, support.features), support)
        check_width(self.attention["query"], means)
        queries, keys, values = (means @ self.attention[name] for name in ("query", "key", "value"))
        weights = jax.nn.softmax(jnp.where(present, queries @ keys.T * means.shape[1] ** -0.5, EXCLUDED))
        adapted = means + dense(self.attention["output"], weights @ values)
        standardised = jax.nn.standardize(adapted, variance=adapted.var(axis=1, keepdims=True), epsilon=_NORM_EPSILON)
        return Prototypes(standardised * self.attention["norm"]["scale"] + self.attention["norm"]["bias"], present)

    def _predict(self, learned: Prototypes, features: Features) -> Float[Array, "Q K"]:
        return distance_logits(projected(self.projection, features), learned, self.scale)
