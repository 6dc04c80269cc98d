"""Which labelled images were taken in one sitting, as the user says or as they look, and how that flatters a test.

Two shots of one object on one day are far more alike than two images of a class usually are. A classifier that has seen
one of them proves nothing by labelling the other, so they are held out together.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse.csgraph

from ifr_jax.classifier.examples import NO_GROUP
from ifr_jax.classifier.inputs import Labelled, read_labelled
from ifr_jax.classifier.similarity import members_of, unit_rows
from ifr_jax.errors import InputError
from ifr_jax.runtime.kernels import runs_of

BY_FOLDER = "folder"

# A gap is two classmates' squared distance, over that from them to the nearest image of another class.
_LINKED = 0.6  # Classmates with a smaller gap are held out together.
_NEAR, _APART = 0.5, 1.0  # Between these gaps, two classmates go from seeming of one sitting to seeming of two.
_SURELY_NEAR = 0.25
_MOST_HELD = 0.75  # Of a class. Without a larger cluster, it would be learned from a few strays.
_USUAL_EXPOSURE, _FULL_EXPOSURE = 0.23, 0.64  # Of unrelated images, and of one sitting a class.
_ROWS_AT_ONCE = 256
_TINY = 1e-9


def read_grouped(images: Any, labels: Any, groups: Any, limit: int) -> Labelled:
    """Lists labelled images with the hash of each one's group. `groups` is as for `Classifier.fit`."""
    try:
        labelled = read_labelled(images, labels, "train", limit)
    except InputError:
        if not (isinstance(groups, str) and groups == BY_FOLDER and labels is None):
            raise
        labelled = _read_with("class_depth=1", images, limit)  # The inner folders are then sittings, not classes.
    if groups is None:
        return labelled
    names = _named_groups(groups, labelled, images, limit) if isinstance(groups, str) else list(groups)
    if len(names) != len(labelled.images):
        raise InputError(f"There are {len(labelled.images)} images and {len(names)} groups; give one group for each.")
    return labelled._replace(groups=list(map(_hashed, names)))


def _read_with(option: str, images: Any, limit: int) -> Labelled:
    given = images if isinstance(images, list | tuple) else [images]
    return read_labelled([f"{source}@{option}" for source in given], None, "train", limit)


def _named_groups(rule: str, labelled: Labelled, images: Any, limit: int) -> Sequence[Any]:
    """Returns each image's folder, its cell in a column, or the part of its name that a regular expression finds."""
    paths = [image.name for image in labelled.images]
    if rule == BY_FOLDER and all(map(os.path.dirname, paths)):
        return [os.path.dirname(os.path.abspath(path)) for path in paths]
    with contextlib.suppress(InputError):
        if labelled.layout is not None:
            column = _read_with(f"label_column={rule}@spelling=exact", images, limit)
            cells = {image.name: cell for image, cell in zip(column.images, column.labels, strict=True)}
            return [cells.get(path) for path in paths]
    if re.fullmatch(r"[\w ]*", rule):
        raise InputError(
            f"Cannot group by {rule!r}, since the images are not listed with such a column, or in folders."
        )
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise InputError(f"Cannot group by {rule!r}, which is no column and no regular expression: {error}.") from error
    found = [pattern.search(path.replace(os.sep, "/") if "/" in rule else os.path.basename(path)) for path in paths]
    if None in found:
        raise InputError(
            f"Cannot group by {rule!r}, which is no column and is not found in {paths[found.index(None)]}; "
            "a regular expression reads the file's name, or with a / its whole path."
        )
    return [match.groups() or match[0] for match in found if match]


def _hashed(group: Any) -> bytes:
    """A group is stored as a hash, since its name may be a path or a person's."""
    is_missing = group is None or str(group) in ("", "nan", "<NA>", "NaT")
    return NO_GROUP if is_missing else hashlib.sha256(ascii(str(group)).encode()).digest()[: len(NO_GROUP)]


