"""How much each of Pyramid's groups counts: a prior from the support's images, times evidence from their labels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ifr_jax.core.prototypes import averaging, image_shares
from ifr_jax.core.shapes import Scalar
from ifr_jax.methods.pyramid_constants import Constants
from ifr_jax.methods.pyramid_groups import GROUPS, families_of
from ifr_jax.methods.pyramid_space import TINY, Groups

_MIN_SPREAD = 1e-4  # Under the logarithm.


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
