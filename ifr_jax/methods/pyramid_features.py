"""The features that Pyramid reads, and the space in which it classifies.

It pools several depths of a backbone into groups of features. Each group is standardised on the support, and the groups
are laid side by side.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from ifr_jax.core.outputs import Features, Maps, Outputs, Readout, Scalar, Stage, is_maps, is_vectors, wrong_form
from ifr_jax.core.prototypes import LOGIT_SCALE, image_shares, unit
from ifr_jax.core.support import EXCLUDED, Support, zero_padding
from ifr_jax.errors import InputError
from ifr_jax.runtime.precision import callers_precision, full_precision

Groups: TypeAlias = Sequence[Float[Array, "N _D"]]
"""Each group has its own number of channels D."""

VIEWS = ("quarter turn", "mirror", "half turn")
"""The symmetries of a labelled image that Pyramid can learn from, in the order in which they are given."""

TINY = 1e-12
"""Keeps a division or a root, and its gradient, finite."""

_SMOOTHING = 1e-4  # Below this share of the mean square, the power 3/4 gives way to a line.
_MIN_UNBIASING = 0.1  # The least that the support's spread is divided by, to correct for its few images.

_MAX_ITERATIONS = 500
_TOLERANCE_ROUNDINGS = 1000  # Conjugate gradients stops at this many times the type's precision.

_NUM_QUARTERS = 4
_MIN_VARIANCE = 1e-12  # Under the root.
_BETWEEN_FAMILIES = "+"


class Stages(struct.PyTreeNode):
    """Groups of features, each with its own number of channels.

    Attributes:
        family: Their key in `GROUPS`, or for a joint backbone each member's, as in "tokens+four stages". Saved
            classifiers rely on that, so other groups need a new name.
        views: For a support, the groups of the same images in each of the first few `VIEWS`.
    """

    groups: tuple[Float[Array, "N _D"], ...]
    family: str = struct.field(pytree_node=False)
    views: tuple[tuple[Float[Array, "N _D"], ...], ...] = ()


def mean(maps: Maps) -> Float[Array, "N C"]:
    """Averages over positions."""
    return maps.mean(axis=(1, 2))


def deviation(maps: Maps) -> Float[Array, "N C"]:
    """Returns the standard deviation over positions."""
    return jnp.sqrt(maps.var(axis=(1, 2)) + _MIN_VARIANCE)


def centre(maps: Maps) -> Float[Array, "N C"]:
    """Averages under a window that falls to zero at the edges, since the subject is seldom there."""
    rows, columns = (np.sin(np.pi * _cell_centres(length))[None] for length in maps.shape[1:3])
    return _average_windows(maps, rows, columns)


def grid(maps: Maps, side: int) -> Float[Array, "N D"]:
    """Averages around each cell of a grid. The windows overlap, so a small shift changes little."""

    def triangles(length: int) -> Float[np.ndarray, "side length"]:
        distances = np.abs(_cell_centres(length) - _cell_centres(side)[:, None])
        return np.maximum(0, 1 - distances * min(length, side))

    return _average_windows(maps, *map(triangles, maps.shape[1:3]))


def _cell_centres(count: int) -> Float[np.ndarray, " count"]:
    """Returns the middles of equal parts of the interval from 0 to 1."""
    return (np.arange(count) + 1 / 2) / count


def _average_windows(
    maps: Maps, rows: Float[np.ndarray, "side H"], columns: Float[np.ndarray, "side W"]
) -> Float[Array, "N D"]:
    windows = np.kron(rows, columns)
    windows /= windows.sum(axis=1, keepdims=True)
    with callers_precision():
        averages = jnp.asarray(windows, maps.dtype) @ jax.lax.collapse(maps, 1, 3)
    return jax.lax.collapse(averages, 1, 3)


_POOLINGS: dict[str, Callable[[Any], Float[Array, "N D"]]] = {
    "itself": lambda summary: summary,
    "mean": mean,
    "deviation": deviation,
    "centre": centre,
    "2 x 2": functools.partial(grid, side=2),
    "3 x 3": functools.partial(grid, side=3),
    "4 x 4": functools.partial(grid, side=4),
}


class Group(NamedTuple):
    """One way of pooling one part of a stage.

    Attributes:
        quarter: From 1 to 4: the stage that ends this quarter of the backbone's stages.
        part: A field of `Stage`. The maps stand in for an absent `midway`, and their mean for an absent `summary`.
    """

    quarter: int
    part: str
    pooling: str

    def read(self, stages: tuple[Stage, ...]) -> Float[Array, "N D"]:
        stage = stages[(len(stages) * self.quarter - 1) // _NUM_QUARTERS]
        part = getattr(stage, self.part)
        if part is None:
            part = mean(stage.maps) if self.part == "summary" else stage.maps
        return _POOLINGS[self.pooling](part)


GROUPS = {
    "four stages": (
        Group(4, "maps", "centre"),
        Group(4, "midway", "centre"),
        Group(3, "maps", "centre"),
        Group(3, "midway", "centre"),
        Group(4, "maps", "mean"),
        Group(4, "midway", "mean"),
        Group(3, "maps", "mean"),
        Group(1, "maps", "mean"),
        Group(3, "maps", "deviation"),
        Group(4, "midway", "2 x 2"),
        Group(3, "maps", "4 x 4"),
        Group(2, "maps", "4 x 4"),
    ),
    "tokens": (
        Group(4, "summary", "itself"),
        Group(4, "maps", "centre"),
        Group(3, "summary", "itself"),
        Group(3, "maps", "centre"),
        Group(2, "maps", "centre"),
        Group(2, "maps", "mean"),
        Group(1, "maps", "mean"),
        Group(3, "maps", "3 x 3"),
        Group(2, "maps", "4 x 4"),
        Group(1, "maps", "3 x 3"),
    ),
    "output": (
        Group(4, "maps", "centre"),
        Group(4, "maps", "mean"),
        Group(4, "maps", "3 x 3"),
    ),
}
"""The groups for each kind of backbone, in the order of `Pyramid.group_weights`."""


def families_of(family: str) -> list[str]:
    """Returns the keys in `GROUPS` of a `Stages.family`: one, or for a joint backbone one for each member."""
    return family.split(_BETWEEN_FAMILIES)


def first_means(stages: Stages) -> list[Any]:
    """Returns the plain mean of each backbone's first stage, which tells mostly of colours and light."""
    kinds = [kind for family in families_of(stages.family) for kind in GROUPS[family]]
    return [x for x, kind in zip(stages.groups, kinds, strict=True) if kind == Group(1, "maps", "mean")]


