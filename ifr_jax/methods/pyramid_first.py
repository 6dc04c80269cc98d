"""Pyramid's recipe 1, with which older classifiers and results were made. Its values must never change.

With z, m_k and S as in `Pyramid`, and v the variance of z within classes,

    logit_k(x) = 10 c_k z S^-1 m_k / sqrt(m_k S^-1 m_k),    S = I + (the within-class scatter) / (ridge u^3),

where u = max(v, 0.64) and c_k^2 = 1 + v / (1 - v) / (the shots of class k). The groups' weights start from one of two
priors. Adam moves them so that each support image is nearest to the mean of the others of its class.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ifr_jax.core.adaptation import descend
from ifr_jax.core.masking import EXCLUDED
from ifr_jax.core.prototypes import averaging
from ifr_jax.core.shapes import Scalar
from ifr_jax.core.support import Support
from ifr_jax.methods.pyramid_groups import families_of
from ifr_jax.methods.pyramid_space import TINY, Discriminant, Groups, join, solve_gram, standardise_support
from ifr_jax.runtime.precision import full_precision

_STANDARDISING = 1.4  # How strongly channels are evened out, with many images.
_HALF_TRUSTED = 36  # With this many images, half as strongly.
_MIN_VARIANCE = 0.64  # With a smaller ridge, one wrong label whitens away what tells tight classes apart.
_MAX_VARIANCE = 0.9
_RIDGE_POWER = 3

_SLOPE = 8.0  # Of the switch between the two priors.
_MARGIN = 0.1  # So that a doubtful domain is taken for photographs, on which the backbone was trained.
_MIN_SPREAD = 1e-4  # Under the logarithm.

_START_SCALE = 2.0  # Of the leave-one-out cosines, from which Adam moves it.
_MIN_SQUARED_SUM = 1e-4  # Of a class's other images, which may be none.
_ADAM_MOMENTUM = 0.5


class Prior(NamedTuple):
    """Two sets of logits for the groups, between which the support's variety chooses.

    Photographs differ from one another at every depth, and are best told apart by the last blocks. Drawings and
    aligned images differ little, and their layout in the middle blocks says more.

    Attributes:
        midpoint: Where the two count alike, on the mean over the groups of the log of the support's spread.
    """

    varied: Any
    alike: Any
    midpoint: float

    def logits(self, spreads: Float[Array, " G"]) -> Float[Array, " G"]:
        """Returns the groups' logits, given the support's variance in each, from 0 to 1."""
        log_spread = jnp.log(spreads + _MIN_SPREAD).mean()
        variety = jax.nn.sigmoid(_SLOPE * (log_spread - self.midpoint))
        varied, alike = jnp.asarray(self.varied, spreads.dtype), jnp.asarray(self.alike, spreads.dtype)
        return variety * varied + (1 - variety) * alike


class JointPrior(NamedTuple):
    """The priors of a joint backbone's members. Each judges its own groups, and all have the same total weight."""

    members: tuple[Prior, ...]

    def logits(self, spreads: Float[Array, " G"]) -> Float[Array, " G"]:
        parts = zip(self.members, jax.lax.split(spreads, [len(prior.varied) for prior in self.members]), strict=True)
        return jnp.concatenate([jax.nn.log_softmax(prior.logits(own)) for prior, own in parts])


PRIORS = {
    "four stages": Prior(
        varied=(3.07, 2.06, 0.26, 0.34, -0.1, -0.16, -0.21, -0.41, -0.07, 0.03, 0.16, 0.04),
        alike=(-0.21, -0.16, -0.05, 0.42, -0.37, -0.58, -0.73, -1.05, 0.02, -0.12, 1.03, 1.65),
        midpoint=-2.23 - _MARGIN,
    ),
    "tokens": Prior(
        varied=(2.9, 3.17, -0.15, 0.16, -0.11, -0.16, -0.36, -0.06, -0.16, -0.24),
        alike=(-0.55, 1.11, -0.97, 1.22, -0.43, -0.84, -1.1, 0.27, 1.6, -0.34),
        midpoint=-1.52 - _MARGIN,
    ),
    "output": Prior(
        varied=(1.0, 0.0, 0.0),
        alike=(1.0, 0.0, 0.0),
        midpoint=0.0,
    ),
}


