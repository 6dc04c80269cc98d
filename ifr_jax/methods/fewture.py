"""FewTURE: classification by similarities between patch tokens, with a learned weight for each support token."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ifr_jax.core.adaptation import descend
from ifr_jax.core.attention import pool_pairs
from ifr_jax.core.method import Fitted, Method, Needs
from ifr_jax.core.outputs import MAPS, Features
from ifr_jax.core.prototypes import MIN_SQUARED_LENGTH, cross_entropy, unit
from ifr_jax.core.support import EXCLUDED, Support
from ifr_jax.errors import InputError
from ifr_jax.fields import static
from ifr_jax.methods.registry import register
from ifr_jax.runtime.devices import device_policy
from ifr_jax.runtime.kernels import in_blocks

_PENALTY = 100.0  # What a masked pair's similarity loses, as in the authors' code.
_MAX_WINDOW = 2**31 - 1  # Places are 32-bit.
_SHARED_GROUP, _EVERYWHERE = -1, -1  # The group of all lone images, and the place that is near every other.


class FewTUREState(NamedTuple):
    """The support's tokens, their weights v, and which images each class has."""

    tokens: Float[Array, "N P C"]
    weights: Float[Array, "N H W"]
    members: Bool[Array, "K N"]


class NumberedTokens(NamedTuple):
    """Tokens, and for each of them what decides its mask."""

    tokens: Float[Array, "N P C"]
    group: Int[Array, "N P"]
    place: Int[Array, "N P"]