def _family(stages: tuple[Stage, ...]) -> str:
    """Names the groups. A transformer without a class token, such as SigLIP, has a summary only at its end."""
    if not stages:
        return "output"
    has_class_token = all(stage.summary is not None for stage in stages)
    pools_its_tokens = stages[-1].summary is not None and all(stage.midway is None for stage in stages)
    return "tokens" if has_class_token or pools_its_tokens else "four stages"


def _read_groups(outputs: Outputs) -> Stages:
    if outputs.members:
        members = [_read_groups(member) for member in outputs.members]
        groups = tuple(group for member in members for group in member.groups)
        return Stages(groups, _BETWEEN_FAMILIES.join(member.family for member in members))
    family, stages = _family(outputs.stages), outputs.stages or (Stage(outputs.maps),)
    return Stages(tuple(group.read(stages) for group in GROUPS[family]), family)


def _as_groups(features: Features) -> Stages:
    if isinstance(features, Stages):
        return features
    if not (is_maps(features) or is_vectors(features)):
        raise wrong_form(features, "maps [N, H, W, C]")
    maps = features if is_maps(features) else features[:, None, None]
    return _read_groups(Outputs(jnp.asarray(maps)))


STAGES = Readout("STAGES", _read_groups, convert=_as_groups)


class Frame(NamedTuple):
    """Each group's centre, and the scale of each of its channels."""

    centres: list[Float[Array, " _D"]]
    scales: list[Float[Array, " _D"]]

    def read(self, features: Features) -> Groups:
        """Returns the groups of other images than the support's, compressed and standardised as those were."""
        groups = STAGES.of(features).groups
        if [x.shape[1:] for x in groups] != [centre.shape for centre in self.centres]:
            raise InputError(
                "Give the queries in the support's form: both maps, or both read by `Representation.STAGES`."
            )
        return self.place(compress(groups))

    def place(self, compressed: Groups) -> Groups:
        """Centres and scales each group, and brings it to unit length."""
        return [unit((x - centre) * scale) for x, centre, scale in zip(compressed, *self, strict=True)]


