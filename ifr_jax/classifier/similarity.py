"""How alike images are: which labelled ones are copies of each other, and how familiar a new one is."""

import hashlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ifr_jax.core.prototypes import unit
from ifr_jax.runtime.kernels import runs_of
from ifr_jax.runtime.precision import full_precision

_COARSE_SIDE = 16
_TOLERANCE = 0.05  # Two coarse thumbnails' difference, as a share of their contrast.
_MAX_LEVELS = 16  # And the thumbnails' largest difference anywhere, of 255: a scratch tells two images apart.
_ROUNDING = 1e-3

_NUM_LEVELS = 256
_MAX_COUNTED = 512  # The images from which it is judged which pixel values are rare.
_MAX_COMPARED = 16  # The others with which one image is compared in full.
_MAX_SURVIVING = 0.9  # A landmark that leaves more of the candidates than this share is the last one tried.
_COPY_SHARE, _COPY_ROUNDING = 0.1, 1e-6  # By features, a copy lies within this share of the distance to the next image.

_MAX_HELD_OUT = 1000
_TAIL_DEVIATIONS = 0.5  # A normal distribution's tail, two deviations out, falls by e over about this many.
_MIN_GAP = 1e-6  # Between two distances, which float32 could not otherwise tell apart.


def first_copies(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns for each image the first that looks the same, as a copy does after resizing or compression."""
    exact = _first_equal(thumbnails)
    first = _first_alike(thumbnails, exact)
    # If a whole class looks the same, as flawless parts under a fixed camera do, only exact copies count.
    classes = (first[members] for members in members_of(labels))
    whole_classes = [copies[0] for copies in classes if len(copies) > 2 and len(set(copies)) == 1]
    return np.where(np.isin(first, whole_classes), exact, first)


def link_copies(old_copies: np.ndarray, new_copies: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Returns the first copies of old and new images together, given those within each set and all pooled features.

    It is for old images that have no thumbnails, so a new one is judged by its distance to the nearest old one.
    """
    start = len(old_copies)
    copies = np.concatenate([old_copies, start + new_copies])
    old = unit_rows(vectors[:start])
    for first, direction in zip(start + new_copies, unit_rows(vectors[start:]), strict=True):
        nearest = np.argmax(old @ direction)
        (apart,) = held_out_distances(old, copies[:start], np.array([nearest]))
        if 1 - old[nearest] @ direction <= _COPY_SHARE * apart + _COPY_ROUNDING:
            copies[copies == first] = copies[nearest]
    return copies


def _first_equal(thumbnails: np.ndarray) -> np.ndarray:
    seen: dict[bytes, int] = {}
    digests = (hashlib.sha256(thumbnail.tobytes()).digest() for thumbnail in thumbnails)
    return np.array([seen.setdefault(digest, image) for image, digest in enumerate(digests)])


def _first_alike(thumbnails: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Returns each image's first near copy, given its first exact one, without comparing every pair.

    A copy is close to its original at every pixel. So it is first tested at the original's landmarks, the pixels whose
    values are rarest among all the images. Few pass that, even under a fixed camera.
    """
    values = thumbnails.reshape(len(thumbnails), -1)
    places, marks = _landmarks(thumbnails)
    brightness = values.mean(axis=1)
    first = np.arange(len(thumbnails))
    is_original = np.zeros(len(thumbnails), bool)
    for image, thumbnail in enumerate(thumbnails):
        if exact[image] != image:
            first[image] = first[exact[image]]
            continue
        candidates = _plausible_originals(values[image], np.flatnonzero(is_original[:image]), places, marks)
        if len(candidates) > _MAX_COMPARED:
            gaps = np.abs(brightness[candidates] - brightness[image])
            candidates = np.sort(candidates[np.argpartition(gaps, _MAX_COMPARED)[:_MAX_COMPARED]])
        first[image] = next((other for other in candidates if _look_alike(thumbnail, thumbnails[other])), image)
        is_original[image] = first[image] == image
    return first


def _landmarks(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places and values [rows, N] of each thumbnail's landmarks: one for each row, the rarest first."""
    count, side, *_ = thumbnails.shape
    values = thumbnails.reshape(count, -1)
    everywhere = np.arange(values.shape[1])
    crowds = _count_close(values[:: 1 + count // _MAX_COUNTED])
    places = np.empty((side, count), np.int32)
    for image, own in enumerate(values):
        crowd = crowds[everywhere, own]
        rarest = crowd.reshape(side, -1).argmin(axis=1) + everywhere[:: len(everywhere) // side]
        places[:, image] = rarest[np.argsort(crowd[rarest])]
    return places, values[np.arange(count), places].astype(np.int16)


def _count_close(values: np.ndarray) -> np.ndarray:
    """Given images [N, places], counts those that are close to each level at each place [places, levels]."""
    everywhere = np.arange(values.shape[1])
    counts = np.zeros((len(everywhere), _NUM_LEVELS + 2 * _MAX_LEVELS + 1), np.int16)
    for own in values:
        counts[everywhere, own.astype(int) + _MAX_LEVELS + 1] += 1
    below = counts.cumsum(axis=1, dtype=np.int16)
    return below[:, -_NUM_LEVELS:] - below[:, :_NUM_LEVELS]


def _plausible_originals(own: np.ndarray, candidates: np.ndarray, places: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Returns the candidates at whose landmarks an image's own values are close to theirs."""
    for place, mark in zip(places, marks, strict=True):
        before = len(candidates)
        candidates = candidates[np.abs(own[place[candidates]] - mark[candidates]) <= _MAX_LEVELS]
        if len(candidates) >= _MAX_SURVIVING * before:
            break
    return candidates


def _look_alike(one: np.ndarray, other: np.ndarray) -> bool:
    if np.abs(one.astype(np.int16) - other).max() > _MAX_LEVELS:
        return False
    coarse = _coarse(np.stack([one, other]))
    contrast = coarse.var(axis=1).sum(axis=1).min() * coarse.shape[1]
    return bool(np.sum((coarse[0] - coarse[1]) ** 2) <= _TOLERANCE**2 * contrast + _ROUNDING)


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the mean colours [N, cells, 3]."""
    count, side, *_ = thumbnails.shape
    step = side // _COARSE_SIDE
    rows = thumbnails.reshape(count, _COARSE_SIDE, step, -1).mean(axis=2)
    return rows.reshape(count, -1, step, 3).mean(axis=2)


class Familiarity(NamedTuple):
    """Gives the share of known images that lie further from their nearest labelled image than this one does.

    A softmax cannot tell this, since it only compares the classes.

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


def members_of(groups: np.ndarray) -> list[np.ndarray]:
    """Returns the numbers of each group's images, in order, given each image's group."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, 1 + np.flatnonzero(np.diff(groups[order])))
