"""Finds images that look the same."""

import numpy as np

from ifr_jax.runtime.threads import chunks

_COARSE_SIDE = 16
_TOLERANCE = 0.05  # Two coarse thumbnails' difference, as a share of their contrast.
_MAX_LEVELS = 16  # And the thumbnails' largest difference anywhere, of 255: a scratch tells two images apart.
_ROUNDING = 1e-3
_ROWS_AT_ONCE = 256


def first_copies(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns for each image the first that looks the same, as a copy does after resizing or compression."""
    first = _first_alike(thumbnails)
    # If a whole class looks the same, as flawless parts under a fixed camera do, only exact copies count.
    classes = (first[labels == label] for label in np.unique(labels))
    swallowing = [copies[0] for copies in classes if len(copies) > 2 and len(set(copies)) == 1]
    exact: dict[bytes, int] = {}
    for image in np.flatnonzero(np.isin(first, swallowing)).tolist():
        first[image] = exact.setdefault(thumbnails[image].tobytes(), image)
    return first


def _first_alike(thumbnails: np.ndarray) -> np.ndarray:
    count, side, *_ = thumbnails.shape
    cells = thumbnails.reshape(count, _COARSE_SIDE, side // _COARSE_SIDE, _COARSE_SIDE, side // _COARSE_SIDE, 3)
    coarse = cells.mean(axis=(2, 4)).reshape(count, -1, 3)
    contrast = coarse.var(axis=1).sum(axis=1) * coarse.shape[1]
    rows = coarse.reshape(count, -1)
    squares = np.sum(rows**2, axis=1)

    def is_close_everywhere(one: int, other: int) -> bool:
        return np.abs(thumbnails[one].astype(int) - thumbnails[other]).max() <= _MAX_LEVELS

    first = np.arange(count)
    for block in chunks(range(count), _ROWS_AT_ONCE):
        distances = squares[block][:, None] + squares - 2 * rows[block] @ rows.T
        is_near = distances <= _TOLERANCE**2 * np.minimum(contrast[block][:, None], contrast) + _ROUNDING
        for image, row in zip(block, is_near, strict=True):
            originals = np.flatnonzero(row[:image] & (first[:image] == np.arange(image))).tolist()
            first[image] = next((other for other in originals if is_close_everywhere(other, image)), image)
    return first