class Standardised(NamedTuple):
    """A support whose groups have been centred and scaled, and the frame that did it.

    Attributes:
        groups: Of unit length, or zero for padding. The rows of the N images are followed by those of each view.
        spreads: Each group's variance before it was centred, from 0 if the images are alike to 1 if unrelated.
        members: 1 where an image is of a class.
    """

    frame: Frame
    groups: Groups
    spreads: Float[Array, " G"]
    members: Float[Array, "K N"]


class Discriminant(NamedTuple):
    """A frame, each group's weight and class directions, which classes have an image, and the offsets of the scores."""

    centres: list[Float[Array, " _D"]]
    scales: list[Float[Array, " _D"]]
    weights: Float[Array, " G"]
    directions: list[Float[Array, "_D K"]]
    present: Bool[Array, " K"]
    offsets: Float[Array, " K"] | float = 0.0

    @classmethod
    def of(
        cls,
        frame: Frame,
        weights: Float[Array, " G"],
        directions: Float[Array, "K D"],
        present: Bool[Array, " K"],
        offsets: Float[Array, " K"],
    ) -> "Discriminant":
        """Builds one from class directions in the space of `join`."""
        zeros = [jnp.zeros((len(centre), len(present)), centre.dtype) for centre in frame.centres]
        return cls(*frame, weights, zeros, present, offsets).plus(directions)

    @property
    def frame(self) -> Frame:
        return Frame(self.centres, self.scales)

    def plus(self, directions: Float[Array, "K D"]) -> "Discriminant":
        """Returns a copy with these directions, in the space of `join`, added to the classes' own."""
        pieces = jax.lax.split(directions.T, [len(centre) for centre in self.centres])
        parts = zip(self.directions, jnp.sqrt(self.weights), pieces, strict=True)
        return self._replace(directions=[own + root * piece for own, root, piece in parts])

    def logits(self, features: Features) -> Float[Array, "N K"]:
        return self.logits_of_placed(self.frame.read(features))

    def logits_of_placed(self, placed: Groups) -> Float[Array, "N K"]:
        """Classifies groups that the frame has already read."""
        scores = sum(x @ directions for x, directions in zip(placed, self.directions, strict=True))
        return jnp.where(self.present, LOGIT_SCALE * (scores + self.offsets), EXCLUDED)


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
    views = [zero_padding(frame.place(own), support.mask) for own in (groups, *map(compress, support.features.views))]
    return Standardised(frame, list(map(jnp.vstack, zip(*views, strict=True))), _spreads(centres, shares), members)


def _spreads(centres: list[Float[Array, " _D"]], shares: Float[Array, " N"]) -> Float[Array, " G"]:
    """Returns each group's unbiased variance over the support. For unit vectors it follows from their mean."""
    with full_precision():  # These products are squared norms, and rounding them would swamp a small variance.
        biased = jnp.stack([1 - centre @ centre for centre in centres])
        return biased / jnp.maximum(1 - shares @ shares, _MIN_UNBIASING)


def join(groups: Groups, weights: Float[Array, " G"]) -> Float[Array, "N D"]:
    """Lays groups side by side, so that the product of two images is the weighted mean of their groups' products."""
    return jnp.concatenate([root * x for root, x in zip(jnp.sqrt(weights), groups, strict=True)], axis=1)


def solve(times_matrix: Callable[[Array], Array], targets: Float[Array, "M N"]) -> Float[Array, "M N"]:
    """Solves `times_matrix(x) = targets`, for a positive definite matrix.

    Conjugate gradients, unlike a factorisation, is not cubic in N and makes no LAPACK call, batches of which can
    deadlock XLA on a CPU with few cores.
    """
    tolerance = _TOLERANCE_ROUNDINGS * float(jnp.finfo(targets.dtype).eps)
    return jax.scipy.sparse.linalg.cg(times_matrix, targets, tol=tolerance, maxiter=_MAX_ITERATIONS)[0]
