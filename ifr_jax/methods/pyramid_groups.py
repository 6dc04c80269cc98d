"""Pyramid's readout: which groups of features it takes from a backbone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.core.readouts import Readout, is_maps, is_vectors, wrong_form
from ifr_jax.core.shapes import Features, Maps
from ifr_jax.runtime.precision import callers_precision

_NUM_QUARTERS = 4
_MIN_VARIANCE = 1e-12  # Under the root.
_BETWEEN_FAMILIES = "+"


class Stages(struct.PyTreeNode):
    """Groups of features, each with its own number of channels.

    Attributes:
        family: Their key in `GROUPS`, or for a joint backbone each member's, as in "tokens+four stages". Saved
            classifiers rely on that, so other groups need a new name.
    """

    groups: tuple[Float[Array, "N _D"], ...]
    family: str = struct.field(pytree_node=False)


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
