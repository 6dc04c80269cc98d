"""Layers in the form in which a CPU finds their kernels' gradients quickly."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.runtime.kernels import project
from ifr_jax.runtime.policy import device_policy


def for_learning_kernels(module: nnx.Module) -> Any:
    """Returns a module with the same outputs. Inside a loop, XLA takes 40 times as long over a plain convolution."""
    if not device_policy().uses_cpu_kernels:
        return module
    copy = nnx.clone(module)
    for _, layer in nnx.iter_modules(copy):
        if isinstance(layer, nnx.Linear) and layer.dot_general is jax.lax.dot_general:
            layer.dot_general = _multiply_rows
        elif isinstance(layer, nnx.Conv) and _is_plain(layer):
            layer.conv_general_dilated = _convolve_as_product
    return copy


def _is_plain(conv: nnx.Conv) -> bool:
    is_dilated = conv.input_dilation not in (None, 1) or conv.kernel_dilation not in (None, 1)
    return len(conv.kernel_size) == 2 and not is_dilated and conv.conv_general_dilated is jax.lax.conv_general_dilated


def _multiply_rows(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return project(x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], -1)


def _convolve_as_product(
    maps: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, feature_group_count: int, **_: Any
) -> jax.Array:
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(maps.shape[1:3], kernel.shape[:2], strides, padding)
    windows = jnp.pad(maps, ((0, 0), *padding, (0, 0)))
    windows = windows.reshape(*windows.shape[:3], feature_group_count, -1)
    for axis in (2, 1):
        size, stride = kernel.shape[axis - 1], strides[axis - 1]
        reach = windows.shape[axis] - size + 1
        taps = [jax.lax.slice_in_dim(windows, tap, tap + reach, stride, axis) for tap in range(size)]
        windows = jnp.concatenate(taps, axis=4)
    if feature_group_count == 1:
        return _multiply_rows(windows[:, :, :, 0], jax.lax.collapse(kernel, 0, 3))
    grouped = kernel.reshape(windows.shape[4], feature_group_count, -1)
    return jax.lax.collapse(jnp.einsum("nhwgi,igo->nhwgo", windows, grouped), 3)
