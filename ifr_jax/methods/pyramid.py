"""A linear discriminant over several depths of the backbone, weighted for each episode."""

import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Fitted, Method, Needs
from ifr_jax.core.prototypes import averaging
from ifr_jax.core.shapes import Features, Scalar
from ifr_jax.core.support import Support
from ifr_jax.core.validation import is_concrete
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

_NUM_PROBES, _PROBE_FREQUENCY = 16, 5.0
_MIN_PROBED = 1e-4  # A variance so small may be rounding, which must not decide the probes.
_ADAM_RATE, _ADAM_STEPS = 0.17, 20

_log = logging.getLogger(__name__)


class Hyperplanes(NamedTuple):
    """The groups' weights; and among joined vectors z, the score `z @ directions[k] + offsets[k]` of each class."""

    weights: Float[Array, " G"]
    directions: Float[Array, "K D"]
    offsets: Float[Array, " K"]


@register("pyramid")
class Pyramid(Method):
    """Pyramid, `pyramid`, which weighs several depths of the backbone for each task and classifies in closed form.

    It is this library's own method, and the classifier's default. It has no paper, and no rate to tune.

    1. Each image is summarised as groups of features: plain means, centre-weighted means and small grids of the
       backbone's stages, and a ViT's class tokens. Given only maps, it takes three groups from those.
    2. Each value's size is raised to the power 3/4. Each group is centred and partly standardised on the support, and
       scaled to unit length.
    3. The groups' weights are guessed without labels. The less the last stage tells the images apart, the more weight
       goes to the middle of the backbone.
    4. Fisher's criterion measures each group: how much more an image is like its classmates than like other classes,
       over how much the second likeness varies. This replaces the guess as classmates accumulate.

    With z all the groups side by side, each times the root of its weight, and m_k the mean z of the n_k images of class
    k,

        logit_k(x) ~ -(z - m_k) S^-1 (z - m_k) + noise / n_k,    S = I + (the within-class scatter) / ridge,

    where `noise` is how far, by the same measure, a new image lies from its class's true mean. The mean of a few images
    is that much further from everything, and would otherwise lose its queries to larger classes. So every class is
    taken to be equally likely. Past 2,048 support images, time and memory are linear in their number.

    Its constants were learned by `python -m benchmarks.tune_pyramid` on `fast`, `accurate` and `best`. Other networks
    take those of ResNet-18 or of the ViT, and the prior for plain maps is a guess.

    Attributes:
        ridge: Multiplies the learned ridge. A smaller one discounts more strongly the directions in which a class
            varies. Default: `1.0`.
        prior_strength: A larger one keeps the weights nearer to the guess. Default: `0.04`.
        learning_rate: The rate of Adam, which only recipe 1 runs. Default: `0.17`.
        num_steps: The number of those steps. With 0, either recipe keeps the weights that it guessed. Default: `20`.
        recipe: 2 is the above. 1 is the first release's, and work that was stored without a recipe keeps it. It moves
            the weights by Adam on a leave-one-out loss, and scores by cosine. Default: `2`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> maps = np.random.default_rng(0).random((4, 3, 3, 8))
        >>> method = methods.Pyramid()
        >>> state = method.fit(Support(maps, labels=[0, 0, 1, 1], num_classes=2))
        >>> method.predict(state, maps).argmax(axis=1).tolist()
        [0, 0, 1, 1]
        >>> method.group_weights(state).shape
        (3,)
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
        sets_rate = is_concrete(self.learning_rate) and not np.isclose(self.learning_rate, _ADAM_RATE)
        if self.recipe > 1 and (sets_rate or self.num_steps not in (0, _ADAM_STEPS)):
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
    num_classes = jnp.sum(shots > 0)
    freedom = shots.sum() - num_classes

    trust = freedom / jnp.maximum(freedom + constants.doubt * method.prior_strength, TINY) if method.num_steps else 0.0
    logits = log_prior(constants, family, spreads, trust) + trust * log_evidence(constants, groups, members)
    weights = jax.nn.softmax(logits)

    z = join(groups, weights)
    means = averaging(members) @ z
    ridge = method.ridge * constants.ridge * jnp.maximum(freedom, 1) ** constants.freedom_power
    whitened, noise = _whiten(means, z - members.T @ means, members, ridge)

    squared_lengths = jnp.sum(whitened * means, axis=1)
    allowance = constants.noise_allowance + constants.centre_allowance / num_classes
    offsets = (allowance * noise / jnp.maximum(shots, 1) - squared_lengths) / 2
    scale = jax.lax.rsqrt(squared_lengths.sum() / num_classes + TINY)
    return Hyperplanes(weights, scale * whitened, scale * offsets)


@full_precision()
def _whiten(
    means: Float[Array, "K D"], deviations: Float[Array, "N D"], members: Float[Array, "K N"], ridge: Scalar
) -> tuple[Float[Array, "K D"], Scalar]:
    """Returns the means times S^-1, by Woodbury's identity, and a new deviation's expected squared length under S^-1.

    Leaving each deviation out of S gives that length as the harmonic mean of the scatter's eigenvalues plus the ridge,
    less the ridge. A few probes estimate the mean, where the exact one would need a solve for every image.
    """
    probes = _probes(deviations, members).T
    solved = solve_gram(deviations, ridge, jnp.vstack([means @ deviations.T, probes]))
    of_means, of_probes = jnp.split(solved, [len(means)])
    inverse_sum = jnp.sum(probes * of_probes)
    return means - of_means @ deviations, (jnp.sum(probes**2) - ridge * inverse_sum) / (inverse_sum + TINY)


def _probes(deviations: Float[Array, "N D"], members: Float[Array, "K N"]) -> Float[Array, "N P"]:
    """Returns unrelated random numbers for each image, with mean zero in each class.

    They are fast waves in the image's own deviation, so neither the images' order nor padding changes them.
    """
    variance = jnp.sum(deviations**2) / members.sum()
    waves = probe_waves(deviations.shape[1]).astype(deviations.dtype)
    probes = jnp.sin(deviations @ waves * jax.lax.rsqrt(variance + _MIN_PROBED) + jnp.pi / 4) / _NUM_PROBES
    return members.sum(axis=0)[:, None] * probes - members.T @ (averaging(members) @ probes)


def probe_waves(num_channels: int) -> Float[np.ndarray, "D P"]:
    """Returns fixed random frequencies. NumPy's older generator is the one whose numbers never change."""
    return np.random.RandomState(0).normal(0, _PROBE_FREQUENCY, (num_channels, _NUM_PROBES))
