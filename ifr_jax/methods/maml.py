"""Model-agnostic meta-learning, and Meta-SGD."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import follow
from ifr_jax.core.dense import Layer
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import IMAGES, Features
from ifr_jax.core.prototypes import cross_entropy
from ifr_jax.core.support import Support
from ifr_jax.core.tuning import Weights, backbone_of, embed_in_blocks, weights_in, with_weights
from ifr_jax.errors import InputError
from ifr_jax.fields import static, weights
from ifr_jax.methods.anil import Head, new_head
from ifr_jax.methods.registry import register


class MAMLState(NamedTuple):
    """The adapted parameters of the backbone, and the adapted head."""

    weights: Weights
    head: Head


@register("maml")
class MAML(Method):
    """MAML, `maml`, which takes a few gradient steps on the backbone and a linear head. It needs training.

    It is from [Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks](https://arxiv.org/abs/1703.03400)
    (Finn, Abbeel and Levine, ICML 2017). The start that it learns is the backbone itself, and `head`.

        parameters <- parameters - learning_rate x the gradient of the support's cross-entropy
        logits(x) = head(f(x))

    Batch norms keep their statistics. The paper uses those of the queries, so that one query affects another.

    Attributes:
        learning_rate: Default: `0.01`.
        num_steps: Default: `5`.
        first_order: Whether training takes each step's gradient for a constant, which is quicker. Default: `False`.
        learns_rates: Whether each parameter has a learned rate of its own, as in
            [Meta-SGD](https://arxiv.org/abs/1707.09835) (Li et al., 2017). Default: `False`.
        head: The start of the head, as for `anil`. Default: `None`.
        rates: Those rates, of any sign, as multiples of `learning_rate`, for the `backbone` and the `head`. Default:
            `None`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from ifr_jax import Support, load_backbone, methods
        >>> images = np.random.default_rng(0).normal(size=(2, 32, 32, 3))
        >>> method = methods.MAML(num_steps=1).for_backbone(load_backbone()).initialised(jax.random.key(0), 512, 2)
        >>> method.predict(method.fit(Support(images, labels=[0, 1], num_classes=2)), images).shape
        (2, 2)
    """

    learning_rate: float = 0.01
    num_steps: int = static(5)
    first_order: bool = static(False)
    learns_rates: bool = static(False)
    head: Layer | None = None
    rates: dict[str, Any] | None = None
    backbone: Any = weights()

    @property
    def needs(self) -> Needs:
        return Needs(IMAGES)

    @property
    def learned_fields(self) -> tuple[str, ...]:
        return ("head", "rates") if self.learns_rates else ("head",)

    def for_backbone(self, backbone: Any) -> "MAML":
        if self.rates is not None:
            shapes = jax.tree.map(jnp.shape, weights_in({(): backbone}))
            if jax.tree.map(jnp.shape, self.rates["backbone"]) != shapes:
                raise InputError("The rates of this MAML are for another network; use the backbone that it trained.")
        return self.replace(backbone=backbone)

    def _random_start(self, key: PRNGKeyArray, num_channels: int, num_classes: int) -> dict[str, Any]:
        head = new_head(num_channels, num_classes)
        if not self.learns_rates:
            return {"head": head}
        parameters = {"backbone": weights_in({(): backbone_of(self)}), "head": head}
        return {"head": head, "rates": optax.tree.ones_like(parameters)}

    def _fit(self, support: Support, key: PRNGKeyArray) -> MAMLState:
        assert self.head is not None
        head, present = Head.starting_from(self.head, support)
        start = weights_in({(): backbone_of(self)}), head

        def loss(parameters: tuple[Weights, Layer]) -> Float[Array, ""]:
            weights, head = parameters
            return cross_entropy(self._predict(MAMLState(weights, Head(head, present)), support.features), support)

        def gradient(parameters: tuple[Weights, Layer]) -> tuple[Any, None]:
            gradients = jax.grad(loss)(parameters)
            if self.first_order:
                gradients = jax.lax.stop_gradient(gradients)
            if self.rates is not None:
                rates = self.rates["backbone"], Head.starting_from(self.rates["head"], support).layer
                gradients = optax.tree.mul(rates, gradients)
            return gradients, None

        (weights, head), _ = follow(gradient, start, optax.sgd(self.learning_rate), self.num_steps)
        return MAMLState(weights, Head(head, present))

    def _predict(self, learned: MAMLState, features: Features) -> Float[Array, "Q K"]:
        images = IMAGES.of(features)
        network = with_weights(self.backbone, learned.weights).for_tuning(images.shape[1])
        return learned.head.logits(embed_in_blocks(network, images))
