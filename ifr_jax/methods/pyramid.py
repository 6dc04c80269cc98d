"""A linear discriminant over several depths of the backbone, weighted for each episode."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ifr_jax.core.adaptation import descend
from ifr_jax.core.errors import InputError, check_integer
from ifr_jax.core.masking import EXCLUDED, zero_padding
from ifr_jax.core.method import Fitted, Method, Needs, static
from ifr_jax.core.prototypes import LOGIT_SCALE, unit
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.support import Support
from ifr_jax.methods.priors import PRIORS, Prior

_MAX_GRAM_SIZE = 2048  # Past this many images no N x N matrix is formed, so the cost is linear in N.
_MAX_ITERATIONS = 500
_MIN_VARIANCE = 0.64  # With a smaller ridge, one wrong label whitens away what tells tight classes apart.
_START_SCALE = 2.0
_STANDARDISING, _HALF_TRUSTED = 1.4, 36  # How strongly channels are evened out, and with how many images half as much.


class Discriminant(NamedTuple):
    """Each group's centre and scales [D], weight and class directions [D, K]; and which classes have an image [K]."""

    centres: list[jax.Array]
    scales: list[jax.Array]
    weights: jax.Array
    directions: list[jax.Array]
    present: jax.Array

    def logits(self, groups: Sequence[jax.Array]) -> jax.Array:
        """Classifies compressed groups [Q, D]."""
        parts = zip(groups, self.centres, self.scales, self.directions, strict=True)
        terms = (unit((x - centre) * scale) @ directions for x, centre, scale, directions in parts)
        return jnp.where(self.present, LOGIT_SCALE * sum(terms), EXCLUDED)


class Pyramid(Method):
    """Our own method, which uses fine-grained features beside high-level ones.

    Each group g of the backbone's `stages` is centred and partly standardised on the support, and scaled to unit
    length. With z all of them side by side, each times the square root of its weight w_g, m_k the mean z of class k,
    and v the variance of z within classes,

        logit_k(x) = 10 c_k z S^-1 m_k / sqrt(m_k S^-1 m_k),    S = I + (the within-class scatter) / (ridge u^3),

    where u = max(v, 0.64) and c_k^2 = 1 + v / (1 - v) / (the shots of class k).

    The weights start from a prior. Adam moves them so that each support image is nearest to the mean of the others of
    its class. Given only maps, Pyramid takes its groups from those.

    Attributes:
        ridge: A smaller one discounts more strongly the directions in which a class varies.
        prior_strength: The penalty on moving the weights' logits, against a cross-entropy summed over the support.
        learning_rate, num_steps: Of Adam. With 0 steps the weights are the prior's.

    Example:
        >>> maps = jax.random.uniform(jax.random.key(0), (4, 3, 3, 8))
        >>> method = Pyramid()
        >>> state = method.fit(Support(maps, labels=[0, 0, 1, 1], num_classes=2))
        >>> method.predict(state, maps).argmax(axis=1).tolist()
        [0, 0, 1, 1]
    """

    ridge: float = 1.0
    prior_strength: float = 0.04
    learning_rate: float = 0.17
    num_steps: int = static(20)

    def __post_init__(self) -> None:
        check_integer("num_steps", self.num_steps, minimum=0)

    @property
    def needs(self) -> Needs:
        return Needs(Representation.STAGES)

    def group_weights(self, state: Fitted) -> jax.Array:
        """Returns the weight of each group in what `fit` returned. They sum to 1."""
        return state.learned.weights

    def _fit(self, support: Support, key: jax.Array) -> Discriminant:
        stages = support.features
        return discriminant(self, PRIORS[stages.family], compressed(stages.groups), support)

    def _predict(self, learned: Discriminant, features: Features) -> jax.Array:
        groups = Representation.STAGES.of(features).groups
        if [x.shape[1:] for x in groups] != [centre.shape for centre in learned.centres]:
            raise InputError("Give the queries in the support's form: both maps, or both `backbone.stages(images)`.")
        return learned.logits(compressed(groups))


def compressed(groups: Sequence[jax.Array]) -> list[jax.Array]:
    """Raises each value's size to the power 3/4, smoothly at zero, and scales each vector to unit length."""
    return [unit(x * jax.lax.rsqrt(jnp.sqrt(jnp.sqrt(x**2 + 1e-4 / x.shape[1])))) for x in map(unit, groups)]


