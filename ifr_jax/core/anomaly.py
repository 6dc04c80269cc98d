"""How badly the patches of good images explain each patch of a new image.

A patch's distance is 1 - its cosine to the nearest good patch, and an image's score is the mean of its few largest, as
in PatchCore (Roth et al., CVPR 2022) and AnomalyDINO (Damm et al., WACV 2025). Unlike the latter, this sees each patch
twice: closely in the middle of the network, where it still tells of its own surface, and at the network's end in a
small overview of the whole image, which tells what it is part of. It finds a plain background by its colour.

Each function takes one image. Whitened distance and reconstruction from many patches did no better on the tuning sets.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ifr_jax.core.outputs import Outputs, Readout
from ifr_jax.core.prototypes import unit

BACKGROUND_WEIGHT = 0.25
"""Dust beside a part would otherwise outscore the defects on it."""

_DEPTHS = (1 / 2, 2 / 3)  # As shares of the stages. Under `jit`, the later ones are not computed.
_OVERVIEW_WEIGHT = 0.7
_NUM_WORST = 4
_PART_CONTRAST = 0.2  # From this on a patch counts in full. Up to half of it, as in a shadow, it is background.
_PLAIN_CONTRAST = 0.05
_PLAIN_RIM, _LEAST_PART = 0.8, 0.03  # The shares of the rim that must be background, and of the image that must not.
_FARTHEST = 2.0


def _read_patches(outputs: Outputs) -> Float[Array, "N H W C"]:
    """Joins the middle stages on the coarsest of their grids."""
    stages = [stage.maps for stage in outputs.stages] or [outputs.maps]
    chosen = [stages[number - 1] for number in sorted({max(1, round(depth * len(stages))) for depth in _DEPTHS})]
    return _joined([unit(cell_means(own, *chosen[-1].shape[1:3])) for own in chosen])


PATCHES = Readout("patches", _read_patches)
"""A unit vector for each patch."""


def with_overview(patches: Float[Array, "H W C"], overview: Float[Array, "h w D"]) -> Float[Array, "H W E"]:
    """Joins each patch with the last map of the whole image at its place."""
    at_patches = jax.image.resize(unit(overview), (*patches.shape[:2], overview.shape[2]), "linear")
    return _joined([patches, _OVERVIEW_WEIGHT * unit(at_patches)])


def _joined(maps: list[Array]) -> Array:
    """Returns unit vectors along the maps' sum; or if their widths differ, along the maps side by side."""
    is_alike = len({own.shape for own in maps}) == 1
    return unit(sum(maps[1:], maps[0]) if is_alike else jnp.concatenate(maps, axis=-1))


def cell_means(values: Float[Array, "*N h w C"], rows: int, columns: int) -> Float[Array, "*N H W C"]:
    """Cuts images or maps into a grid, and returns the mean of each cell."""

    def shares(old: int, new: int) -> np.ndarray:
        is_inside = np.arange(new)[:, None] == np.arange(old) * new // old
        return (is_inside / is_inside.sum(axis=1, keepdims=True)).astype(np.float32)

    height, width = values.shape[-3:-1]
    if (height, width) == (rows, columns):
        return values
    return jnp.einsum("Hh,...hwc,Ww->...HWc", shares(height, rows), values, shares(width, columns))


def contrasts(pixels: Float[Array, "h w 3"], rows: int, columns: int) -> Float[Array, "H W"]:
    """Returns how far each patch's pixels, which run from 0 to 1, are from the mean colour of the image's rim."""
    rim = _rim(rows, columns).astype(np.float32)[..., None]
    colour = jnp.sum(rim * cell_means(pixels, rows, columns), axis=(0, 1)) / rim.sum()
    squares = jnp.mean((pixels - colour) ** 2, axis=-1, keepdims=True)
    return jnp.sqrt(cell_means(squares, rows, columns)[..., 0])


def part_weights(contrast: Float[Array, "H W"]) -> Float[Array, "H W"]:
    """Returns 1 for the patches of a part, falling to `BACKGROUND_WEIGHT` for those of a plain background."""
    return jnp.clip((contrast / _PART_CONTRAST) ** 2, BACKGROUND_WEIGHT, 1)


def has_plain_background(contrast: Float[Array, "H W"]) -> Bool[Array, ""]:
    """Tells whether an image shows a part that stands out from a plain background. A texture does not."""
    is_plain, is_part = contrast[_rim(*contrast.shape)] <= _PLAIN_CONTRAST, contrast > _PART_CONTRAST
    return (is_plain.mean() >= _PLAIN_RIM) & (is_part.mean() >= _LEAST_PART)


def _rim(rows: int, columns: int) -> np.ndarray:
    is_rim = np.ones((rows, columns), bool)
    is_rim[1:-1, 1:-1] = False
    return is_rim


def patch_distances(
    patches: Float[Array, "*P C"], bank: Float[Array, "C M"], mask: Bool[Array, " M"] | None = None
) -> Float[Array, "*P"]:
    """Returns 1 - each patch's cosine to the nearest column of the bank, of those where the mask is true."""
    cosines = patches @ bank
    if mask is not None:
        cosines -= _FARTHEST * ~mask
    return jnp.maximum(1 - cosines.max(axis=-1), 0)


def image_score(distances: Float[Array, "*P"]) -> Float[Array, ""]:
    """Returns the mean of the few largest distances. It does not sort them, which an exported graph could not."""
    left, count = distances.ravel(), min(_NUM_WORST, distances.size)
    total, wanted = jnp.zeros(()), jnp.asarray(count, left.dtype)
    for _ in range(count):
        is_largest = (left == left.max()).astype(left.dtype)
        taken = jnp.minimum(is_largest.sum(), wanted)
        total, wanted, left = total + taken * left.max(), wanted - taken, left * (1 - is_largest)
    return total / count
