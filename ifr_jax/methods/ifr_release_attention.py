"""The released IFR's attention, whose softmax runs over one image's P rows: in full, and to first order.

Queries arrive divided by sqrt(C), so a logit is q . k. Padded rows are zero, so they add nothing and bound nothing.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ifr_jax.core.attention import attend_by_image, softmax
from ifr_jax.core.branching import for_whole_batch
from ifr_jax.runtime.kernels import project


def dense_attention(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, "N P C"]:
    """Returns the sum over keys m of softmax_p(q_p . k_m) v_m, in time N P M C."""
    return attend_by_image(lambda image: softmax(image @ keys.T, 0) @ values, queries, len(keys))


def linear_attention(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, "N P C"]:
    """Returns the same with each weight expanded as (1 + (q_p - mean q) . k_m) / P, in time (N P + M) C^2."""
    _, num_rows, channels = queries.shape
    centred = _centred(queries).reshape(-1, channels)
    keys_by_values = project(keys.T, values)
    first_order = project(centred, keys_by_values).reshape(queries.shape)
    return (values.sum(axis=0) + first_order) / num_rows


def auto_attention(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, "N P C"]:
    """Takes the expansion if it gives the result to rounding, and the softmax otherwise."""
    is_exact = expansion_error(queries, keys, values) < jnp.finfo(queries.dtype).eps
    return jax.lax.cond(
        for_whole_batch(is_exact),
        lambda: linear_attention(queries, keys, values),
        lambda: dense_attention(queries, keys, values),
    )


def expansion_error(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, ""]:
    """Bounds the expansion's mean error over any image's rows, as a share of sum |v| / P, to leading order.

    With l = (q - mean q) . k, it drops (l^2 - mean l^2) / 2P from each weight. The mean size of that over the rows
    is at most mean |q - mean q|^2 |k|^2 / P. Rounding each weight by a share eps has a bound of eps on the same scale.
    """
    query_spread = jnp.sum(_centred(queries) ** 2, axis=-1).mean(axis=1)
    key_squares = jnp.sum(keys**2, axis=-1)
    value_lengths = jnp.linalg.norm(values, axis=-1)
    return query_spread.max(initial=0) * jnp.average(key_squares, weights=value_lengths)


def _centred(queries: Float[Array, "N P C"]) -> Float[Array, "N P C"]:
    return queries - queries.mean(axis=1, keepdims=True)


ATTENTIONS = {"auto": auto_attention, "dense": dense_attention, "linear": linear_attention}
