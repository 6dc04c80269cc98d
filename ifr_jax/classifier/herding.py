"""MaxHerding (Bae, Noh and Sutherland, ECCV 2024): picks images so that every other has a near one among them.

With a Gaussian kernel k on unit vectors, the coverage of an image is its greatest k to a picked or labelled image. Each
pick is the image that adds most to the sum of coverages. Here each is then reconsidered, given all the others.
"""

import numpy as np

from ifr_jax.runtime.blocks import runs_of

_SHARPNESS = 2  # So that k = exp(-the squared distance).
_ROUNDS = 2
_ROWS_AT_ONCE = 32


def gaussian_kernel(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns k [N, M] between two sets of unit vectors."""
    return np.exp(_SHARPNESS * (vectors @ others.T - 1))


def herd(kernel: np.ndarray, labelled: np.ndarray, count: int, rounds: int = _ROUNDS) -> list[int]:
    """Returns columns of a kernel [images to cover, candidates], given how far labelled images cover those already."""
    coverage = _Coverage(kernel, labelled)
    picked, columns = np.full(count, -1), np.zeros((count, len(kernel)), kernel.dtype)
    is_free = np.ones(kernel.shape[1], bool)
    for turn in np.tile(np.arange(count), 1 + rounds):
        if picked[turn] >= 0:
            is_free[picked[turn]] = True
            own = np.flatnonzero(columns[turn] >= coverage.levels)
            columns[turn] = 0
            coverage.change(own, np.maximum(labelled[own], columns[:, own].max(axis=0)))
        picked[turn] = np.where(is_free, coverage.gains, -np.inf).argmax()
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
        for some, new in zip(runs_of(images, _ROWS_AT_ONCE), runs_of(levels, _ROWS_AT_ONCE), strict=True):
            rows = self._kernel[some]
            self.gains += _excess(rows, new) - _excess(rows, self.levels[some])
            self.levels[some] = new


def _excess(rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.maximum(rows - levels[:, None], 0).sum(axis=0, dtype=np.float64)
