"""A linear discriminant over several depths of the backbone, weighted for each episode."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ifr_jax.core.method import Fitted, Method, Needs
from ifr_jax.core.outputs import Features, Scalar, num_channels
from ifr_jax.core.prototypes import LOGIT_SCALE, Span, averaging, image_shares
from ifr_jax.core.support import EXCLUDED, Support, without_padding
from ifr_jax.fields import settings_of
from ifr_jax.methods.pyramid_features import (
    GROUPS,
    STAGES,
    TINY,
    Discriminant,
    Standardised,
    families_of,
    join,
    solve,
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

_SHARED_MOVE = 0.05  # A view counts 1 / e if two images' moves have this product, or twice it with many classmates.
_LONG_MOVE, _STEEPNESS = 0.9, 8  # Without classmates, it also does if a move has this squared length.
_LEAST_WORTH = 0.1  # Even a little of a view that changes the class would whiten away what tells the classes apart.

_MAX_SMALL = 2048  # Past this many rows, all folds share the groups' weights, so one M x M matrix serves.
_MAX_GRAM_SIZE = 8192  # Past this many none is formed, so the cost is linear in their number.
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
    taken to be equally likely. Past 8,192 support images, time and memory are linear in their number.

    A `Classifier` also shows it turned and mirrored views of the labelled images. A view counts as a part of its image,
    unless it moves classmates alike, which shows that their class has a way up or a handedness.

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
    reads_symmetries = True
    prior_scale, lead_worth = 0.7, 1.5  # Both were chosen on the tuning domains.

    @property
    def needs(self) -> Needs:
        return Needs(STAGES)

    def group_weights(self, state: Fitted) -> Float[Array, " G"]:
        """Returns the weight of each group in what `fit` returned. They sum to 1."""
        return state.learned.weights

    def with_pool(self) -> Method:
        return METHODS["pyramid_pool"](**settings_of(self)) if type(self) is Pyramid else self

    def folds_at_once(self) -> Callable[[Support, Any], tuple[Fitted, Any]] | None:
        if type(self) not in (Pyramid, METHODS["pyramid_pool"]):  # A subclass may fit in its own way.
            return None
        return functools.partial(fit_with_folds, Pyramid(float(self.ridge), float(self.prior_strength)))

    def _fit(self, support: Support, key: PRNGKeyArray) -> Discriminant:
        standardised = standardise_support(support, STANDARDISING)
        return _discriminant(standardised, fit_hyperplanes(self, support.features.family, standardised))

    def _predict(self, learned: Discriminant, features: Features) -> Float[Array, "Q K"]:
        return learned.logits(features)


class _Space(NamedTuple):
    """The joined vectors z of M rows: the N images, and then each of their views.

    Attributes:
        weights: Of the groups.
        shares: How much the image itself, and each view, counts in an image. They sum to 1.
    """

    weights: Float[Array, " G"]
    shares: Float[Array, " V"]
    span: Span
    phases: Float[Array, "M P"]


class _Classes(NamedTuple):
    """Class k scores `z @ (coefficients[k] @ the rows) + offsets[k]`."""

    coefficients: Float[Array, "K M"]
    offsets: Float[Array, " K"]


@full_precision()  # With rounded products, conjugate gradients would never reach its tolerance.
def fit_hyperplanes(method: Pyramid, family: str, support: Standardised, constants: Constants = LEARNED) -> Hyperplanes:
    """Weighs the groups and the views, and fits the discriminant to them."""
    space = _spaces(method, family, support, constants)(support.members)
    coefficients, offsets = _fit_classes(method, space, support.members, constants)
    return Hyperplanes(space.weights, space.span.centres(coefficients), offsets)


@jax.jit
@full_precision()
def fit_with_folds(method: Pyramid, support: Support, folds: Int[Array, " N"]) -> tuple[Fitted, Float[Array, "N K"]]:
    """Returns what `fit` does, and each image's logits from a fit without its fold. Those in fold -1 get NaN.

    All the fits share the frame and the images' inner products, so a fold costs little beside the first fit.
    """
    standardised = standardise_support(without_padding(support), STANDARDISING)
    space_of = _spaces(method, support.features.family, standardised, LEARNED)

    def fit_without(fold: Int[Array, ""], found: tuple[Any, ...]) -> tuple[Any, ...]:
        members = standardised.members * (folds != fold)
        space = space_of(members)
        classes = _fit_classes(method, space, members, LEARNED)
        scores = space.span.products(classes.coefficients).T[: len(folds)] + classes.offsets
        logits = jnp.where(members.any(axis=1), LOGIT_SCALE * scores, EXCLUDED)
        return space.weights, classes, jnp.where((folds == fold)[:, None], logits, found[-1])

    # The last turn leaves out no image, so that the whole fit shares the folds' program.
    start = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), jax.eval_shape(fit_without, 0, (0.0,)))
    weights, classes, held_out = jax.lax.fori_loop(0, folds.max() + 2, fit_without, start)
    hyperplanes = Hyperplanes(weights, classes.coefficients @ join(standardised.groups, weights), classes.offsets)
    return Fitted(_discriminant(standardised, hyperplanes), num_channels(support.features)), held_out


def _discriminant(support: Standardised, hyperplanes: Hyperplanes) -> Discriminant:
    weights, directions, offsets = hyperplanes
    return Discriminant.of(support.frame, weights, directions, support.members.any(axis=1), offsets)


def _spaces(method: Pyramid, family: str, support: Standardised, constants: Constants) -> Callable[[Array], _Space]:
    """Computes the rows' inner products, and returns a function from some of the `members` to their space."""
    _, groups, spreads, everyone = support
    num_rows, size, widths = len(groups[0]), everyone.shape[1], [x.shape[1] for x in groups]
    waves = jax.lax.split(jnp.asarray(probe_waves(sum(widths)), spreads.dtype), widths)
    phases = jnp.stack([x @ own for x, own in zip(groups, waves, strict=True)])

    def weigh(members: Float[Array, "K N"], with_means: Float[Array, "G N K"]) -> Float[Array, " G"]:
        trust = trust_in_labels(method, members, constants)
        with_self = jnp.stack([jnp.sum(x[:size] ** 2, axis=1) for x in groups])
        evidence = log_evidence(constants, with_means, with_self, members)
        return jax.nn.softmax(log_prior(constants, family, spreads, trust) + trust * evidence)

    if num_rows == size > _MAX_SMALL:
        weights = weigh(everyone, jnp.stack([x @ (averaging(everyone) @ x).T for x in groups]))
        z = join(groups, weights)
        span = Span.of(z) if size <= _MAX_GRAM_SIZE else Span(z, None)
        shared = _Space(weights, jnp.ones(1, z.dtype), span, jnp.tensordot(jnp.sqrt(weights), phases, 1))
        return lambda _: shared

    grams = jnp.stack([x @ x.T for x in groups])

    def space_of(members: Float[Array, "K N"]) -> _Space:
        weights = weigh(members, grams[:, :size, :size] @ averaging(members).T)
        gram, worths = jnp.tensordot(weights, grams, 1), jnp.ones(1, grams.dtype)
        if num_rows > size:
            worths = view_worths(gram, members, trust_in_labels(method, members, constants))
        span = Span(join(groups, weights), gram)
        return _Space(weights, worths / worths.sum(), span, jnp.tensordot(jnp.sqrt(weights), phases, 1))

    return space_of


