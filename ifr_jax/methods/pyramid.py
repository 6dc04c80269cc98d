"""A linear discriminant over several depths of the backbone, weighted for each episode."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Fitted, Method, Needs
from ifr_jax.core.outputs import Features, Scalar
from ifr_jax.core.prototypes import averaging, image_shares
from ifr_jax.core.support import Support
from ifr_jax.fields import settings_of
from ifr_jax.methods.pyramid_features import (
    GROUPS,
    STAGES,
    TINY,
    Discriminant,
    Groups,
    Standardised,
    families_of,
    join,
    solve_gram,
    standardise_support,
)
from ifr_jax.methods.registry import METHODS, register
from ifr_jax.runtime.precision import full_precision


class GroupLogits(NamedTuple):
    """Three numbers for each group of a family.

    Attributes:
        start: The log of its guessed weight, where the last stage's spread is 1.
        slope: The guess grows as the last stage's spread to this power.
        standing: The log of its prior weight once the labels have replaced the guess.
    """

    start: Any
    slope: Any
    standing: Any


class Constants(NamedTuple):
    """The numbers in Pyramid's equations.

    Attributes:
        priors: By family.
        lead_power, noise_power: With many images, a group's weight is its prior x lead^lead_power / noise^noise_power.
        doubt: Times `prior_strength`, the degrees of freedom at which the labels are half trusted.
        least_lead, least_noise: Added to the lead and the noise, which few images measure poorly.
        ridge, freedom_power: The scatter is divided by ridge x (its degrees of freedom)^freedom_power.
        noise_allowance: How many times its expected noise is taken off the distance to a class's mean.
        centre_allowance: Over the number of classes, added to that: a mean's noise also moves the groups' centre.
    """

    priors: Mapping[str, GroupLogits]
    lead_power: Any
    noise_power: Any
    doubt: Any
    least_lead: Any
    least_noise: Any
    ridge: Any
    freedom_power: Any
    noise_allowance: Any
    centre_allowance: Any


LEARNED = Constants(
    priors={
        "four stages": GroupLogits(
            start=(5.81, 4.05, 0.57, 0.36, 0.13, 0.21, 0.23, 0.05, -0.16, 0.17, -0.56, -1.35),
            slope=(3.53, 2.46, 0.36, -0.04, 0.3, 0.47, 0.57, 0.63, -0.11, 0.17, -0.93, -1.76),
            standing=(0.21, 0.01, -0.29, 1.08, -0.63, -0.5, -0.81, 0.14, 0.36, -0.49, 0.17, 0.74),
        ),
        "tokens": GroupLogits(
            start=(5.2, 2.95, 0.14, -0.16, 0.03, 0.07, -0.16, -0.18, -0.83, -0.23),
            slope=(3.03, 0.98, 0.59, -0.71, 0.25, 0.48, 0.47, -0.24, -1.29, 0.06),
            standing=(0.19, 0.11, -0.64, 0.37, 0.43, -0.21, 0.38, -0.47, 0.07, -0.24),
        ),
        "output": GroupLogits(start=(1.0, 0.0, 0.0), slope=(0.0, 0.0, 0.0), standing=(1.0, 0.0, 0.0)),  # Not learned.
    },
    lead_power=5.13,
    noise_power=1.64,
    doubt=87.8,
    least_lead=0.0367,
    least_noise=0.000384,
    ridge=0.0843,
    freedom_power=0.266,
    noise_allowance=1.05,
    centre_allowance=0.923,
)
"""What `python -m benchmarks.tune_pyramid` learned."""

STANDARDISING = 2.0
"""How strongly channels are evened out."""

_NUM_PROBES, _PROBE_FREQUENCY = 16, 5.0
_MIN_PROBED = 1e-4  # A variance so small may be rounding, which must not decide the probes.
_MIN_SPREAD = 1e-4  # Under the logarithm.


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

    revision = 2

    @property
    def needs(self) -> Needs:
        return Needs(STAGES)

    def group_weights(self, state: Fitted) -> Float[Array, " G"]:
        """Returns the weight of each group in what `fit` returned. They sum to 1."""
        return state.learned.weights

    def with_pool(self) -> Method:
        return METHODS["pyramid_pool"](**settings_of(self)) if type(self) is Pyramid else self

    def _fit(self, support: Support, key: PRNGKeyArray) -> Discriminant:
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

    trust = freedom / jnp.maximum(freedom + constants.doubt * method.prior_strength, TINY)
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


def log_prior(constants: Constants, family: str, spreads: Float[Array, " G"], trust: Scalar) -> Float[Array, " G"]:
    """Returns the log of each group's weight before its evidence. A joint backbone's members count alike.

    Without classmates it is a guess from the images alone. The less the last stage tells them apart, the more its
    groups give way to those of the middle. The guess can be wrong, so it fades as `trust` in the labels nears 1.
    """

    def of_member(name: str, log_spreads: Float[Array, " G"]) -> Float[Array, " G"]:
        start, slope, standing = (jnp.asarray(values, spreads.dtype) for values in constants.priors[name])
        guess = start + slope * log_spreads[0]  # Group 0 is of the last stage.
        return jax.nn.log_softmax((1 - trust) * guess + trust * standing)

    names = families_of(family)
    parts = jax.lax.split(jnp.log(jnp.maximum(spreads, 0) + _MIN_SPREAD), [len(GROUPS[name]) for name in names])
    return jnp.concatenate([of_member(name, part) for name, part in zip(names, parts, strict=True)])


def log_evidence(constants: Constants, groups: Groups, members: Float[Array, "K N"]) -> Float[Array, " G"]:
    """Returns the log of Fisher's criterion for each group alone: a power of its lead, over a power of its noise.

    The lead is how much more an image is like its classmates than like other classes' means. The noise is the variance
    of the second likeness.
    """
    own, shares, shots = members.T, image_shares(members), members.sum(axis=1)
    with_means = jnp.stack([x @ (averaging(members) @ x).T for x in groups])  # [G, N, K]
    with_self = jnp.stack([jnp.sum(x**2, axis=1) for x in groups])

    class_sizes = own @ shots
    with_classmates = (class_sizes * jnp.sum(own * with_means, axis=2) - with_self) / jnp.maximum(class_sizes - 1, 1)
    like_own = _mean(with_classmates, shares * (class_sizes > 1))

    rivals = shares[:, None] * (1 - own) * (shots > 0)
    like_rivals = _mean(with_means, rivals)
    noise = _mean((with_means - like_rivals[:, None, None]) ** 2, rivals)
    lead = jnp.maximum(like_own - like_rivals, 0)
    by_lead = constants.lead_power * jnp.log(lead + constants.least_lead)
    return by_lead - constants.noise_power * jnp.log(noise + constants.least_noise)


def _mean(values: Float[Array, " G *rest"], counts: Float[Array, " *rest"]) -> Float[Array, " G"]:
    return jnp.sum(values * counts, axis=range(1, values.ndim)) / jnp.maximum(counts.sum(), TINY)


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
