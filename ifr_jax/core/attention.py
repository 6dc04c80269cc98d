"""Attention and other scores between all the positions of many images, in bounded memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ifr_jax.core.support import EXCLUDED
from ifr_jax.runtime.devices import device_policy

_LEFT_TOKENS, _RIGHT_TOKENS = 1, 3  # Axes of a tile's scores.


class Projections(NamedTuple):
    """The matrices of one attention head, each applied as `rows @ matrix`."""

    query: Float[Array, "C C"]
    key: Float[Array, "C C"]
    value: Float[Array, "C C"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax(scores: Float[Array, "P M"], axis: int) -> Float[Array, "P M"]:
    """`jax.nn.softmax`, but keeping only its result for the backward pass, which halves the memory."""
    return jax.nn.softmax(scores, axis)


@softmax.defjvp
def _softmax_jvp(
    axis: int, primals: tuple[Float[Array, "P M"]], tangents: tuple[Float[Array, "P M"]]
) -> tuple[Float[Array, "P M"], Float[Array, "P M"]]:
    (scores,), (scores_dot,) = primals, tangents
    weights = softmax(scores, axis)
    return weights, weights * (scores_dot - jnp.sum(weights * scores_dot, axis, keepdims=True))


def attend_by_image(
    attend: Callable[[Float[Array, "P C"]], Float[Array, "P C"]], queries: Float[Array, "N P C"], num_keys: int
) -> Float[Array, "N P C"]:
    """Applies `attend` to each image's rows, a block of images at a time.

    The backward pass needs the whole [N P, num_keys] matrix of attention weights. A small one is kept;
    a large one is recomputed block by block, which costs one more matrix product.
    """
    policy = device_policy()
    num_images, num_positions, _ = queries.shape
    if num_images * num_positions * num_keys * queries.dtype.itemsize > policy.kept_attention_bytes:
        attend = jax.checkpoint(attend, prevent_cse=False)
    return jax.lax.map(attend, queries, batch_size=max(1, policy.attention_rows // num_positions))


def attention(
    queries: Float[Array, "N P C"], rows: Float[Array, "M C"], mask: Bool[Array, " M"]
) -> Float[Array, "N P C"]:
    """Returns the sum over real rows a of softmax_a(q . a) a, for each query q."""
    chex.assert_shape(rows, (len(mask), queries.shape[-1]))

    def attend(image: Float[Array, "P C"]) -> Float[Array, "P C"]:
        scores = jnp.where(mask, image @ rows.T, EXCLUDED)
        return softmax(scores, 1) @ rows

    return attend_by_image(attend, queries, num_keys=len(rows))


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


@jax.custom_batching.custom_vmap
def for_whole_batch(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Returns the condition, or inside `vmap` whether it holds for every member of the batch.

    Given a condition that varies over a batch, `jax.lax.cond` runs both branches. Given this, it runs one.
    """
    return condition


@for_whole_batch.def_vmap
def _reduce_batch(size: int, is_batched: list[bool], conditions: Bool[Array, "..."]) -> tuple[Bool[Array, ""], bool]:
    return for_whole_batch(conditions.all()), False  # The call reduces over any `vmap` further out.