class Sittings:
    """The gaps between labelled classmates. Those of one group have none, and those of two groups are far apart."""

    def __init__(
        self, looks: Sequence[np.ndarray], labels: np.ndarray, copies: np.ndarray, groups: list[bytes]
    ) -> None:
        """Takes features [N, _] of one or more depths, which count alike; and each image's first copy and group."""
        centred = [x - x.mean(axis=0) for x in map(unit_rows, looks)]
        self._points = np.hstack([x / np.sqrt(np.sum(x**2) / len(x) + _TINY) for x in centred])
        self._squares = np.sum(self._points**2, axis=1)
        self._labels, self._copies, self._everything = labels, copies, np.arange(len(labels))
        _, firsts, which = np.unique([group.hex() for group in groups], return_index=True, return_inverse=True)
        self._is_grouped = np.array([group != NO_GROUP for group in groups])
        self._groups = np.where(self._is_grouped, firsts[which], self._everything)
        self._to_rivals = np.concatenate(
            [self._nearest_rivals(some) for some in runs_of(self._everything, _ROWS_AT_ONCE)]
        )

    def clusters(self) -> np.ndarray:
        """Returns a number for each image, which those of one sitting share."""
        clusters = _joined(self._copies, self._everything, self._groups)
        for some, classmates, gaps in self._gaps():
            rows, columns = np.nonzero(gaps < _LINKED)
            clusters = _joined(clusters, some[rows], classmates[columns]) if len(rows) else clusters
        return clusters

    def held_whole(self, clusters: np.ndarray) -> np.ndarray:
        """Tells for each image whether its class can spare its whole cluster."""
        sizes = np.zeros(len(clusters))
        for classmates in members_of(self._labels):
            _, which, counts = np.unique(clusters[classmates], return_inverse=True, return_counts=True)
            sizes[classmates] = counts[which] / len(classmates)
        return np.where(self._is_grouped, sizes < 1, sizes <= _MOST_HELD)

    def exposure(self, folds: np.ndarray) -> tuple[float, bool]:
        """Returns `Report.exposure` and `is_one_sitting`, by each held-out image's gap to its fitted classmates.

        Clusters are imperfect, so without groups its gap to any classmate counts too.
        """
        to_any, to_fitted = np.empty((2, len(folds)))
        for some, classmates, gaps in self._gaps():
            to_any[some] = gaps.min(axis=1)
            to_fitted[some] = gaps.min(axis=1, where=folds[some, None] != folds[classmates], initial=np.inf)
        gaps = np.array([to_fitted, np.where(self._is_grouped, to_fitted, to_any)])[:, folds >= 0]
        if not gaps.size:
            return 0.0, False
        exposure = np.sqrt(np.interp(gaps, (_NEAR, _APART), (1, 0)).mean(axis=1).prod())
        share = np.interp(exposure, (_USUAL_EXPOSURE, _FULL_EXPOSURE), (0, 1))
        return float(share), bool(np.median(gaps[0]) < _SURELY_NEAR)

    def _distances(self, some: np.ndarray, others: np.ndarray | slice) -> np.ndarray:
        products = self._points[some] @ self._points[others].T
        return np.maximum(self._squares[some, None] + self._squares[others] - 2 * products, _TINY)

    def _nearest_rivals(self, some: np.ndarray) -> np.ndarray:
        """With only one class there is no measure of nearness, so every gap is vast."""
        is_rival = self._labels[some, None] != self._labels
        return np.nan_to_num(
            self._distances(some, slice(None)).min(axis=1, where=is_rival, initial=np.inf), posinf=_TINY
        )

    def _gaps(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields some images, their classmates, and the gaps between them. Copies, which are one image, have no gap."""
        for classmates in members_of(self._labels):
            for some in runs_of(classmates, _ROWS_AT_ONCE):
                gaps = self._distances(some, classmates) / np.sqrt(
                    np.outer(self._to_rivals[some], self._to_rivals[classmates])
                )
                gaps[np.outer(self._is_grouped[some], self._is_grouped[classmates])] = np.inf
                gaps[self._groups[some, None] == self._groups[classmates]] = 0
                gaps[self._copies[some, None] == self._copies[classmates]] = np.inf
                yield some, classmates, gaps


def _joined(clusters: np.ndarray, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Merges the clusters of each pair of images."""
    links = scipy.sparse.coo_array((np.ones(len(ones)), (clusters[ones], clusters[others])), (len(clusters),) * 2)
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][clusters]