@register("fewture")
class FewTURE(Method):
    """FewTURE's head, `fewture`, which compares images patch by patch, and learns which patches matter.

    It is from [Rethinking Generalization in Few-Shot Classification](https://arxiv.org/abs/2206.07267) (Hiller et al.,
    NeurIPS 2022). A token is one position of the backbone's map.

        logit_k(x) = logsumexp over tokens i of class k, and j of x, of (cos(i, j) + v_i) / tau

    The weights v start at 0, and SGD trains them on the cross-entropy of the support against itself. So that an image
    does not match itself, pairs of its own tokens lose 100 from their similarity in those steps: all pairs if its class
    has another image, and only near ones if not. Since v does not depend on j, the sum over j is taken once, before the
    steps. The time grows with the square of the support's tokens.

    It departs from [the authors' code](https://github.com/mrkshllr/FewTURE) in three ways.

    - Classes may have different shots, and the mask is chosen for each class.
    - The one-shot mask stays within an image. `mask_across_images=True` gives theirs.
    - If no tau was learned it is 0.14, which was chosen on validation data. They use 1 / sqrt(384), or 0.051031.

    Their code has no options for Table A3 of the supplement, so `aggregation` and `similarity` are our reading of it.
    These change only the named operation: the mask stays at 100, and tau still divides the similarity.

    Attributes:
        temperature: tau. 0 stands for `default_temperature`, or after `for_backbone` for the backbone's learned one. To
            learn it with `jax.grad`, start it above 0. Default: `0.0`.
        learning_rate: The rate of plain SGD. Default: `0.1`.
        num_steps: The number of SGD steps (Table A2). With 0, all tokens count alike. Default: `15`.
        mask_window: In a class's only image, tokens are near if their row-major indices differ by less than this.
            Default: `5`.
        mask_across_images: Lets that window run from the end of one such image into the start of the next. The logits
            then depend on the support's order. Default: `False`.
        aggregation: "logsumexp", or "mean" (Table A3a). Default: `"logsumexp"`.
        similarity: "cosine", "euclidean" for the negative distance, or "dot" (Table A3b). Default: `"cosine"`.
        shot_correction: Subtracts log(shots) from each class's logit, since a sum favours classes with more images.
            Default: `False`.
        constant_weights: Lets no gradient through v, as in the authors' meta fine-tuning. No logit changes. Default:
            `False`.
        default_temperature: tau, if none is set or was learned. 0 stands for 1 / sqrt(C). Default: `0.14`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> maps = np.random.default_rng(0).normal(size=(3, 4, 4, 32))
        >>> method = methods.FewTURE()
        >>> state = method.fit(Support(maps, labels=[0, 1, 1], num_classes=2))
        >>> method.predict(state, maps).argmax(axis=1).tolist()
        [0, 1, 1]
        >>> method.token_weights(state).shape
        (3, 4, 4)
    """

    revision = 2

    temperature: float = 0.0
    learning_rate: float = 0.1
    num_steps: int = static(15)
    mask_window: int = static(5, maximum=_MAX_WINDOW)
    mask_across_images: bool = static(False)
    aggregation: str = static("logsumexp", choices=("logsumexp", "mean"))
    similarity: str = static("cosine", choices=("cosine", "euclidean", "dot"))
    shot_correction: bool = static(False)
    constant_weights: bool = static(False)
    default_temperature: float = 0.14

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shot_correction and self.aggregation == "mean":
            raise InputError("A mean favours no class, so there is nothing to correct; turn shot_correction off.")

    @property
    def needs(self) -> Needs:
        return Needs(MAPS)

    def for_backbone(self, backbone: Any) -> "FewTURE":
        learned = getattr(backbone, "temperature", None)
        if not learned:
            return self
        is_unset = self.temperature == 0  # The temperature may be traced, so this cannot be an `if`.
        return self.replace(temperature=self.temperature + is_unset * learned)

    def for_training(self, num_channels: int) -> "FewTURE":
        return self.replace(temperature=self.temperature or self.default_temperature or 1 / math.sqrt(num_channels))

    def backbone_facts(self) -> dict[str, Any]:
        return {"temperature": self.temperature} if self.temperature else {}

    def token_weights(self, state: Fitted) -> Float[Array, "N H W"]:
        """Returns the weights v of what `fit` returned, in the support's order. Padding has 0."""
        return state.learned.weights

    def _fit(self, support: Support, key: PRNGKeyArray) -> FewTUREState:
        maps = support.features
        members = support.members
        start = FewTUREState(self._tokens(maps), jnp.zeros(maps.shape[:3], maps.dtype), members)
        if self.num_steps == 0:
            return start
        pooled = pool_pairs(self._masked_scores, self._pool, self._number_tokens(start, support))

        def loss(weights: Float[Array, "N H W"]) -> tuple[Float[Array, ""], None]:
            logits = self._logits(pooled, start._replace(weights=weights))
            return cross_entropy(logits, support), None

        weights, _ = descend(loss, start.weights, optax.sgd(self.learning_rate), self.num_steps)
        return start._replace(weights=jax.lax.stop_gradient(weights) if self.constant_weights else weights)

    def _predict(self, learned: FewTUREState, features: Features) -> Float[Array, "Q K"]:
        def logits(queries: Float[Array, "B P C"]) -> Float[Array, "B K"]:
            return self._logits(self._pool(self._scores(queries, learned.tokens), 1), learned)

        tokens = self._tokens(MAPS.of(features))
        return in_blocks(logits, tokens, size=max(1, device_policy().query_tokens // tokens.shape[1]))

    def _tokens(self, maps: Float[Array, "N H W C"]) -> Float[Array, "N H*W C"]:
        tokens = jax.lax.collapse(maps, 1, 3)
        if self.similarity != "cosine":
            return tokens
        return unit(tokens)

    def _tau(self, tokens: Float[Array, "N P C"]) -> Float[Array, ""]:
        default = jnp.where(self.default_temperature > 0, self.default_temperature, 1 / math.sqrt(tokens.shape[-1]))
        return jnp.where(self.temperature > 0, self.temperature, default)

    def _scores(self, left: Float[Array, "M p C"], right: Float[Array, "N P C"]) -> Float[Array, "M p N P"]:
        """Returns similarity / tau."""
        rows, columns = (jax.lax.collapse(tokens, 0, 2) for tokens in (left, right))
        if self.similarity == "euclidean":
            squares = jnp.sum(rows**2, axis=1)[:, None] + jnp.sum(columns**2, axis=1) - 2 * rows @ columns.T
            scores = -jnp.sqrt(jnp.maximum(squares, MIN_SQUARED_LENGTH)) / self._tau(left)
        else:
            scores = (rows / self._tau(left)) @ columns.T
        return scores.reshape(*left.shape[:2], *right.shape[:2])

    def _number_tokens(self, learned: FewTUREState, support: Support) -> NumberedTokens:
        """Numbers the tokens so that a pair is masked if it is of one group and its places are within the window."""
        size, positions, _ = learned.tokens.shape
        alone = (learned.members.sum(axis=1)[support.labels] == 1)[:, None]
        image, rank = jnp.arange(size)[:, None], jnp.cumsum(support.mask)[:, None]
        group = jnp.where(alone & self.mask_across_images, _SHARED_GROUP, image)
        place = jnp.where(alone, rank * positions + jnp.arange(positions), _EVERYWHERE)
        return NumberedTokens(learned.tokens, jnp.broadcast_to(group, place.shape), place)

    def _masked_scores(self, left: NumberedTokens, right: NumberedTokens) -> Float[Array, "M P N P"]:
        group, place = left.group[:, :, None, None], left.place[:, :, None, None]
        is_near = (place == _EVERYWHERE) | (jnp.abs(place - right.place) < self.mask_window)
        masked = (group == right.group) & is_near
        return self._scores(left.tokens, right.tokens) - jnp.where(masked, _PENALTY / self._tau(left.tokens), 0)

    def _pool(self, scores: Float[Array, "M ..."], axis: int) -> Float[Array, "M ..."]:
        return scores.mean(axis) if self.aggregation == "mean" else jax.nn.logsumexp(scores, axis)

    def _logits(self, pooled: Float[Array, "M N P"], learned: FewTUREState) -> Float[Array, "M K"]:
        """Returns the logits of M images, from their pooled scores with each support token."""
        tokens, weights, members = learned
        by_image = self._pool(pooled + jax.lax.collapse(weights, 1, 3) / self._tau(tokens), 2)[:, None]
        present = members.any(axis=1)
        shots = jnp.maximum(members.sum(axis=1, dtype=pooled.dtype), 1)
        if self.aggregation == "mean":
            logits = jnp.where(members, by_image, 0).sum(axis=2) / shots
        else:
            # An absent class takes every image, because a sum over none has no finite gradient.
            logits = jax.nn.logsumexp(jnp.where(members | ~present[:, None], by_image, -jnp.inf), axis=2)
        if self.shot_correction:
            logits -= jnp.log(shots)
        return jnp.where(present, logits, EXCLUDED)