def discriminant(
    method: Pyramid, prior: Prior, groups: Sequence[jax.Array], support: Support, standardising: float = _STANDARDISING
) -> Discriminant:
    """Fits to the support's compressed groups [N, D]."""
    members = support.members.astype(groups[0].dtype)
    shots = members.sum(axis=1, keepdims=True)
    averaging, present = members / jnp.maximum(shots, 1), shots[:, 0] > 0

    # Every class counts alike in the centre, or a large class would sit on it and have no direction.
    shares = averaging.sum(axis=0) / present.sum()
    centres = [shares @ x for x in groups]
    spreads = jnp.stack([1 - centre @ centre for centre in centres]) / jnp.maximum(1 - shares @ shares, 0.1)
    groups = [x - centre for x, centre in zip(groups, centres, strict=True)]
    strength = standardising * shots.sum() / (shots.sum() + _HALF_TRUSTED)
    scales = [jax.lax.rsqrt(1 + strength * v / (v.mean() + 1e-12)) for v in (shares @ x**2 for x in groups)]
    groups = zero_padding([unit(x * scale) for x, scale in zip(groups, scales, strict=True)], support.mask)

    weights = _weights(method, prior.logits(spreads), groups, members)
    roots = jnp.sqrt(weights)
    z = jnp.concatenate([root * x for root, x in zip(roots, groups, strict=True)], axis=1)
    means = averaging @ z
    deviations = z - members.T @ means
    within = jnp.minimum(jnp.sum(deviations**2) / jnp.maximum(shots.sum() - present.sum(), 1), 0.9)
    whitened = _whitened(means, deviations, method.ridge * jnp.maximum(within, _MIN_VARIANCE) ** 3)
    directions = whitened * jax.lax.rsqrt(jnp.maximum(jnp.sum(whitened * means, axis=1, keepdims=True), 1e-12))
    # Noise lengthens the mean of a few images, and so lowers its cosines. This undoes that.
    directions *= jnp.sqrt(1 + within / (1 - within) / jnp.maximum(shots, 1))
    pieces = jax.lax.split(directions.T, [x.shape[1] for x in groups])
    return Discriminant(centres, scales, weights, [root * d for root, d in zip(roots, pieces, strict=True)], present)


def _weights(method: Pyramid, prior_logits: jax.Array, groups: Sequence[jax.Array], members: jax.Array) -> jax.Array:
    """Learns the groups' weights on the leave-one-out cosines of images with class means."""
    own, shots = members.T, members.sum(axis=1)
    with_sums = jnp.stack([x @ (members @ x).T for x in groups])  # [G, N, K]
    with_self = jnp.stack([jnp.sum(x**2, axis=1, keepdims=True) for x in groups])
    products = with_sums - own * with_self
    squares = jnp.sum(own * with_sums, axis=1, keepdims=True) - own * (2 * with_sums - with_self)

    def loss(parameters: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        shift, log_scale = parameters
        weights = jax.nn.softmax(prior_logits + shift)
        cosines = jnp.tensordot(weights, products, 1) * jax.lax.rsqrt(jnp.tensordot(weights, squares, 1) + 1e-4)
        logits = jnp.where(shots > 0, _START_SCALE * jnp.exp(log_scale) * cosines, EXCLUDED)
        errors = jnp.where(own @ shots > 1, optax.softmax_cross_entropy(logits, own), 0)
        return errors.sum() + method.prior_strength * shift @ shift, None

    start = (jnp.zeros_like(prior_logits), jnp.zeros((), prior_logits.dtype))
    optimizer = optax.adam(method.learning_rate, b1=0.5, eps_root=1e-12)
    (shift, _), _ = descend(loss, start, optimizer, method.num_steps)
    return jax.nn.softmax(prior_logits + shift)


def _whitened(means: jax.Array, deviations: jax.Array, ridge: jax.Array) -> jax.Array:
    """Returns means [K, D] times the inverse of I + R'R / ridge, for deviations R [N, D], by Woodbury's identity.

    Conjugate gradients, unlike a factorisation, is not cubic in N and makes no LAPACK call, batches of which can
    deadlock XLA on a CPU with few cores.
    """
    gram = deviations @ deviations.T if len(deviations) <= _MAX_GRAM_SIZE else None

    def regularised(a: jax.Array) -> jax.Array:
        return ridge * a + (a @ deviations @ deviations.T if gram is None else a @ gram)

    tolerance = 1000 * float(jnp.finfo(means.dtype).eps)
    a, _ = jax.scipy.sparse.linalg.cg(regularised, means @ deviations.T, tol=tolerance, maxiter=_MAX_ITERATIONS)
    return means - a @ deviations
