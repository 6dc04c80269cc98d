"""Transductive information maximisation, with Shannon's entropies or with Tsallis's."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import adam, descend
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import (
    Prototypes,
    class_means,
    inverse_length,
    unit,
)
from ifr_jax.core.support import EXCLUDED, Queries, Support
from ifr_jax.fields import static
from ifr_jax.methods.registry import register

_LOG_FLOOR = 1e-12
_SHOTS, _ALPHAS = (2, 5), (2.0, 5.0, 7.0)  # The authors' choices below, between and from those shots.
_LEAST_SHARE = 1e-30


@register("tim")
class TIM(Method):
    """TIM, `tim`, which trains the prototypes to give confident labels and classes of equal size.

    It is from [Transductive Information Maximization for Few-Shot Learning](https://arxiv.org/abs/2008.11297) (Boudiaf
    et al., NeurIPS 2020), in the form that EasyFSL gives it.

        logit_k(x) = temperature x cos(x, w_k),  on pooled features at unit length

    Each w_k starts at its class's mean. With p the softmax for an unlabelled image, and H the entropy, Adam descends

        the support's cross-entropy + conditional_weight x mean H(p) - marginal_weight x H(mean p)

    Attributes:
        learning_rate: Adam's rate. Default: `0.001`.
        temperature: Multiplies the cosines. Default: `10.0`.
        conditional_weight: The weight of the term that asks for confident labels. Default: `0.5`.
        marginal_weight: The weight of the term that expects the classes to be equally common. Default: `1.0`.
        num_steps: The number of Adam steps. Default: `50`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(3)[:2], labels=[0, 1], num_classes=2)
        >>> pool = np.eye(3)[:2] + 0.1
        >>> method = methods.TIM()
        >>> state = method.fit(support, unlabelled=Queries(pool))
        >>> method.predict(state, pool).argmax(axis=1).tolist()
        [0, 1]
    """

    learning_rate: float = 1e-3
    temperature: float = 10.0
    conditional_weight: float = 0.5
    marginal_weight: float = 1.0
    num_steps: int = static(50)

    @property
    def needs(self) -> Needs:
        return Needs(POOLED, unlabelled=True)

    def _fit(self, support: Support, key: PRNGKeyArray, unlabelled: Queries) -> Prototypes:
        vectors = unit(jnp.vstack([support.features, unlabelled.features]))
        means, num_labelled = class_means(vectors[: len(support.labels)], support), len(support.labels)
        shares = unlabelled.mask / jnp.maximum(unlabelled.mask.sum(dtype=vectors.dtype), 1)

        def loss(weights: Float[Array, "K C"]) -> tuple[Float[Array, ""], None]:
            logits = jnp.where(means.present[:, None], self._scores(weights, vectors), EXCLUDED)
            logs = jax.nn.log_softmax(logits, axis=0)
            misfit = -jnp.sum(logs[:, :num_labelled], where=support.members) / support.mask.sum()
            conditional, marginal = self._entropies(logs[:, num_labelled:], shares, support)
            return misfit + self.conditional_weight * conditional - self.marginal_weight * marginal, None

        weights, _ = descend(loss, means.vectors, adam(self.learning_rate), self.num_steps)
        return means._replace(vectors=weights)

    def _predict(self, learned: Prototypes, features: Features) -> Float[Array, "Q K"]:
        return jnp.where(learned.present, self._scores(learned.vectors, unit(POOLED.of(features))).T, EXCLUDED)

    def _scores(self, weights: Float[Array, "K C"], vectors: Float[Array, "M C"]) -> Float[Array, "K M"]:
        """Returns the logits with classes first, since a processor is quicker along the longer axis."""
        return self.temperature * inverse_length(weights) * (weights @ vectors.T)

    def _entropies(
        self, logs: Float[Array, "K Q"], shares: Float[Array, " Q"], support: Support
    ) -> tuple[Array, Array]:
        """Returns mean H(p) and H(mean p), given log p and each image's share of a mean."""
        probabilities = jnp.exp(logs)
        marginal = jnp.sum(probabilities * shares, axis=1)
        return -jnp.sum(probabilities * logs * shares), -jnp.sum(marginal * jnp.log(marginal + _LOG_FLOOR))


@register("alpha_tim")
class AlphaTIM(TIM):
    """Alpha-TIM, `alpha_tim`: `TIM` with entropies that press less for classes of equal size.

    It is from [Realistic Evaluation of Transductive Few-Shot Learning](https://arxiv.org/abs/2204.11181) (Veilleux et
    al., NeurIPS 2021).

        logit_k(x) = -temperature x |x - w_k|^2 / 2,  on pooled features at unit length

    It descends `TIM`'s loss with Tsallis's entropy, `H(p) = (1 - sum of p^alpha) / (alpha - 1)`.

    Attributes:
        learning_rate: Adam's rate. Default: `0.0001`.
        temperature: Multiplies the logits. Default: `15.0`.
        conditional_weight: As in `TIM`. Default: `1.0`.
        marginal_weight: As in `TIM`. Default: `1.0`.
        num_steps: The number of Adam steps. Default: `1000`.
        alpha: 0 stands for the authors' choice by the mean shots: 2 at one, 7 from five on, and 5 between. At 1 the
            entropy is Shannon's. Default: `0.0`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(3)[:2], labels=[0, 1], num_classes=2)
        >>> pool = np.eye(3)[:2] + 0.1
        >>> method = methods.AlphaTIM()
        >>> state = method.fit(support, unlabelled=Queries(pool))
        >>> method.predict(state, pool).argmax(axis=1).tolist()
        [0, 1]
    """

    learning_rate: float = 1e-4
    temperature: float = 15.0
    conditional_weight: float = 1.0
    num_steps: int = static(1000)
    alpha: float = 0.0

    def _scores(self, weights: Float[Array, "K C"], vectors: Float[Array, "M C"]) -> Float[Array, "K M"]:
        return self.temperature * (weights @ vectors.T - (jnp.sum(weights**2, axis=1, keepdims=True) + 1) / 2)

    def _entropies(
        self, logs: Float[Array, "K Q"], shares: Float[Array, " Q"], support: Support
    ) -> tuple[Array, Array]:
        shots = support.mask.sum() / support.members.any(axis=1).sum()
        usual = jnp.array(_ALPHAS, logs.dtype)[jnp.digitize(shots, jnp.array(_SHOTS))]
        alpha = jnp.where(self.alpha > 0, self.alpha, usual)
        marginal = jnp.sum(jnp.exp(logs) * shares, axis=1)
        return jnp.sum(_tsallis(logs, alpha) * shares), _tsallis(jnp.log(marginal + _LEAST_SHARE), alpha)


def _tsallis(logs: Float[Array, " K *images"], alpha: Float[Array, ""]) -> Float[Array, " *images"]:
    """Returns the entropy of exp(logs), which at an alpha of 1 is the formula's limit."""
    is_shannon, powers = alpha == 1, jnp.exp(alpha * logs)
    tsallis = (1 - powers.sum(axis=0)) / jnp.where(is_shannon, 1, alpha - 1)
    return jnp.where(is_shannon, -jnp.sum(powers * logs, axis=0), tsallis)
