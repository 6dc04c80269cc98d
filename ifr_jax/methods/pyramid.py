"""A linear discriminant over several depths of the backbone, weighted for each episode."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.adaptation import descend
from ifr_jax.core.masking import EXCLUDED, zero_padding
from ifr_jax.core.method import Fitted, Method, Needs
from ifr_jax.core.prototypes import LOGIT_SCALE, averaging, unit
from ifr_jax.core.shapes import Features, Scalar
from ifr_jax.core.support import Support
from ifr_jax.errors import InputError
from ifr_jax.fields import static
from ifr_jax.methods.pyramid_groups import STAGES, JointPrior, Prior, prior_of
from ifr_jax.methods.registry import register
from ifr_jax.runtime.precision import full_precision

Groups: TypeAlias = Sequence[Float[Array, "N _D"]]
"""Each group has its own number of channels D."""

_SMOOTHING = 1e-4  # Below this share of the mean square, the power 3/4 gives way to a line.
_MIN_UNBIASING = 0.1  # The least that the support's spread is divided by, to correct for its few images.
_STANDARDISING = 1.4  # How strongly channels are evened out, with many images.
_HALF_TRUSTED = 36  # With this many images, half as strongly.
_MIN_VARIANCE = 0.64  # With a smaller ridge, one wrong label whitens away what tells tight classes apart.
_MAX_VARIANCE = 0.9
_RIDGE_POWER = 3

_START_SCALE = 2.0  # Of the leave-one-out cosines, from which Adam moves it.
_MIN_SQUARED_SUM = 1e-4  # Of a class's other images, which may be none.
_ADAM_MOMENTUM = 0.5

_MAX_GRAM_SIZE = 2048  # Past this many images no N x N matrix is formed, so the cost is linear in N.
_MAX_ITERATIONS = 500
_TOLERANCE_ROUNDINGS = 1000  # Conjugate gradients stops at this many times the type's precision.
_TINY = 1e-12  # Keeps a division or a root, and its gradient, finite.


class Discriminant(NamedTuple):
    """Each group's centre, scales, weight and class directions; and which classes have an image."""

    centres: list[Float[Array, " _D"]]
    scales: list[Float[Array, " _D"]]
    weights: Float[Array, " G"]
    directions: list[Float[Array, "_D K"]]
    present: Bool[Array, " K"]

    def logits(self, groups: Groups) -> Float[Array, "N K"]:
        """Classifies compressed groups."""
        parts = zip(groups, self.centres, self.scales, self.directions, strict=True)
        terms = (unit((x - centre) * scale) @ directions for x, centre, scale, directions in parts)
        return jnp.where(self.present, LOGIT_SCALE * sum(terms), EXCLUDED)


@register("pyramid")
class Pyramid(Method):
    """Our own method, which uses fine-grained features beside high-level ones.

    Each group g of features from the backbone's stages is centred and partly standardised on the support, and scaled
    to unit length. With z all of them side by side, each times the square root of its weight w_g, m_k the mean z of
    class k, and v the variance of z within classes,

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

    @property
    def needs(self) -> Needs:
        return Needs(STAGES)

    def group_weights(self, state: Fitted) -> Float[Array, " G"]:
        """Returns the weight of each group in what `fit` returned. They sum to 1."""
        return state.learned.weights

    def _fit(self, support: Support, key: PRNGKeyArray) -> Discriminant:
        stages = support.features
        return fit_discriminant(self, prior_of(stages.family), compress(stages.groups), support)

    def _predict(self, learned: Discriminant, features: Features) -> Float[Array, "Q K"]:
        groups = STAGES.of(features).groups
        if [x.shape[1:] for x in groups] != [centre.shape for centre in learned.centres]:
            raise InputError("Give the queries in the support's form: both maps, or both `backbone.stages(images)`.")
        return learned.logits(compress(groups))


def compress(groups: Groups) -> Groups:
    """Raises each value's size to the power 3/4, smoothly at zero, and scales each vector to unit length."""

    def compress_one(group: Float[Array, "N D"]) -> Float[Array, "N D"]:
        x = unit(group)
        sizes = jnp.sqrt(x**2 + _SMOOTHING / x.shape[1])
        return unit(x * jax.lax.rsqrt(jnp.sqrt(sizes)))

    return [compress_one(jnp.asarray(group)) for group in groups]


