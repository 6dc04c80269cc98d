"""Scores between all pairs of many images' tokens, a tile at a time. The backward pass recomputes each."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ifr_jax.runtime.policy import device_policy

_LEFT_TOKENS, _RIGHT_TOKENS = 1, 3  # Axes of a tile's scores.


def pool_pairs(
    score: Callable[[Any, Any], Float[Array, "B P B P"]],
    pool: Callable[[Float[Array, "B P B P"], int], Float[Array, "B ..."]],
    images: Any,
) -> Float[Array, "N N P"]:
    """Scores every token against every other, and pools over the tokens of one image of each pair.

    Args:
        score: Takes two blocks of `images`. It must be symmetric: only half is computed.
        pool: Removes an axis of the scores.
        images: A pytree of arrays [N, P, ...].

    Returns:
        An array whose entry (m, n, i) pools the scores of all tokens of image m with token i of image n.
    """
    num_images, positions = jax.tree.leaves(images)[0].shape[:2]
    num_blocks = math.ceil(num_images / max(1, device_policy().tile_tokens // positions))
    if num_blocks == 1:
        return pool(score(images, images), _LEFT_TOKENS)
    size = math.ceil(num_images / num_blocks)
    members = np.arange(num_blocks * size).reshape(num_blocks, size) % num_images
    blocks = jax.tree.map(lambda x: x[members], images)

    def block(index: Int[Array, ""]) -> Any:
        return jax.tree.map(lambda x: x[index], blocks)

    def tile_and_mirror(pair: Int[Array, " 2"]) -> tuple[Float[Array, "B B P"], Float[Array, "B B P"]]:
        scores = score(block(pair[0]), block(pair[1]))
        return pool(scores, _LEFT_TOKENS), pool(scores, _RIGHT_TOKENS).transpose(2, 0, 1)

    rows, columns = np.triu_indices(num_blocks)
    pairs = np.stack([rows, columns], axis=1)
    upper, lower = jax.lax.map(jax.checkpoint(tile_and_mirror, prevent_cse=False), pairs)
    tiles = jnp.zeros((num_blocks, num_blocks, size, size, positions), upper.dtype)
    tiles = tiles.at[columns, rows].set(lower).at[rows, columns].set(upper)
    return tiles.swapaxes(1, 2).reshape(members.size, members.size, positions)[:num_images, :num_images]