def _freedom(members: Float[Array, "K N"]) -> Scalar:
    return members.sum() - members.any(axis=1).sum()


def trust_in_labels(method: Pyramid, members: Float[Array, "K N"], constants: Constants = LEARNED) -> Scalar:
    """Returns how far the labels replace a guess, from 0 with one image a class towards 1."""
    freedom = _freedom(members)
    return freedom / jnp.maximum(freedom + constants.doubt * method.prior_strength, TINY)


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


def log_evidence(
    constants: Constants,
    with_means: Float[Array, "G N K"],
    with_self: Float[Array, "G N"],
    members: Float[Array, "K N"],
) -> Float[Array, " G"]:
    """Returns the log of Fisher's criterion for each group alone: a power of its lead, over a power of its noise.

    The lead is how much more an image is like its classmates than like other classes' means. The noise is the variance
    of the second likeness. It takes each image's products with the classes' means, and with itself.
    """
    own, shares, shots = members.T, image_shares(members), members.sum(axis=1)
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


def view_worths(gram: Float[Array, "M M"], members: Float[Array, "K N"], trust: Scalar) -> Float[Array, " V"]:
    """Returns 1 for the image itself, and then what each of its views is worth beside it.

    Were a view just another image of its class, the moves that it makes of two images would be unrelated. So it loses
    worth as they agree, among classmates or among all. Without classmates, only a short move is known to be safe.
    """
    is_real, size = members.sum(axis=0), members.shape[1]
    blocks = gram.reshape(-1, size, len(gram) // size, size).swapaxes(1, 2)  # [V, V, N, N]
    moves = jnp.stack([own[view] - own[0] - blocks[0, view] + blocks[0, 0] for view, own in enumerate(blocks)])

    apart = 1 - jnp.eye(size, dtype=gram.dtype)
    among_all, among_classmates = (_mean(moves, apart * x) for x in (jnp.outer(is_real, is_real), members.T @ members))
    shared = jnp.maximum(jnp.maximum(among_all, among_classmates), 0)

    lengths = _mean(jnp.diagonal(moves, axis1=1, axis2=2), is_real)
    is_short = jnp.exp(-((lengths * lengths.max() / _LONG_MOVE**2) ** (_STEEPNESS // 2)))  # One long one taints all.
    worths = jnp.exp(-((shared / (_SHARED_MOVE * (1 + trust))) ** 2)) * (trust + (1 - trust) * is_short)
    return jnp.maximum(worths - _LEAST_WORTH, 0) / (1 - _LEAST_WORTH)


def _fit_classes(method: Pyramid, space: _Space, members: Float[Array, "K N"], constants: Constants) -> _Classes:
    """Returns the means times S^-1, by Woodbury's identity, and the offsets that complete the distances to them."""
    _, shares, span, phases = space
    shots, num_classes, size = members.sum(axis=1), members.any(axis=1).sum(), members.shape[1]
    own, averages = jnp.tile(members, len(shares)), jnp.kron(shares[None], averaging(members))  # [K, M]
    roots = jnp.kron(jnp.sqrt(shares + TINY), members.sum(axis=0))

    def deviations(rows: Float[Array, "R M"]) -> Float[Array, "R M"]:
        """From something linear in each row, to the same of its weighted deviation from its class's mean."""
        return (rows - (rows @ averages.T)[:, own.argmax(axis=0)]) * roots

    def of_rows(amounts: Float[Array, "R M"]) -> Float[Array, "R M"]:
        """From amounts of the deviations, to amounts of the rows with the same sum."""
        return amounts * roots - (amounts * roots) @ own.T @ averages

    # An image's views differ, so their mean is short. Each image is brought back to the usual length.
    means = averages
    if span.gram is not None and len(shares) > 1:
        lengths = jnp.einsum("u,unvn,v->n", shares, span.gram.reshape(len(shares), size, -1, size), shares)
        lengths += _MIN_PROBED
        means *= jnp.tile(jnp.sqrt(_mean(lengths[None], members.sum(axis=0)) / lengths), len(shares))
    with_means = span.products(means)

    scatter = None if span.gram is None else deviations(deviations(span.gram).T)
    total = jnp.sum(deviations(span.vectors.T) ** 2) if scatter is None else jnp.trace(scatter)
    probes = _probes(deviations(phases.T), total, members)
    probes = jnp.kron(jnp.sqrt(shares + TINY)[None], probes)
    ridge = method.ridge * constants.ridge * jnp.maximum(_freedom(members), 1) ** constants.freedom_power
    ridge *= jnp.sqrt(shares[0])

    targets = jnp.vstack([deviations(with_means), probes])
    if scatter is None:
        solved = solve(lambda a: ridge * a + deviations(span.products(of_rows(a))), targets)
    elif len(scatter) <= _MAX_SMALL:
        solved = solve(lambda a: ridge * a + a @ scatter, targets)
    else:  # Here a factorisation is many times as quick.
        solved = jax.scipy.linalg.solve(scatter + ridge * jnp.eye(size), targets.T, assume_a="pos").T
    of_means, of_probes = jnp.split(solved, [len(means)])
    whitened = means - of_rows(of_means)

    # Leaving each deviation out of S gives a new one's squared length under S^-1 as the harmonic mean of the scatter's
    # eigenvalues plus the ridge, less the ridge. The probes estimate that mean, which would need a solve for each.
    inverse_sum = jnp.sum(probes * of_probes)
    noise = (jnp.sum(probes**2) - ridge * inverse_sum) / (inverse_sum + TINY)

    squared_lengths = jnp.sum(whitened * with_means, axis=1)
    allowance = constants.noise_allowance + constants.centre_allowance / num_classes
    offsets = (allowance * noise / jnp.maximum(shots, 1) - squared_lengths) / 2
    scale = jax.lax.rsqrt(jnp.maximum(squared_lengths.sum(), 0) / num_classes + TINY)
    return _Classes(scale * whitened, scale * offsets)


def _probes(phases: Float[Array, "P M"], scatter: Scalar, members: Float[Array, "K N"]) -> Float[Array, "P N"]:
    """Returns unrelated random numbers for each image, with mean zero in each class.

    They are fast waves in the image's own deviation, so neither the images' order nor padding changes them.
    """
    variance = scatter / members.sum()
    probes = jnp.sin(phases[:, : members.shape[1]] * jax.lax.rsqrt(variance + _MIN_PROBED) + jnp.pi / 4) / _NUM_PROBES
    return probes * members.sum(axis=0) - probes @ averaging(members).T @ members


def probe_waves(num_channels: int) -> Float[np.ndarray, "D P"]:
    """Returns fixed random frequencies. NumPy's older generator is the one whose numbers never change."""
    return np.random.RandomState(0).normal(0, _PROBE_FREQUENCY, (num_channels, _NUM_PROBES))
