"""Attention from every position of some images to a fixed set of rows, in bounded memory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ifr_jax.core.masking import EXCLUDED
from ifr_jax.runtime.policy import device_policy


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

    def attend(image: Float[Array, "P C"]) -> Float[Array, "P C"]:
        scores = jnp.where(mask, image @ rows.T, EXCLUDED)
        return softmax(scores, 1) @ rows

    return attend_by_image(attend, queries, num_keys=len(rows))
