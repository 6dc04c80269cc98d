"""Picks the unlabelled images that are most worth labelling, by MaxHerding (Bae, Noh and Sutherland, ECCV 2024).

With a Gaussian kernel k on unit vectors, the coverage of an image is its greatest k to a picked or labelled image. Each
pick is the image that adds most to the sum of coverages. Here each is then reconsidered, given all the others.
"""

import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ifr_jax.backbones.contract import Backbone
from ifr_jax.classifier.inputs import choose_decoding
from ifr_jax.classifier.predicting import Model, with_features
from ifr_jax.classifier.similarity import unit_rows
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Source
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods.pyramid_features import STAGES
from ifr_jax.runtime.kernels import runs_of
from ifr_jax.runtime.progress import activity

_TIE = 1e-4  # Two images that cover only each other gain alike. The first wins, so that rounding does not decide.
_SHARPNESS = 2  # So that k = exp(-the squared distance).
_ROUNDS = 2
_KERNEL_ROWS_AT_ONCE = 32
_NUM_GROUPS = 4  # Pyramid's first groups are those that say most about an image's subject.
_MAX_COVERED, _MAX_KERNEL_VALUES = 4096, 2**28  # In a larger pool, a random sample stands for the images to cover.
_ROWS_AT_ONCE = 1024
_SAME_IMAGE = 1 - 1e-5  # The kernel between two embeddings of one image.

_log = logging.getLogger(__name__)


def suggest_images(images: Sequence[Source], count: int, known: Model | Backbone) -> tuple[list[int], list[InputError]]:
    """Returns the places of the picked images, and the errors of any that cannot be read.

    It passes over repeats, and images that a model has already. All are embedded as a later fit would embed them.
    """
    if not images:
        raise InputError("There are no images to choose among; give some.")
    labelled: Features | None = None
    if isinstance(known, Model):
        embedder, decoding = known.embedder, known.decoding
        has_groups = known.support is not None and known.method.needs.representation == STAGES
        readout, labelled = (STAGES, known.support_features()) if has_groups else (POOLED, known.vectors)
    else:
        embedder, decoding, readout = Embedder(known), choose_decoding(images, known.preprocessing), STAGES

    def choose(store: FeatureStore, readable: np.ndarray) -> tuple[list[int], list[InputError]]:
        unreadable = [error for _, error in sorted(store.unreadable.items())]
        if not len(readable):
            raise unreadable[0]
        _, firsts = np.unique(np.array(store.hashes.of(readable)), return_index=True)
        with activity("choosing"):
            picked = pick(lambda some: store.read(some, readout), readable[np.sort(firsts)], count, labelled)
        return picked, unreadable

    picked, unreadable = with_features(images, embedder, decoding, [readout, POOLED], choose)
    if len(picked) < count:
        _log.warning("There are only %d distinct images that are not labelled already.", len(picked))
    return picked, unreadable


def pick(
    read: Callable[[np.ndarray], Features], pool: np.ndarray, count: int, labelled: Features | None = None
) -> list[int]:
    """Returns up to `count` of a pool's images, given a function from some images to their features."""
    num_covered = min(len(pool), _MAX_COVERED, _MAX_KERNEL_VALUES // len(pool))
    sample = np.sort(np.random.default_rng(0).choice(pool, num_covered, replace=False))
    sampled = read(sample)
    seen = [_groups(features) for features in (sampled, labelled) if features is not None]
    centres = [np.vstack(parts).mean(axis=0) for parts in zip(*seen, strict=True)]

    def vectors(features: Features) -> np.ndarray:
        placed = [unit_rows(group - centre) for group, centre in zip(_groups(features), centres, strict=True)]
        return unit_rows(np.hstack(placed))

    to_cover = vectors(sampled)
    known = to_cover[:0] if labelled is None else vectors(labelled)
    kernel, candidates = np.empty((num_covered, len(pool)), np.float32), list[int]()
    for some in runs_of(pool, _ROWS_AT_ONCE):
        own = vectors(read(some))
        is_new = _coverage(own, known) < _SAME_IMAGE
        kernel[:, len(candidates) :][:, : is_new.sum()] = _gaussian_kernel(to_cover, own[is_new])
        candidates += some[is_new].tolist()
    if not candidates:
        return []
    columns = herd(kernel[:, : len(candidates)], _coverage(to_cover, known), min(count, len(candidates)))
    return [candidates[column] for column in columns]


def _groups(features: Features) -> list[np.ndarray]:
    """Returns the first of Pyramid's groups, or the pooled vectors alone, at unit length."""
    return [unit_rows(group) for group in jax.tree.leaves(features)[:_NUM_GROUPS]]


def _coverage(vectors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns each vector's greatest k to a known one, or 0."""
    runs = runs_of(vectors, _ROWS_AT_ONCE)
    return np.concatenate([_gaussian_kernel(run, known).max(axis=1, initial=0) for run in runs])


def _gaussian_kernel(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns k [N, M] between two sets of unit vectors."""
    return np.exp(_SHARPNESS * (vectors @ others.T - 1))


def herd(kernel: np.ndarray, labelled: np.ndarray, count: int, rounds: int = _ROUNDS) -> list[int]:
    """Picks columns of a kernel [images to cover, candidates], given each row's coverage by labelled images."""
    coverage = _Coverage(kernel, labelled)
    picked, columns = np.full(count, -1), np.zeros((count, len(kernel)), kernel.dtype)
    is_free = np.ones(kernel.shape[1], bool)
    for turn in np.tile(np.arange(count), 1 + rounds):
        if picked[turn] >= 0:
            is_free[picked[turn]] = True
            own = np.flatnonzero(columns[turn] >= coverage.levels)
            columns[turn] = 0
            coverage.change(own, np.maximum(labelled[own], columns[:, own].max(axis=0)))
        gains = np.where(is_free, coverage.gains, -np.inf)
        picked[turn] = np.argmax(gains >= gains.max() - _TIE)
        is_free[picked[turn]], columns[turn] = False, kernel[:, picked[turn]]
        own = np.flatnonzero(columns[turn] > coverage.levels)
        coverage.change(own, columns[turn, own])
    return picked.tolist()


class _Coverage:
    """Each image's coverage, and what each candidate would add to their sum.

    One pick changes the coverage of few images, so a whole round reads the kernel only about twice.
    """

    def __init__(self, kernel: np.ndarray, levels: np.ndarray) -> None:
        self._kernel = kernel
        self.levels, self.gains = np.full(len(kernel), np.inf, kernel.dtype), np.zeros(kernel.shape[1])
        self.change(np.arange(len(kernel)), levels)

    def change(self, images: np.ndarray, levels: np.ndarray) -> None:
        for some, new in zip(runs_of(images, _KERNEL_ROWS_AT_ONCE), runs_of(levels, _KERNEL_ROWS_AT_ONCE), strict=True):
            rows = self._kernel[some]
            self.gains += _excess(rows, new) - _excess(rows, self.levels[some])
            self.levels[some] = new


def _excess(rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.maximum(rows - levels[:, None], 0).sum(axis=0, dtype=np.float64)