def fit_discriminant(
    method: Pyramid, prior: Prior | JointPrior, groups: Groups, support: Support, standardising: float = _STANDARDISING
) -> Discriminant:
    """Fits to the support's compressed groups."""
    members = support.members.astype(groups[0].dtype)
    shots = members.sum(axis=1)
    present = shots > 0
    # Every class counts alike in the centre, or a large class would sit on it and have no direction.
    shares = averaging(members).sum(axis=0) / present.sum()

    centres = [shares @ x for x in groups]
    centred = [x - centre for x, centre in zip(groups, centres, strict=True)]
    strength = standardising * shots.sum() / (shots.sum() + _HALF_TRUSTED)
    scales = [_channel_scales(shares @ x**2, strength) for x in centred]
    standardised = zero_padding([unit(x * scale) for x, scale in zip(centred, scales, strict=True)], support.mask)

    weights = _learn_weights(method, prior.logits(_spreads(centres, shares)), standardised, members)
    roots = jnp.sqrt(weights)
    z = jnp.concatenate([root * x for root, x in zip(roots, standardised, strict=True)], axis=1)

    pieces = jax.lax.split(_class_directions(z, members, method.ridge).T, [x.shape[1] for x in groups])
    directions = [root * piece for root, piece in zip(roots, pieces, strict=True)]
    return Discriminant(centres, scales, weights, directions, present)


def _spreads(centres: list[Float[Array, " _D"]], shares: Float[Array, " N"]) -> Float[Array, " G"]:
    """Returns each group's unbiased variance over the support. For unit vectors it follows from their mean."""
    with full_precision():  # These products are squared norms, and rounding them would swamp a small variance.
        biased = jnp.stack([1 - centre @ centre for centre in centres])
        return biased / jnp.maximum(1 - shares @ shares, _MIN_UNBIASING)


def _channel_scales(variances: Float[Array, " D"], strength: Scalar) -> Float[Array, " D"]:
    return jax.lax.rsqrt(1 + strength * variances / (variances.mean() + _TINY))


def _learn_weights(
    method: Pyramid, prior_logits: Float[Array, " G"], groups: Groups, members: Float[Array, "K N"]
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
    optimizer = optax.adam(method.learning_rate, b1=_ADAM_MOMENTUM, eps_root=_TINY)
    (shift, _), _ = descend(loss, start, optimizer, method.num_steps)
    return jax.nn.softmax(prior_logits + shift)


def _class_directions(z: Float[Array, "N D"], members: Float[Array, "K N"], ridge: Scalar) -> Float[Array, "K D"]:
    """Returns c_k S^-1 m_k / sqrt(m_k S^-1 m_k) for each class k."""
    shots = members.sum(axis=1, keepdims=True)
    means = averaging(members) @ z
    deviations = z - members.T @ means
    degrees_of_freedom = jnp.maximum(shots.sum() - jnp.sum(shots > 0), 1)
    within = jnp.minimum(jnp.sum(deviations**2) / degrees_of_freedom, _MAX_VARIANCE)

    with full_precision():  # With rounded products, conjugate gradients would never reach its tolerance.
        whitened = _whiten(means, deviations, ridge * jnp.maximum(within, _MIN_VARIANCE) ** _RIDGE_POWER)
    squared_lengths = jnp.sum(whitened * means, axis=1, keepdims=True)
    # Noise lengthens the mean of a few images, and so lowers its cosines. This undoes that.
    correction = jnp.sqrt(1 + within / (1 - within) / jnp.maximum(shots, 1))
    return whitened * jax.lax.rsqrt(jnp.maximum(squared_lengths, _TINY)) * correction


def _whiten(means: Float[Array, "K D"], deviations: Float[Array, "N D"], ridge: Scalar) -> Float[Array, "K D"]:
    """Returns the means times the inverse of I + R'R / ridge, for deviations R, by Woodbury's identity.

    Conjugate gradients, unlike a factorisation, is not cubic in N and makes no LAPACK call, batches of which can
    deadlock XLA on a CPU with few cores.
    """
    gram = deviations @ deviations.T if len(deviations) <= _MAX_GRAM_SIZE else None

    def times_regularised_gram(a: Float[Array, "K N"]) -> Float[Array, "K N"]:
        return ridge * a + (a @ deviations @ deviations.T if gram is None else a @ gram)

    tolerance = _TOLERANCE_ROUNDINGS * float(jnp.finfo(means.dtype).eps)
    products = means @ deviations.T
    a, _ = jax.scipy.sparse.linalg.cg(times_regularised_gram, products, tol=tolerance, maxiter=_MAX_ITERATIONS)
    return means - a @ deviations
