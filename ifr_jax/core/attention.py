"""Attention from every position of some images to a fixed set of rows, in bounded memory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ifr_jax.core.masking import EXCLUDED

_ROWS_PER_BLOCK = 384
_MAX_KEPT_BYTES = 768 * 2**20


class Projections(NamedTuple):
    """The matrices [C, C] of one attention head, each applied as `rows @ matrix`."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax(scores: jax.Array, axis: int) -> jax.Array:
    """`jax.nn.softmax`, but keeping only its result for the backward pass, which halves the memory."""
    return jax.nn.softmax(scores, axis)


@softmax.defjvp
def _softmax_jvp(axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    weights, (scores_dot,) = softmax(*primals, axis), tangents
    return weights, weights * (scores_dot - jnp.sum(weights * scores_dot, axis, keepdims=True))


def blockwise(attend: Callable[[jax.Array], jax.Array], queries: jax.Array, num_keys: int) -> jax.Array:
    """Applies `attend` to each image's rows [P, C] of queries [N, P, C], a block of images at a time.

    The backward pass needs the whole [N P, num_keys] matrix of attention weights. A small one is kept;
    a large one is recomputed block by block, which costs one more matrix product.
    """
    num_images, num_positions, _ = queries.shape
    if num_images * num_positions * num_keys * queries.dtype.itemsize > _MAX_KEPT_BYTES:
        attend = jax.checkpoint(attend, prevent_cse=False)
    return jax.lax.map(attend, queries, batch_size=max(1, _ROWS_PER_BLOCK // num_positions))


def attention(queries: jax.Array, rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the sum over real rows a [M, C] of softmax_a(q . a) a, for each q of queries [N, P, C]."""

    def attend(image: jax.Array) -> jax.Array:
        return softmax(jnp.where(mask, image @ rows.T, EXCLUDED), 1) @ rows

    return blockwise(attend, queries, num_keys=len(rows))
