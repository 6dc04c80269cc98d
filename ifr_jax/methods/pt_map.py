"""A power transform, and classes of equal size."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import Prototypes, Span, averaging, distance_logits, unit
from ifr_jax.core.support import EXCLUDED, Queries, Support, masked_mean
from ifr_jax.fields import static
from ifr_jax.methods.registry import register

_LEAST_VALUE, _LEAST_SIZE = 1e-6, 1e-18
_MAX_SINKHORN_STEPS = 1000
_STOPPING_POWER = 0.75  # Of the rounding error. Sinkhorn's steps end when no class's size is further off, in its log.


class PTMAPState(NamedTuple):
    """The origin of new images, the centres from there, and the biases with which the pool fills them equally."""

    origin: Float[Array, " C"]
    centres: Prototypes
    bias: Float[Array, " K"]


@register("pt_map")
class PTMAP(Method):
    """PT-MAP, `pt_map`, which shares the unlabelled images equally among the classes.

    It is from [Leveraging the Feature Distribution in Transfer-based Few-Shot
    Learning](https://arxiv.org/abs/2006.03806) (Hu, Gripon and Pateux, 2021).

        g(x) = unit((max(x, 0) + 1e-6) ^ power);   f(x) = unit(g(x) - the mean of g)
        logit_k(x) = -sharpness x |f(x) - centre k|^2 + b_k

    It reads pooled features. The support is centred on its own mean, and other images on that of the unlabelled ones.
    Sinkhorn's algorithm finds the b that makes the classes equal, so the method errs whenever they are not. Each step
    moves the centres towards the means of all images. It was made for features that are nowhere negative, and drops the
    negative half of a ViT's.

    Attributes:
        learning_rate: The share of the way that a centre moves in a step. Default: `0.3`.
        sharpness: The paper's lambda. Default: `10.0`.
        power: The power to which each feature is raised. Default: `0.5`.
        num_steps: How many times the centres move. Default: `30`.
        preprocessing: "paper", or "easyfsl" for EasyFSL's f(x) = (max(unit(x), 0) + 1e-6) ^ power. Default: `"paper"`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(3)[:2], labels=[0, 1], num_classes=2)
        >>> pool = np.eye(3)[:2] + 0.1
        >>> method = methods.PTMAP()
        >>> state = method.fit(support, unlabelled=Queries(pool))
        >>> method.predict(state, pool).argmax(axis=1).tolist()
        [0, 1]
    """

    revision = 2

    learning_rate: float = 0.3
    sharpness: float = 10.0
    power: float = 0.5
    num_steps: int = static(30)
    preprocessing: str = static("paper", choices=("paper", "easyfsl"))

    @property
    def needs(self) -> Needs:
        return Needs(POOLED, unlabelled=True)

    def _fit(self, support: Support, key: PRNGKeyArray, unlabelled: Queries) -> PTMAPState:
        labelled, pool = self._transform(support.features), self._transform(unlabelled.features)
        origin = support_mean = masked_mean(labelled, support.mask)
        if self.preprocessing == "paper":  # A lone image less its own mean would be nothing.
            origin = jnp.where(unlabelled.mask.sum() > 1, masked_mean(pool, unlabelled.mask), support_mean)
        span = Span.of(self._centred(labelled, support_mean), self._centred(pool, origin))
        members, present = support.members.astype(span.vectors.dtype), support.members.any(axis=1)
        num_labelled, pool_size = len(support.labels), unlabelled.mask.sum()
        # EasyFSL gives each class a whole number of images, so together they may weigh a little less than the pool.
        pool_weight = (pool_size - pool_size % present.sum()).astype(members.dtype) / jnp.maximum(pool_size, 1)

        def means(assignments: Float[Array, "K Q"]) -> Float[Array, "K M"]:
            return averaging(jnp.hstack([members, pool_weight * assignments * unlabelled.mask]))

        def logits(weights: Float[Array, "K M"]) -> Float[Array, "K Q"]:
            return jnp.where(present[:, None], self.sharpness * span.closeness(weights)[:, num_labelled:], EXCLUDED)

        def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            weights, bias = carry
            assignments = jax.nn.softmax(logits(weights) + bias[:, None], axis=0)
            weights += self.learning_rate * (means(assignments) - weights)
            return weights, _balance(logits(weights), present, unlabelled.mask, bias)

        weights = means(jnp.zeros((support.num_classes, len(unlabelled.mask)), members.dtype))
        bias = _balance(logits(weights), present, unlabelled.mask, jnp.zeros(support.num_classes, members.dtype))
        weights, bias = jax.lax.fori_loop(0, self.num_steps, step, (weights, bias))
        return PTMAPState(origin, Prototypes(span.centres(weights), present), bias)

    def _predict(self, learned: PTMAPState, features: Features) -> Float[Array, "Q K"]:
        vectors = self._centred(self._transform(POOLED.of(features)), learned.origin)
        return distance_logits(vectors, learned.centres, self.sharpness) + learned.bias

    def _transform(self, vectors: Float[Array, "N C"]) -> Float[Array, "N C"]:
        if self.preprocessing == "easyfsl":
            return (jax.nn.relu(unit(vectors)) + _LEAST_VALUE) ** self.power
        return unit((jax.nn.relu(vectors) + _LEAST_VALUE) ** self.power)

    def _centred(self, vectors: Float[Array, "N C"], origin: Float[Array, " C"]) -> Float[Array, "N C"]:
        """EasyFSL does not centre, but a shift of all vectors changes no distance, and spares rounding."""
        return vectors - origin if self.preprocessing == "easyfsl" else unit(vectors - origin)


def _balance(
    logits: Float[Array, "K Q"], present: Bool[Array, " K"], mask: Bool[Array, " Q"], start: Float[Array, " K"]
) -> Float[Array, " K"]:
    """Returns the biases with which every class gets an equal share of the softmax, differentiated implicitly."""
    tolerance = float(jnp.finfo(logits.dtype).eps) ** _STOPPING_POWER
    fair_size = jnp.maximum(mask.sum(dtype=logits.dtype), 1) / present.sum()

    def excess(bias: Float[Array, " K"]) -> Float[Array, " K"]:
        sizes = jnp.sum(jax.nn.softmax(logits + bias[:, None], axis=0) * mask, axis=1)
        return jnp.log(jnp.where(present & mask.any(), (sizes + _LEAST_SIZE) / fair_size, 1))

    def sinkhorn(excess: Callable[[Array], Array], bias: Array) -> Array:
        def is_unequal(carry: tuple[Array, Array, Array]) -> Array:
            _, error, count = carry
            return (jnp.abs(error).max() > tolerance) & (count < _MAX_SINKHORN_STEPS)

        def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            bias, error, count = carry
            return bias - error, excess(bias - error), count + 1

        return jax.lax.while_loop(is_unequal, step, (bias, excess(bias), jnp.array(0)))[0]

    def solve_linear(linear: Callable[[Array], Array], target: Array) -> Array:
        return jnp.linalg.pinv(jax.jacobian(linear)(start), rtol=tolerance**0.5) @ target

    bias = jax.lax.custom_root(excess, start, sinkhorn, solve_linear)
    return jnp.where(present, bias - masked_mean(bias, present), 0)  # Only the differences count.