def prior_of(family: str) -> Prior | JointPrior:
    """Returns the prior for the groups of a `Stages.family`."""
    priors = tuple(PRIORS[name] for name in families_of(family))
    return priors[0] if len(priors) == 1 else JointPrior(priors)


def fit_first_recipe(method: Any, support: Support) -> Discriminant:
    """Fits with the settings of a `Pyramid`."""
    size = support.mask.sum(dtype=support.features.groups[0].dtype)
    frame, groups, spreads, members = standardise_support(support, _STANDARDISING * size / (size + _HALF_TRUSTED))
    weights = _learn_weights(method, prior_of(support.features.family).logits(spreads), groups, members)
    directions = _class_directions(join(groups, weights), members, method.ridge)
    return Discriminant.of(frame, weights, directions, present=members.any(axis=1))


def _learn_weights(
    method: Any, prior_logits: Float[Array, " G"], groups: Groups, members: Float[Array, "K N"]
) -> Float[Array, " G"]:
    """Learns the groups' weights on the leave-one-out cosines of images with class means."""
    own, shots = members.T, members.sum(axis=1)
    with_sums = jnp.stack([x @ (members @ x).T for x in groups])  # [G, N, K]
    with_self = jnp.stack([jnp.sum(x**2, axis=1, keepdims=True) for x in groups])
    products = with_sums - own * with_self
    squares = jnp.sum(own * with_sums, axis=1, keepdims=True) - own * (2 * with_sums - with_self)
    has_classmate = own @ shots > 1

    def loss(parameters: tuple[Float[Array, " G"], Float[Array, ""]]) -> tuple[Float[Array, ""], None]:
        shift, log_scale = parameters
        weights = jax.nn.softmax(prior_logits + shift)
        inverse_lengths = jax.lax.rsqrt(jnp.tensordot(weights, squares, 1) + _MIN_SQUARED_SUM)
        cosines = jnp.tensordot(weights, products, 1) * inverse_lengths
        logits = jnp.where(shots > 0, _START_SCALE * jnp.exp(log_scale) * cosines, EXCLUDED)
        errors = jnp.where(has_classmate, optax.softmax_cross_entropy(logits, own), 0)
        return errors.sum() + method.prior_strength * shift @ shift, None

    start = (jnp.zeros_like(prior_logits), jnp.zeros((), prior_logits.dtype))
    optimizer = optax.adam(method.learning_rate, b1=_ADAM_MOMENTUM, eps_root=TINY)
    (shift, _), _ = descend(loss, start, optimizer, method.num_steps)
    return jax.nn.softmax(prior_logits + shift)


def _class_directions(z: Float[Array, "N D"], members: Float[Array, "K N"], ridge: Scalar) -> Float[Array, "K D"]:
    """Returns c_k S^-1 m_k / sqrt(m_k S^-1 m_k) for each class k."""
    shots = members.sum(axis=1, keepdims=True)
    means = averaging(members) @ z
    deviations = z - members.T @ means
    degrees_of_freedom = jnp.maximum(shots.sum() - jnp.sum(shots > 0), 1)
    within = jnp.minimum(jnp.sum(deviations**2) / degrees_of_freedom, _MAX_VARIANCE)

    ridge = ridge * jnp.maximum(within, _MIN_VARIANCE) ** _RIDGE_POWER
    with full_precision():
        whitened = means - solve_gram(deviations, ridge, means @ deviations.T) @ deviations
    squared_lengths = jnp.sum(whitened * means, axis=1, keepdims=True)
    # Noise lengthens the mean of a few images, and so lowers its cosines. This undoes that.
    correction = jnp.sqrt(1 + within / (1 - within) / jnp.maximum(shots, 1))
    return whitened * jax.lax.rsqrt(jnp.maximum(squared_lengths, TINY)) * correction
