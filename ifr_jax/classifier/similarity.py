"""How alike images are: which labelled ones are copies of each other, and how familiar a new one is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ifr_jax.core.prototypes import unit
from ifr_jax.features.signatures import NUM_SUMS
from ifr_jax.runtime.kernels import runs_of
from ifr_jax.runtime.precision import full_precision

_TOLERANCE = 0.1  # Two copies' root mean squared difference, as a share of their contrast.
_MAX_LEVELS = 5  # And the same, of 255.
_SCRATCH = 3  # A cell that differs by more levels, and by so many times as much as most, tells two images apart.
_ROUNDING = 1e-3
_MAX_COMPARED = 16  # The others with which one image is compared cell by cell.
_ROWS_AT_ONCE = 256

_MAX_HELD_OUT, _PADDING_STEP = 1000, 128
_TAIL_DEVIATIONS = 0.5  # A normal distribution's tail, two deviations out, falls by e over about this many.
_MIN_GAP = 1e-6  # Between two distances, which float32 could not otherwise tell apart.


def first_copies(sketches: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns for each image the first that looks the same, as a copy does after resizing or compression."""
    everything = np.arange(len(sketches))
    first, sums = everything.copy(), sketches[:, 1:] - sketches[:, 1:].mean(axis=0)
    squares = np.sum(sums**2, axis=1)
    for some in runs_of(everything, _ROWS_AT_ONCE):
        mean_squares = (squares[some, None] + squares - 2 * sums[some] @ sums.T) / sums.shape[1]
        for image, own in zip(some, mean_squares, strict=True):
            near = np.flatnonzero((own[:image] <= _MAX_LEVELS**2) & (first == everything)[:image])
            nearest = near[np.argsort(own[near])[:_MAX_COMPARED]]
            first[image] = next((other for other in nearest if _look_alike(sketches[image], sketches[other])), image)
    # If a whole class looks the same, as flawless parts under a fixed camera do, none of it counts as a copy.
    classes = (first[members] for members in members_of(labels))
    whole_classes = [copies[0] for copies in classes if len(copies) > 2 and len(set(copies)) == 1]
    return np.where(np.isin(first, whole_classes), everything, first)


def _look_alike(one: np.ndarray, other: np.ndarray) -> bool:
    contrast = min(one[0], other[0])
    by_cell = np.mean((one[1:] - other[1:]).reshape(-1, NUM_SUMS) ** 2, axis=1)
    is_scratched = by_cell.max() > max(_MAX_LEVELS**2, _SCRATCH**2 * np.quantile(by_cell, 0.75))
    return by_cell.mean() <= min(_TOLERANCE * contrast, _MAX_LEVELS) ** 2 + _ROUNDING and not is_scratched


