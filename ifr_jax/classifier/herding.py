"""MaxHerding (Bae, Noh and Sutherland, ECCV 2024): picks images so that every other has a near one among them.

With a Gaussian kernel k on unit vectors, the coverage of image n is its greatest k to a picked or labelled image. Each
pick is the image that adds most to the sum of coverages. Here each is then reconsidered, given all the others.
"""

import heapq

import numpy as np

from ifr_jax.runtime.blocks import runs_of

_SHARPNESS = 2  # So that k = exp(-the squared distance).
_MAX_ROUNDS = 2
_MAX_WORK = 2**32  # The values of the kernel that reconsidering may read.
_ROWS_AT_ONCE = 1024


def gaussian_kernel(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns k [N, M] between two sets of unit vectors."""
    return np.exp(_SHARPNESS * (vectors @ others.T - 1))


def herd(kernel: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
    """Returns rows of a kernel [candidates, images to cover], given how far labelled images cover those already."""
    picked = _greedy(kernel, covered, count)
    for _ in range(min(_MAX_ROUNDS, _MAX_WORK // (count * (kernel.size + count * len(covered))))):
        for turn in range(count):
            others = picked[:turn] + picked[turn + 1 :]
            gains = _gains(kernel, np.maximum(covered, kernel[others].max(axis=0, initial=0)))
            gains[others] = -1
            picked[turn] = int(gains.argmax())
    return picked


def _greedy(kernel: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
    """A gain can only fall, so a candidate is looked at again only when its last known gain is the greatest."""
    queue = [(-gain, row) for row, gain in enumerate(_gains(kernel, covered).tolist())]
    heapq.heapify(queue)
    picked: list[int] = []
    while len(picked) < count:
        _, row = heapq.heappop(queue)
        entry = (-np.maximum(kernel[row] - covered, 0).sum().item(), row)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            picked.append(row)
            covered = np.maximum(covered, kernel[row])
    return picked


def _gains(kernel: np.ndarray, covered: np.ndarray) -> np.ndarray:
    return np.concatenate([np.maximum(run - covered, 0).sum(axis=1) for run in runs_of(kernel, _ROWS_AT_ONCE)])
