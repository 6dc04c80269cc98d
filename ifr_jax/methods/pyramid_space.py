"""The space in which Pyramid classifies: groups of features, each evened out on the support, side by side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ifr_jax.core.masking import EXCLUDED, zero_padding
from ifr_jax.core.prototypes import LOGIT_SCALE, image_shares, unit
from ifr_jax.core.shapes import Features, Scalar
from ifr_jax.core.support import Support
from ifr_jax.errors import InputError
from ifr_jax.methods.pyramid_groups import STAGES
from ifr_jax.runtime.precision import full_precision

Groups: TypeAlias = Sequence[Float[Array, "N _D"]]
"""Each group has its own number of channels D."""

TINY = 1e-12
"""Keeps a division or a root, and its gradient, finite."""

_SMOOTHING = 1e-4  # Below this share of the mean square, the power 3/4 gives way to a line.
_MIN_UNBIASING = 0.1  # The least that the support's spread is divided by, to correct for its few images.

_MAX_GRAM_SIZE = 2048  # Past this many images no N x N matrix is formed, so the cost is linear in N.
_MAX_ITERATIONS = 500
_TOLERANCE_ROUNDINGS = 1000  # Conjugate gradients stops at this many times the type's precision.


class Frame(NamedTuple):
    """Each group's centre, and the scale of each of its channels."""

    centres: list[Float[Array, " _D"]]
    scales: list[Float[Array, " _D"]]

    def read(self, features: Features) -> Groups:
        """Returns the placed groups of images other than the support's."""
        groups = STAGES.of(features).groups
        if [x.shape[1:] for x in groups] != [centre.shape for centre in self.centres]:
            raise InputError("Give the queries in the support's form: both maps, or both `backbone.stages(images)`.")
        return self.place(compress(groups))

    def place(self, compressed: Groups) -> Groups:
        """Centres and scales each group, and brings it to unit length."""
        return [unit((x - centre) * scale) for x, centre, scale in zip(compressed, *self, strict=True)]


class Standardised(NamedTuple):
    """A support in its own frame.

    Attributes:
        groups: Of unit length, or zero for padding.
        spreads: Each group's variance before it was centred, from 0 if the images are alike to 1 if unrelated.
        members: 1 where an image is of a class.
    """

    frame: Frame
    groups: Groups
    spreads: Float[Array, " G"]
    members: Float[Array, "K N"]


class Discriminant(NamedTuple):
    """A frame, each group's weight and class directions, which classes have an image, and any offsets of logits."""

    centres: list[Float[Array, " _D"]]
    scales: list[Float[Array, " _D"]]
    weights: Float[Array, " G"]
    directions: list[Float[Array, "_D K"]]
    present: Bool[Array, " K"]
    offsets: Float[Array, " K"] | None = None

    @classmethod
    def of(
        cls,
        frame: Frame,
        weights: Float[Array, " G"],
        directions: Float[Array, "K D"],
        present: Bool[Array, " K"],
        offsets: Float[Array, " K"] | None = None,
    ) -> "Discriminant":
        """Takes directions among vectors that `join` made."""
        zeros = [jnp.zeros((len(centre), len(present)), centre.dtype) for centre in frame.centres]
        return cls(*frame, weights, zeros, present, offsets).plus(directions)

    @property
    def frame(self) -> Frame:
        return Frame(self.centres, self.scales)

    def plus(self, directions: Float[Array, "K D"]) -> "Discriminant":
        """Adds directions among vectors that `join` made."""
        pieces = jax.lax.split(directions.T, [len(centre) for centre in self.centres])
        parts = zip(self.directions, jnp.sqrt(self.weights), pieces, strict=True)
        return self._replace(directions=[own + root * piece for own, root, piece in parts])

    def logits(self, features: Features) -> Float[Array, "N K"]:
        return self.logits_of_placed(self.frame.read(features))

    def logits_of_placed(self, placed: Groups) -> Float[Array, "N K"]:
        """Classifies groups that the frame has already read."""
        scores = sum(x @ directions for x, directions in zip(placed, self.directions, strict=True))
        scores = scores if self.offsets is None else scores + self.offsets
        return jnp.where(self.present, LOGIT_SCALE * scores, EXCLUDED)


def compress(groups: Groups) -> Groups:
    """Raises each value's size to the power 3/4, smoothly at zero, and scales each vector to unit length."""

    def compress_one(group: Float[Array, "N D"]) -> Float[Array, "N D"]:
        x = unit(group)
        sizes = jnp.sqrt(x**2 + _SMOOTHING / x.shape[1])
        return unit(x * jax.lax.rsqrt(jnp.sqrt(sizes)))

    return [compress_one(jnp.asarray(group)) for group in groups]


def standardise_support(support: Support, strength: Scalar) -> Standardised:
    """Centres each group, and divides each channel by sqrt(1 + strength x its variance / the mean variance)."""
    groups = compress(support.features.groups)
    members = support.members.astype(groups[0].dtype)
    shares = image_shares(members)  # Otherwise a large class would sit on the centre, and have no direction.

    centres = [shares @ x for x in groups]
    variances = [shares @ (x - centre) ** 2 for x, centre in zip(groups, centres, strict=True)]
    frame = Frame(centres, [jax.lax.rsqrt(1 + strength * v / (v.mean() + TINY)) for v in variances])
    return Standardised(frame, zero_padding(frame.place(groups), support.mask), _spreads(centres, shares), members)


def _spreads(centres: list[Float[Array, " _D"]], shares: Float[Array, " N"]) -> Float[Array, " G"]:
    """Returns each group's unbiased variance over the support. For unit vectors it follows from their mean."""
    with full_precision():  # These products are squared norms, and rounding them would swamp a small variance.
        biased = jnp.stack([1 - centre @ centre for centre in centres])
        return biased / jnp.maximum(1 - shares @ shares, _MIN_UNBIASING)


def join(groups: Groups, weights: Float[Array, " G"]) -> Float[Array, "N D"]:
    """Lays groups side by side, so that the product of two images is the weighted mean of their groups' products."""
    return jnp.concatenate([root * x for root, x in zip(jnp.sqrt(weights), groups, strict=True)], axis=1)


@full_precision()  # With rounded products, conjugate gradients would never reach its tolerance.
def solve_gram(rows: Float[Array, "N D"], ridge: Scalar, targets: Float[Array, "M N"]) -> Float[Array, "M N"]:
    """Returns the targets times the inverse of R R' + ridge, for rows R."""
    if len(rows) > _MAX_GRAM_SIZE:
        return solve(lambda a: ridge * a + a @ rows @ rows.T, targets)
    gram = rows @ rows.T
    return solve(lambda a: ridge * a + a @ gram, targets)


def solve(times_matrix: Callable[[Array], Array], targets: Float[Array, "M N"]) -> Float[Array, "M N"]:
    """Undoes the product with a positive definite matrix.

    Conjugate gradients, unlike a factorisation, is not cubic in N and makes no LAPACK call, batches of which can
    deadlock XLA on a CPU with few cores.
    """
    tolerance = _TOLERANCE_ROUNDINGS * float(jnp.finfo(targets.dtype).eps)
    return jax.scipy.sparse.linalg.cg(times_matrix, targets, tol=tolerance, maxiter=_MAX_ITERATIONS)[0]
