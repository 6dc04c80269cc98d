"""ANIL: MAML with almost no inner loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.adaptation import follow
from ifr_jax.core.dense import Layer, dense, new_layer, projected
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import Features
from ifr_jax.core.prototypes import Span, cross_entropy
from ifr_jax.core.support import EXCLUDED, Support
from ifr_jax.fields import static
from ifr_jax.methods.registry import register


class Head(NamedTuple):
    """A linear classifier, and whether each class has any image."""

    layer: Layer
    present: Bool[Array, " K"]

    @classmethod
    def starting_from(cls, start: Layer, support: Support) -> "Head":
        """Gives each class a column of a learned layer. If the classes are more, the columns repeat."""
        columns = np.arange(support.num_classes) % len(start["bias"])
        return cls(jax.tree.map(lambda x: x[..., columns], start), support.members.any(axis=1))

    def logits(self, vectors: Float[Array, "Q C"]) -> Float[Array, "Q K"]:
        return jnp.where(self.present, dense(self.layer, vectors), EXCLUDED)


def new_head(num_channels: int, num_classes: int) -> Layer:
    """Returns zeros, since an episode numbers its classes at random."""
    return {"kernel": jnp.zeros((num_channels, num_classes)), "bias": jnp.zeros(num_classes)}


@register("anil")
class ANIL(Method):
    """ANIL, `anil`, which takes a few gradient steps on a linear head from a learned start. It needs training.

    It is from [Rapid Learning or Feature Reuse? Towards Understanding the Effectiveness of
    MAML](https://arxiv.org/abs/1909.09157) (Raghu, Raghu, Bengio and Vinyals, ICLR 2020).

        head <- head - learning_rate x the gradient of the support's cross-entropy
        logits(x) = head(f(x))

    Attributes:
        learning_rate: Default: `0.1`.
        num_steps: Default: `5`.
        rank: With 0, f is the pooled features. Otherwise they are projected as for `protonet`. Default: `0`.
        projection: That layer's `kernel` and `bias`. Default: `None`.
        head: The start's `kernel` and `bias`, with a column for each way of training. They repeat if an episode has
            more. Default: `None`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> method = methods.ANIL().initialised(jax.random.key(0), num_channels=2, num_classes=2)
        >>> method.predict(method.fit(Support(np.eye(2), labels=[0, 1], num_classes=2)), np.eye(2)).argmax(1).tolist()
        [0, 1]
    """

    learning_rate: float = 0.1
    num_steps: int = static(5)
    rank: int = static(0)
    projection: Layer | None = None
    head: Layer | None = None

    @property
    def learned_fields(self) -> tuple[str, ...]:
        return ("learning_rate", "head", "projection") if self.rank else ("learning_rate", "head")

    def _random_start(self, key: PRNGKeyArray, num_channels: int, num_classes: int) -> dict[str, Any]:
        projection = new_layer(key, num_channels, self.rank) if self.rank else None
        return {"head": new_head(self.rank or num_channels, num_classes), "projection": projection}

    def _fit(self, support: Support, key: PRNGKeyArray) -> Head:
        assert self.head is not None
        vectors, start = projected(self.projection, support.features), Head.starting_from(self.head, support)
        span, first_logits = Span.of(vectors), start.logits(vectors)

        # A step adds multiples of the support's vectors to the head, so only those multiples [K, N] are kept.
        def gradient(multiples: Float[Array, "K N"]) -> tuple[Float[Array, "K N"], None]:
            logits = first_logits + span.products(multiples).T + multiples.sum(axis=1)
            return jax.grad(cross_entropy)(logits, support).T, None

        multiples, _ = follow(gradient, jnp.zeros_like(first_logits.T), optax.sgd(self.learning_rate), self.num_steps)
        change = {"kernel": span.centres(multiples).T, "bias": multiples.sum(axis=1)}
        return start._replace(layer=optax.tree.add(start.layer, change))

    def _predict(self, learned: Head, features: Features) -> Float[Array, "Q K"]:
        return learned.logits(projected(self.projection, features))