class Familiarity(NamedTuple):
    """Gives the share of known images that lie further from their nearest labelled image than this one does.

    A softmax cannot tell this, since it only compares the classes.

    The distance is 1 - the cosine of pooled features, and grows as the image's best logit leads the mean by less than a
    labelled image's can. A new class of the same kind looks like the known ones, but seldom like just one of them.

    The distance of a known image is judged from the labelled ones, each held out with its cluster. A new image is as
    likely to fall in any of the M + 1 gaps that M such distances leave, so each gap takes an equal share: evenly, or in
    the last one exponentially.

    Attributes:
        directions: The labelled images' pooled features, at unit length.
        distances: 0, and then the held-out ones in order.
        tail: The distance over which familiarity falls by e, past the last of those.
        best_lead, lead_weight: The greatest held-out lead, and the distance that each unit short of it adds.
    """

    directions: Float[Array, "N E"]
    distances: Float[Array, " M+1"]
    tail: Float[Array, ""]
    best_lead: Float[Array, ""]
    lead_weight: Float[Array, ""]

    @full_precision()
    def __call__(self, pooled: Float[Array, "Q E"], logits: Float[Array, "Q K"]) -> Float[Array, " Q"]:
        distance = 1 - (unit(pooled) @ self.directions.T).max(axis=1)
        return self.at(distance + self.lead_weight * jnp.maximum(self.best_lead - lead_of(logits), 0))

    def at(self, distance: Float[Array | np.ndarray, " Q"]) -> Float[Array, " Q"]:
        starts, ends = self.distances[:-1], self.distances[1:]
        ahead = jnp.clip((ends - distance[:, None]) / (ends - starts), 0, 1).sum(axis=1)
        beyond = jnp.maximum(distance - self.distances[-1], 0)
        return (ahead + jnp.exp(-beyond / self.tail)) / len(self.distances)

    @classmethod
    def fit(cls, pooled: np.ndarray, clusters: np.ndarray, leads: np.ndarray, worth: float) -> "Familiarity | None":
        """Takes each labelled image's features, cluster and held-out lead or NaN. It needs two clusters.

        A deviation of the leads counts `worth` times as much as one of the cosines.
        """
        if len(np.unique(clusters)) < 2:
            return None
        directions, best_lead, lead_weight = unit_rows(pooled), 0.0, 0.0
        spaced = np.linspace(0, len(pooled) - 1, min(len(pooled), _MAX_HELD_OUT)).astype(int)
        held_out = np.maximum(held_out_distances(directions, clusters, spaced), 0)
        if worth:
            best_lead, lead_weight = np.nanmax(leads), worth * held_out.std() / (np.nanstd(leads) + _MIN_GAP)
            held_out += lead_weight * (best_lead - np.nan_to_num(leads[spaced], nan=np.nanmean(leads)))
        distances = np.concatenate([np.zeros(1), np.sort(held_out)]) + _MIN_GAP * np.arange(len(held_out) + 1)
        # A few images can all be equally far apart, so their distance itself stands in for the unknown spread.
        spread = np.sqrt(held_out.var() + (held_out.mean() / len(held_out)) ** 2) + _MIN_GAP
        parts = directions, distances, _TAIL_DEVIATIONS * spread, best_lead, lead_weight
        return cls(*(jax.device_put(np.asarray(x, np.float32)) for x in parts))  # `jnp.asarray` compiles each shape.

    def padded(self) -> tuple["Familiarity", float]:
        """Returns it in shapes that one more image seldom changes, and the factor that undoes this in its answers.

        It repeats some directions, and gains gaps below 0, in which no image falls.
        """
        directions, distances = np.asarray(self.directions), np.asarray(self.distances)
        directions = np.pad(directions, [(0, -len(directions) % _PADDING_STEP), (0, 0)], "edge")
        longer = np.concatenate([np.arange(-(-len(distances) % _PADDING_STEP), 0, dtype=np.float32), distances])
        own = self._replace(directions=jax.device_put(directions), distances=jax.device_put(longer))
        return own, len(longer) / len(distances)

    def of_labelled(self, images: np.ndarray, clusters: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Returns the familiarity of some labelled images as if each cluster were new, given their held-out logits."""
        distances = held_out_distances(np.asarray(self.directions), clusters, images)
        return np.asarray(self.at(distances + self.lead_weight * (self.best_lead - lead_of(logits))))


def lead_of(logits: Any) -> Any:
    """Returns how far each image's best logit lies above its mean one."""
    return logits.max(axis=1) - logits.mean(axis=1)


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Scales each row to unit length, on the host. A row of zeros stays zero."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def held_out_distances(directions: np.ndarray, clusters: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Returns how far each of these labelled images is from the nearest of another cluster."""

    def distances(some: np.ndarray) -> np.ndarray:
        is_other = clusters[some, None] != clusters
        return 1 - np.max(directions[some] @ directions.T, axis=1, where=is_other, initial=-1)

    return np.concatenate([distances(some) for some in runs_of(images, _MAX_HELD_OUT)])


def members_of(groups: np.ndarray) -> list[np.ndarray]:
    """Returns the numbers of each group's images, in order, given each image's group."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, 1 + np.flatnonzero(np.diff(groups[order])))
