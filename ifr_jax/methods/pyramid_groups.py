"""Pyramid's readout: which groups of features it takes from a backbone, and how far it trusts each at first."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.core.readouts import Readout, is_maps, is_vectors, wrong_form
from ifr_jax.core.shapes import Features
from ifr_jax.runtime.precision import callers_precision

Maps: TypeAlias = Float[Array, "N H W C"]

_NUM_QUARTERS = 4
_SLOPE = 8.0  # Left free, it doubles; but a sharp switch would be brittle on domains between the two.
_MARGIN = 0.1  # So that a doubtful domain is taken for photographs, on which the backbone was trained.
_MIN_SPREAD = 1e-4  # Under the logarithm.
_MIN_VARIANCE = 1e-12  # Under the root.
_BETWEEN_FAMILIES = "+"


class Stages(struct.PyTreeNode):
    """Groups of features, each with its own number of channels.

    Attributes:
        family: The key of their recipe, or for a joint backbone each member's, as in "tokens+four stages". Saved
            classifiers rely on that, so other groups need a new name.
    """

    groups: tuple[Float[Array, "N _D"], ...]
    family: str = struct.field(pytree_node=False)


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
    """One way of pooling one part of a stage, and its two logits in the `Prior`.

    Attributes:
        quarter: From 1 to 4: the stage that ends this quarter of the backbone's stages.
        part: A field of `Stage`. The maps stand in for an absent `midway`, and their mean for an absent `summary`.
    """

    quarter: int
    part: str
    pooling: str
    varied: float
    alike: float

    def read(self, stages: tuple[Stage, ...]) -> Float[Array, "N D"]:
        stage = stages[(len(stages) * self.quarter - 1) // _NUM_QUARTERS]
        part = getattr(stage, self.part)
        if part is None:
            part = mean(stage.maps) if self.part == "summary" else stage.maps
        return _POOLINGS[self.pooling](part)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The groups for one kind of backbone, in the order of `Pyramid.group_weights`."""

    groups: tuple[Group, ...]
    midpoint: float

    @property
    def prior(self) -> Prior:
        return Prior([group.varied for group in self.groups], [group.alike for group in self.groups], self.midpoint)


# `python -m benchmarks.tune_pyramid` learned the first two priors; the last is a guess.
RECIPES = {
    "four stages": Recipe(
        groups=(
            Group(4, "maps", "centre", varied=3.07, alike=-0.21),
            Group(4, "midway", "centre", varied=2.06, alike=-0.16),
            Group(3, "maps", "centre", varied=0.26, alike=-0.05),
            Group(3, "midway", "centre", varied=0.34, alike=0.42),
            Group(4, "maps", "mean", varied=-0.1, alike=-0.37),
            Group(4, "midway", "mean", varied=-0.16, alike=-0.58),
            Group(3, "maps", "mean", varied=-0.21, alike=-0.73),
            Group(1, "maps", "mean", varied=-0.41, alike=-1.05),
            Group(3, "maps", "deviation", varied=-0.07, alike=0.02),
            Group(4, "midway", "2 x 2", varied=0.03, alike=-0.12),
            Group(3, "maps", "4 x 4", varied=0.16, alike=1.03),
            Group(2, "maps", "4 x 4", varied=0.04, alike=1.65),
        ),
        midpoint=-2.23 - _MARGIN,
    ),
    "tokens": Recipe(
        groups=(
            Group(4, "summary", "itself", varied=2.9, alike=-0.55),
            Group(4, "maps", "centre", varied=3.17, alike=1.11),
            Group(3, "summary", "itself", varied=-0.15, alike=-0.97),
            Group(3, "maps", "centre", varied=0.16, alike=1.22),
            Group(2, "maps", "centre", varied=-0.11, alike=-0.43),
            Group(2, "maps", "mean", varied=-0.16, alike=-0.84),
            Group(1, "maps", "mean", varied=-0.36, alike=-1.1),
            Group(3, "maps", "3 x 3", varied=-0.06, alike=0.27),
            Group(2, "maps", "4 x 4", varied=-0.16, alike=1.6),
            Group(1, "maps", "3 x 3", varied=-0.24, alike=-0.34),
        ),
        midpoint=-1.52 - _MARGIN,
    ),
    "output": Recipe(
        groups=(
            Group(4, "maps", "centre", varied=1.0, alike=1.0),
            Group(4, "maps", "mean", varied=0.0, alike=0.0),
            Group(4, "maps", "3 x 3", varied=0.0, alike=0.0),
        ),
        midpoint=0.0,
    ),
}


def prior_of(family: str) -> Prior | JointPrior:
    """Returns the prior for the groups of a `Stages.family`."""
    priors = tuple(RECIPES[name].prior for name in family.split(_BETWEEN_FAMILIES))
    return priors[0] if len(priors) == 1 else JointPrior(priors)


def _family(stages: tuple[Stage, ...]) -> str:
    """Names the recipe. A transformer without a class token, such as SigLIP, has a summary only at its end."""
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
    return Stages(tuple(group.read(stages) for group in RECIPES[family].groups), family)


def _as_groups(features: Features) -> Stages:
    if isinstance(features, Stages):
        return features
    if not (is_maps(features) or is_vectors(features)):
        raise wrong_form(features, "maps [N, H, W, C]")
    maps = features if is_maps(features) else features[:, None, None]
    return _read_groups(Outputs(jnp.asarray(maps)))


STAGES = Readout("STAGES", _read_groups, convert=_as_groups)
