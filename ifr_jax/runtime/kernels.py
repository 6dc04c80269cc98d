"""Operations whose quickest form depends on the device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.precision import cast_floats, current_setting, is_mixed

GROUP_SIZE = 4
"""Images that together have enough rows to repay the packing of a layer's weights."""

_MIN_LARGE_IMAGE = 16_384  # Values. A batch of smaller ones stays in the cache.

_MAX_MAXIMA = 16  # That are found one by one.

# What cuDNN's fused attention needs, as JAX checks it.
_MIN_COMPUTE_CAPABILITY, _MAX_HEAD_WIDTH, _HEAD_WIDTH_STEP = 8.0, 128, 8


def project(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `rows @ weight`, for a weight that is being learned."""
    return _project_on_cpu(current_setting(), rows, weight) if device_policy().uses_cpu_kernels else rows @ weight


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _project_on_cpu(setting: str | None, rows: jax.Array, weight: jax.Array) -> jax.Array:
    return rows @ weight


@_project_on_cpu.defjvp
def _project_jvp(
    setting: str | None, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (rows, weight), (rows_dot, weight_dot) = primals, tangents
    # The weight's gradient sums over the first axis of `rows`, a product for which XLA's CPU backend has
    # only a slow kernel. The barrier makes it transpose the rows first and use the fast one.
    columns = jax.lax.optimization_barrier(rows.T)
    with jax.default_matmul_precision(setting):
        return rows @ weight, rows_dot @ weight + jax.lax.dot_general(columns, weight_dot, (((0,), (0,)), ((), ())))


def apply_in_cache(layers: Callable[[jax.Array], Any], batch: jax.Array, at_most: int = 1) -> Any:
    """Applies layers that treat each image alone. A CPU takes a few large images at a time, to stay in its cache."""
    is_large = math.prod(batch.shape[1:]) >= _MIN_LARGE_IMAGE
    if not (device_policy().uses_cpu_kernels and is_large and len(batch) > at_most):
        return layers(batch)
    groups = batch.reshape(-1, math.gcd(len(batch), at_most), *batch.shape[1:])
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.lax.map(layers, groups))


def places_of_largest(values: jax.Array, count: int) -> jax.Array:
    """Returns the indices of a vector's largest values, in order. Under `vmap` a CPU's `top_k` sorts them all."""
    if not device_policy().uses_cpu_kernels or count > _MAX_MAXIMA:
        return jax.lax.top_k(values, count)[1]
    places, indices = [], jnp.arange(len(values))
    for _ in range(count):
        places.append(jnp.where(values == values.max(), indices, len(values) - 1).min())
        values = jnp.where(indices == places[-1], -jnp.inf, values)
    return jnp.stack(places)


def gelu(x: jax.Array) -> jax.Array:
    """Returns the exact GELU. JAX writes it with `erfc`, which on a CPU is slower than `erf`."""
    if not device_policy().uses_cpu_kernels:
        return jax.nn.gelu(x, approximate=False)
    return x * (0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5)))


def multi_head_attention(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Returns `jax.nn.dot_product_attention` of arrays [runs, length, heads, head width]."""
    if bias is None and _can_fuse(query):
        return _fused_attention(current_setting(), query, key, value)
    if not device_policy().uses_cpu_kernels:
        return jax.nn.dot_product_attention(query, key, value, bias)
    # With heads first and the division last, a CPU makes fewer passes over the logits.
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    logits = (query / math.sqrt(query.shape[-1])) @ key.mT
    if bias is not None:
        logits += bias
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    mixed = weights @ value / weights.sum(-1, keepdims=True)
    return mixed.swapaxes(1, 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused_attention(setting: str | None, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    rounded = cast_floats((query, key, value), jnp.bfloat16)
    return jax.nn.dot_product_attention(*rounded, implementation="cudnn").astype(query.dtype)


@_fused_attention.defjvp
def _unfused_attention_jvp(
    setting: str | None, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Leaves cuDNN out. JAX refuses its backward pass at an odd length, such as a ViT's 197, and has no second one."""
    with jax.default_matmul_precision(setting):
        return jax.jvp(jax.nn.dot_product_attention, primals, tangents)


def _can_fuse(query: jax.Array) -> bool:
    """Tells whether cuDNN's kernel, which never stores the logits, serves here. It has no form for float32."""
    device, width = jax.local_devices()[0], query.shape[-1]
    is_nvidia = "cuda" in device.client.platform_version
    is_recent = is_nvidia and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY
    is_rounded = is_mixed() or query.dtype == jnp.bfloat16
    return is_recent and is_rounded and width <= _MAX_HEAD_WIDTH and width % _HEAD_WIDTH_STEP == 0
