"""How far an image is like the labelled ones. A softmax cannot tell, since it only compares the classes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ifr_jax.core.prototypes import unit
from ifr_jax.runtime.blocks import runs_of
from ifr_jax.runtime.precision import full_precision

_MAX_HELD_OUT = 1000
_TAIL_DEVIATIONS = 0.5  # A normal distribution's tail, two deviations out, falls by e over about this many.
_MIN_GAP = 1e-6  # Between two distances, which float32 could not otherwise tell apart.


class Familiarity(NamedTuple):
    """Gives the share of known images that lie further from their nearest labelled image than this one does.

    The distance is 1 - the cosine of pooled features. That of a known image is judged from the labelled ones, each held
    out with its copies. A new image is as likely to fall in any of the M + 1 gaps that M such distances leave, so each
    gap takes an equal share: evenly, or in the last one exponentially.

    Attributes:
        directions: The labelled images' pooled features, at unit length.
        distances: 0, and then the held-out ones in order.
        tail: The distance over which familiarity falls by e, past the last of those.
    """

    directions: Float[Array, "N E"]
    distances: Float[Array, " M+1"]
    tail: Float[Array, ""]

    @full_precision()
    def __call__(self, pooled: Float[Array, "Q E"]) -> Float[Array, " Q"]:
        return self.at(1 - (unit(pooled) @ self.directions.T).max(axis=1))

    def at(self, distance: Float[Array | np.ndarray, " Q"]) -> Float[Array, " Q"]:
        starts, ends = self.distances[:-1], self.distances[1:]
        ahead = jnp.clip((ends - distance[:, None]) / (ends - starts), 0, 1).sum(axis=1)
        beyond = jnp.maximum(distance - self.distances[-1], 0)
        return (ahead + jnp.exp(-beyond / self.tail)) / len(self.distances)

    @classmethod
    def fit(cls, pooled: np.ndarray, copies: np.ndarray) -> "Familiarity | None":
        """Takes each labelled image's features and first copy. It needs two images that differ."""
        if len(np.unique(copies)) < 2:
            return None
        directions = unit_rows(pooled)
        spaced = np.linspace(0, len(pooled) - 1, min(len(pooled), _MAX_HELD_OUT)).astype(int)
        held_out = np.sort(np.maximum(held_out_distances(directions, copies, spaced), 0))
        distances = np.append(0, held_out) + _MIN_GAP * np.arange(len(held_out) + 1)
        # A few images can all be equally far apart, so their distance itself stands in for the unknown spread.
        spread = np.sqrt(held_out.var() + (held_out.mean() / len(held_out)) ** 2) + _MIN_GAP
        return cls(*(jnp.asarray(x, np.float32) for x in (directions, distances, _TAIL_DEVIATIONS * spread)))


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Scales each row to unit length, on the host. A row of zeros stays zero."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def held_out_distances(directions: np.ndarray, copies: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Returns how far each of these labelled images is from the nearest that is no copy of it."""

    def distances(some: np.ndarray) -> np.ndarray:
        is_other = copies[some, None] != copies
        return 1 - np.max(directions[some] @ directions.T, axis=1, where=is_other, initial=-1)

    return np.concatenate([distances(some) for some in runs_of(images, _MAX_HELD_OUT)])
