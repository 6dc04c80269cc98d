"""FewTURE: classification by similarities between patch tokens, with a learned weight for each support token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ifr_jax.core.adaptation import descend
from ifr_jax.core.errors import InputError, check_choice, check_integer
from ifr_jax.core.masking import EXCLUDED, masked_mean
from ifr_jax.core.method import Fitted, Method, Needs, static
from ifr_jax.core.prototypes import unit
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.support import Support
from ifr_jax.core.tiles import in_blocks, pool_pairs

_PENALTY = 100.0  # What a masked pair's similarity loses, as in the authors' code.
_QUERY_TOKENS = 1024  # Scored at a time.


class _Learned(NamedTuple):
    """The support's tokens [N, P, C], their weights [N, H, W], and which images each class has [K, N]."""

    tokens: jax.Array
    weights: jax.Array
    members: jax.Array


class _Placed(NamedTuple):
    """Tokens [N, P, C], and for each [N, P] what decides its mask."""

    tokens: jax.Array
    group: jax.Array
    place: jax.Array


class FewTURE(Method):
    """The head of "Rethinking Generalization in Few-Shot Classification" (Hiller et al., NeurIPS 2022).

        logit_k(x) = logsumexp over tokens i of class k, and j of x, of (cos(i, j) + v_i) / tau

    The weights v start at 0, and SGD trains them on the cross-entropy of the support against itself. So that an
    image does not match itself, its own tokens are masked: all of them if its class has another image, and only
    near ones if not. v does not depend on j, so the sum over j is taken once, before the steps.

    Attributes:
        temperature: tau. 0 stands for 1 / sqrt(C), or after `for_backbone` for the backbone's learned one.
        learning_rate: Of plain SGD.
        num_steps: SGD steps, each on the whole support (Table A2).
        mask_window: In a class's only image, tokens are near if their row-major indices differ by less than this.
        mask_across_images: Lets that window run from the end of one such image into the start of the next, as in
            the authors' code. The logits then depend on the support's order.
        aggregation: "logsumexp", or "mean" (Table A3a).
        similarity: "cosine", "euclidean" for the negative distance, or "dot" (Table A3b).
        shot_correction: Subtracts log(shots) from each class's logit, since a sum favours classes with more images.
        constant_weights: Lets no gradient through v, as in the authors' meta fine-tuning. No logit changes.

    Example:
        >>> maps = jax.random.normal(jax.random.key(0), (3, 4, 4, 32))
        >>> method = FewTURE()
        >>> state = method.fit(Support(maps, labels=[0, 1, 1], num_classes=2))
        >>> method.predict(state, maps).argmax(axis=1).tolist()
        [0, 1, 1]
        >>> method.token_weights(state).shape
        (3, 4, 4)
    """

    temperature: float = 0.0
    learning_rate: float = 0.1
    num_steps: int = static(15)
    mask_window: int = static(5)
    mask_across_images: bool = static(False)
    aggregation: str = static("logsumexp")
    similarity: str = static("cosine")
    shot_correction: bool = static(False)
    constant_weights: bool = static(False)

    def __post_init__(self) -> None:
        check_integer("num_steps", self.num_steps, minimum=0)
        check_integer("mask_window", self.mask_window, minimum=0, maximum=2**31 - 1)
        check_choice("aggregation", self.aggregation, ("logsumexp", "mean"))
        check_choice("similarity", self.similarity, ("cosine", "euclidean", "dot"))
        for name in ("mask_across_images", "shot_correction", "constant_weights"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.shot_correction and self.aggregation == "mean":
            raise InputError("A mean favours no class, so there is nothing to correct; turn shot_correction off.")

    @property
    def needs(self) -> Needs:
        return Needs(Representation.MAPS)

    def for_backbone(self, backbone: object) -> "FewTURE":
        learned = getattr(backbone, "temperature", None)
        return self.replace(temperature=self.temperature + (self.temperature == 0) * learned) if learned else self

    def token_weights(self, state: Fitted) -> jax.Array:
        """Returns the weights v [N, H, W] of what `fit` returned, in the support's order. Padding has 0."""
        return state.learned.weights

    def _fit(self, support: Support, key: jax.Array) -> _Learned:
        maps = support.features
        members = support.members
        start = _Learned(self._tokens(maps), jnp.zeros(maps.shape[:3], maps.dtype), members)
        if self.num_steps == 0:
            return start
        pooled = pool_pairs(self._masked_scores, self._pool, self._placed(start, support))
        targets = members.T.astype(maps.dtype)

        def loss(weights: jax.Array) -> tuple[jax.Array, None]:
            logits = self._logits(pooled, start._replace(weights=weights))
            return masked_mean(optax.softmax_cross_entropy(logits, targets), support.mask), None

        weights, _ = descend(loss, start.weights, optax.sgd(self.learning_rate), self.num_steps)
        return start._replace(weights=jax.lax.stop_gradient(weights) if self.constant_weights else weights)

    def _predict(self, learned: _Learned, features: Features) -> jax.Array:
        def logits(queries: jax.Array) -> jax.Array:
            return self._logits(self._pool(self._scores(queries, learned.tokens), 1), learned)

        tokens = self._tokens(Representation.MAPS.of(features))
        return in_blocks(logits, tokens, size=max(1, _QUERY_TOKENS // tokens.shape[1]))

    def _tokens(self, maps: jax.Array) -> jax.Array:
        tokens = jax.lax.collapse(maps, 1, 3)
        if self.similarity != "cosine":
            return tokens
        return unit(tokens)

    def _tau(self, tokens: jax.Array) -> jax.Array:
        return jnp.where(self.temperature > 0, self.temperature, tokens.shape[-1] ** -0.5)

    def _scores(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """Returns similarity / tau, as [M, P', N, P], for tokens [M, P', C] and [N, P, C]."""
        rows, columns = (jax.lax.collapse(tokens, 0, 2) for tokens in (left, right))
        if self.similarity == "euclidean":
            squares = jnp.sum(rows**2, axis=1)[:, None] + jnp.sum(columns**2, axis=1) - 2 * rows @ columns.T
            scores = -jnp.sqrt(jnp.maximum(squares, 1e-24)) / self._tau(left)
        else:
            scores = (rows / self._tau(left)) @ columns.T
        return scores.reshape(*left.shape[:2], *right.shape[:2])

    def _placed(self, learned: _Learned, support: Support) -> _Placed:
        """Numbers the tokens so that a pair is masked if it is of one group and its places are within the window."""
        size, positions, _ = learned.tokens.shape
        alone = (learned.members.sum(axis=1)[support.labels] == 1)[:, None]
        image, rank = jnp.arange(size)[:, None], jnp.cumsum(support.mask)[:, None]
        group = jnp.where(alone & self.mask_across_images, -1, image)
        place = jnp.where(alone, rank * positions + jnp.arange(positions), -1)
        return _Placed(learned.tokens, jnp.broadcast_to(group, place.shape), place)

    def _masked_scores(self, left: _Placed, right: _Placed) -> jax.Array:
        group, place = left.group[:, :, None, None], left.place[:, :, None, None]
        masked = (group == right.group) & ((place < 0) | (jnp.abs(place - right.place) < self.mask_window))
        return self._scores(left.tokens, right.tokens) - jnp.where(masked, _PENALTY / self._tau(left.tokens), 0)

    def _pool(self, scores: jax.Array, axis: int) -> jax.Array:
        return scores.mean(axis) if self.aggregation == "mean" else jax.nn.logsumexp(scores, axis)

    def _logits(self, pooled: jax.Array, learned: _Learned) -> jax.Array:
        """Returns the logits [M, K] of M images, from their pooled scores [M, N, P] with each support token."""
        tokens, weights, members = learned
        by_image = self._pool(pooled + jax.lax.collapse(weights, 1, 3) / self._tau(tokens), 2)[:, None]
        present = members.any(axis=1)
        shots = jnp.maximum(members.sum(axis=1, dtype=pooled.dtype), 1)
        if self.aggregation == "mean":
            logits = jnp.where(members, by_image, 0).sum(axis=2) / shots
        else:
            # An absent class takes every image, because a sum over none has no finite gradient.
            logits = jax.nn.logsumexp(jnp.where(members | ~present[:, None], by_image, -jnp.inf), axis=2)
        return jnp.where(present, logits - jnp.log(shots) if self.shot_correction else logits, EXCLUDED)
