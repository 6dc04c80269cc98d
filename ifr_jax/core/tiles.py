"""Work on many images, a block or a pair of blocks at a time. The backward pass recomputes each."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_TILE_SIDE = 512  # In tokens. A smaller tile slows the matrix product; a larger one repeats more of the diagonal.


def in_blocks(function: Callable[[jax.Array], Any], images: jax.Array, size: int) -> Any:
    """Applies a function of a batch to all images, `size` of them at a time."""
    if len(images) <= size:
        return function(images)
    whole = len(images) - len(images) % size
    function = jax.checkpoint(function, prevent_cse=False)
    results = jax.lax.map(function, images[:whole].reshape(whole // size, size, *images.shape[1:]))
    results = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)
    if whole == len(images):
        return results
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), results, function(images[whole:]))


def pool_pairs(
    score: Callable[[Any, Any], jax.Array], pool: Callable[[jax.Array, int], jax.Array], images: Any
) -> jax.Array:
    """Scores every token against every other, and pools over the tokens of one image of each pair.

    Args:
        score: From two blocks of `images` to scores [B, P, B, P]. It must be symmetric: only half is computed.
        pool: Removes an axis of the scores.
        images: A pytree of arrays [N, P, ...].

    Returns:
        An array [N, N, P] whose entry (m, n, i) pools the scores of all tokens of image m with token i of image n.
    """
    num_images, positions = jax.tree.leaves(images)[0].shape[:2]
    num_blocks = math.ceil(num_images / max(1, _TILE_SIDE // positions))
    if num_blocks == 1:
        return pool(score(images, images), 1)
    size = math.ceil(num_images / num_blocks)
    members = np.arange(num_blocks * size).reshape(num_blocks, size) % num_images
    blocks = jax.tree.map(lambda x: x[members], images)

    def tile(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scores = score(*(jax.tree.map(lambda x, index=index: x[index], blocks) for index in pair))
        return pool(scores, 1), pool(scores, 3).transpose(2, 0, 1)

    rows, columns = np.triu_indices(num_blocks)
    upper, lower = jax.lax.map(jax.checkpoint(tile, prevent_cse=False), (rows, columns))
    tiles = jnp.zeros((num_blocks, num_blocks, size, size, positions), upper.dtype)
    tiles = tiles.at[columns, rows].set(lower).at[rows, columns].set(upper)
    return tiles.swapaxes(1, 2).reshape(members.size, members.size, positions)[:num_images, :num_images]
