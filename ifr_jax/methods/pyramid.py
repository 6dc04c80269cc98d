"""A linear discriminant over several depths of the backbone, weighted for each episode."""

import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Fitted, Method, Needs
from ifr_jax.core.prototypes import averaging, unit
from ifr_jax.core.shapes import Features, Scalar
from ifr_jax.core.support import Support
from ifr_jax.fields import settings_of, static
from ifr_jax.methods.pyramid_constants import LEARNED, Constants
from ifr_jax.methods.pyramid_first import fit_first_recipe
from ifr_jax.methods.pyramid_groups import STAGES
from ifr_jax.methods.pyramid_space import (
    TINY,
    Discriminant,
    Standardised,
    join,
    solve_gram,
    standardise_support,
)
from ifr_jax.methods.pyramid_weights import log_evidence, log_prior
from ifr_jax.methods.registry import METHODS, register
from ifr_jax.runtime.precision import full_precision

STANDARDISING = 2.0
"""How strongly channels are evened out."""

_MIN_VARIANCE = 0.5  # With a smaller ridge, one wrong label whitens away what tells tight classes apart.
_NUM_PROBES = 16
_ADAM_RATE, _ADAM_STEPS = 0.17, 20

_log = logging.getLogger(__name__)


class Hyperplanes(NamedTuple):
    """The groups' weights; and among joined vectors z, the score `z @ directions[k] + offsets[k]` of each class."""

    weights: Float[Array, " G"]
    directions: Float[Array, "K D"]
    offsets: Float[Array, " K"]


@register("pyramid")
class Pyramid(Method):
    """Our own method, which uses fine-grained features beside high-level ones.

    Each group g of features from the backbone's stages is centred and partly standardised on the support, and scaled
    to unit length. Its weight w_g is a prior times its Fisher criterion on the support. With z all the groups side by
    side, each times the root of its weight, and m_k the mean z of the n_k images of class k,

        logit_k(x) ~ -(z - m_k) S^-1 (z - m_k) + noise / n_k,    S = I + (the within-class scatter) / ridge,

    where `noise` is how far, by the same measure, a new image lies from its class's true mean. The mean of a few images
    is that much further from everything, and would otherwise lose its queries to larger classes.

    Given only maps, Pyramid takes its groups from those.

    Attributes:
        ridge: Multiplies the learned one. A smaller one discounts more strongly the directions in which a class varies.
        prior_strength: A larger one keeps the weights nearer to the prior.
        learning_rate, num_steps: Of Adam, which only recipe 1 runs. With 0 steps either recipe keeps the prior.
        recipe: 2 is the above. Older classifiers and results keep 1, which `pyramid_first` describes.

    Example:
        >>> maps = jax.random.uniform(jax.random.key(0), (4, 3, 3, 8))
        >>> method = Pyramid()
        >>> state = method.fit(Support(maps, labels=[0, 0, 1, 1], num_classes=2))
        >>> method.predict(state, maps).argmax(axis=1).tolist()
        [0, 0, 1, 1]
    """

    ridge: float = 1.0
    prior_strength: float = 0.04
    learning_rate: float = _ADAM_RATE
    num_steps: int = static(_ADAM_STEPS)
    recipe: int = static(2, formerly=1, minimum=1, maximum=2)

    @property
    def needs(self) -> Needs:
        return Needs(STAGES)

    def group_weights(self, state: Fitted) -> Float[Array, " G"]:
        """Returns the weight of each group in what `fit` returned. They sum to 1."""
        return state.learned.weights

    def for_backbone(self, backbone: Any) -> Method:
        if self.recipe > 1 and (self.learning_rate != _ADAM_RATE or self.num_steps not in (0, _ADAM_STEPS)):
            _log.warning("Pyramid takes no Adam steps, so learning_rate and num_steps do nothing; they need recipe=1.")
        return self

    def with_pool(self) -> Method:
        return METHODS["pyramid_pool"](**settings_of(self)) if type(self) is Pyramid else self

    def _fit(self, support: Support, key: PRNGKeyArray) -> Discriminant:
        if self.recipe == 1:
            return fit_first_recipe(self, support)
        standardised = standardise_support(support, STANDARDISING)
        weights, directions, offsets = fit_hyperplanes(self, support.features.family, standardised)
        return Discriminant.of(standardised.frame, weights, directions, support.members.any(axis=1), offsets)

    def _predict(self, learned: Discriminant, features: Features) -> Float[Array, "Q K"]:
        return learned.logits(features)


def fit_hyperplanes(method: Pyramid, family: str, support: Standardised, constants: Constants = LEARNED) -> Hyperplanes:
    """Weighs the groups, and fits the discriminant to them."""
    _, groups, spreads, members = support
    shots = members.sum(axis=1)
    freedom = shots.sum() - jnp.sum(shots > 0)

    logits = log_prior(constants, family, spreads)
    if method.num_steps:
        trust = freedom / jnp.maximum(freedom + constants.doubt * method.prior_strength, TINY)
        logits += log_evidence(constants, groups, members, trust)
    weights = jax.nn.softmax(logits)

    z = join(groups, weights)
    means = averaging(members) @ z
    deviations, freedom = z - members.T @ means, jnp.maximum(freedom, 1)
    variance = jnp.maximum(jnp.sum(deviations**2) / freedom, _MIN_VARIANCE)
    ridge = method.ridge * constants.ridge * freedom**constants.freedom_power * variance**constants.variance_power
    whitened, noise = _whiten(means, deviations, members, freedom, ridge)

    squared_lengths = jnp.sum(whitened * means, axis=1)
    offsets = (constants.noise_allowance * noise / jnp.maximum(shots, 1) - squared_lengths) / 2
    scale = jax.lax.rsqrt(squared_lengths.sum() / jnp.sum(shots > 0) + TINY)
    return Hyperplanes(weights, scale * whitened, scale * offsets)


@full_precision()
def _whiten(
    means: Float[Array, "K D"],
    deviations: Float[Array, "N D"],
    members: Float[Array, "K N"],
    freedom: Scalar,
    ridge: Scalar,
) -> tuple[Float[Array, "K D"], Scalar]:
    """Returns the means times S^-1, by Woodbury's identity, and a new deviation's expected squared length under S^-1.

    Left out of S, a deviation of leverage h has the squared length ridge h / (1 - h). The mean leverage is estimated
    from a short sketch of the deviations, which adds a few columns to the solve where the exact one would add N.
    """
    sketch = _sketch(deviations, members).T
    solved = solve_gram(deviations, ridge, jnp.vstack([means @ deviations.T, sketch]))
    of_means, of_sketch = jnp.split(solved, [len(means)])

    variance = jnp.sum(deviations**2) / freedom
    leverage = jnp.minimum(jnp.sum(of_sketch * sketch) / freedom, variance / (variance + ridge + TINY))
    return means - of_means @ deviations, ridge * leverage / (1 - leverage + TINY)


def _sketch(deviations: Float[Array, "N D"], members: Float[Array, "K N"]) -> Float[Array, "N P"]:
    """Returns short vectors with about the deviations' lengths and angles, and like them of mean zero in each class."""
    lengths = jnp.sqrt(jnp.sum(deviations**2, axis=1, keepdims=True) + TINY)
    sketch = lengths * unit(deviations @ probes(deviations.shape[1]).astype(deviations.dtype))
    return sketch - members.T @ (averaging(members) @ sketch)


def probes(num_channels: int) -> Float[np.ndarray, "D P"]:
    """Returns fixed random directions. NumPy's older generator is the one whose numbers never change."""
    return np.random.RandomState(0).standard_normal((num_channels, _NUM_PROBES))
