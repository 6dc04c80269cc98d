"""Convolutions and pooling in forms that XLA runs faster on a CPU, forwards and backwards."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ifr_jax.runtime.kernels import project
from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.precision import current_setting, is_mixed

_WINDOW = 3
_TILE, _STEP = 5, 3  # Winograd's tiles overlap.

_B = ((2, -1, -2, 1, 0), (0, 2, 1, -1, 0), (0, -2, 3, -1, 0), (0, -1, 0, 1, 0), (0, 2, -1, -2, 1))
_G = ((1 / 2, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 6, -1 / 6, 1 / 6), (1 / 6, 1 / 3, 2 / 3), (0, 0, 1))
_A = ((1, 1, 1, 1, 0), (0, 1, -1, 2, 0), (0, 1, 1, 4, 1))

_Pair = tuple[jax.Array, jax.Array]


def are_quicker(smallest_side: int) -> bool:
    """Tells whether products repay the seconds that they take to compile, given the side of a network's last maps.

    Maps narrower than a window would leave Winograd's tiles mostly empty. Mixed precision keeps the plain convolutions,
    whose inputs it rounds.
    """
    return device_policy().uses_cpu_kernels and smallest_side >= _WINDOW and not is_mixed()


def as_products(conv: nnx.Conv) -> nnx.Module:
    """Returns the quickest form of a bias-free convolution that is 1 x 1, or 3 x 3 with padding 1."""
    if conv.kernel_size == (1, 1):
        return Pointwise(conv)
    return Winograd(conv) if conv.strides == Winograd.strides else Strided(conv)


def max_pool(x: jax.Array) -> jax.Array:
    """Returns the maxima of 3 x 3 windows at stride 2 and padding 1, for maps that are nowhere negative."""
    if not device_policy().uses_cpu_kernels:
        return nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    return functools.reduce(jnp.maximum, _strided_windows(x))


class WindowConv(nnx.Conv):
    """A bias-free 3 x 3 `nnx.Conv` with padding 1, which on a CPU is a product if its output is smaller than a window.

    XLA would swap the roles of maps and kernel there, forwards or backwards, which takes ten times as long.
    """

    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        stride = cast(int, self.strides)
        is_small = math.ceil(min(x.shape[-3:-1]) / stride) < _WINDOW
        if not (is_small and device_policy().uses_cpu_kernels) or is_mixed():
            return super().__call__(x)
        return _multiply_windows(x, jax.lax.collapse(self.kernel[...], 0, 3), stride)


class DepthwiseConv(nnx.Conv):
    """Convolves each channel with its own kernel. On a CPU it is a sum of shifted maps, which XLA fuses."""

    def __init__(self, channels: int, size: int, rngs: nnx.Rngs) -> None:
        super().__init__(channels, channels, (size, size), padding=size // 2, feature_group_count=channels, rngs=rngs)

    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not device_policy().uses_cpu_kernels:
            return super().__call__(x)
        assert self.bias is not None
        shifted, taps = _shifts(x, self.kernel_size[0]), jax.lax.collapse(self.kernel[...], 0, 3)
        return sum((maps * tap for maps, tap in zip(shifted, taps, strict=True)), self.bias[...])


class Winograd(nnx.Module):
    """A bias-free 3 x 3 `nnx.Conv` of stride 1 with a third of its multiplications (Lavin and Gray, 2016).

    Each 5 x 5 tile d of the input gives 3 x 3 outputs A [(G g G') * (B d B')] A' for a kernel g. Over all tiles and
    channels, that elementwise product is 25 matrix products. The matrices interpolate at 0, 1, -1, 2 and infinity.

    The 25 entries of a tile stay in one array. With an array for each, XLA takes several times as long to compile.
    """

    strides = 1

    def __init__(self, conv: nnx.Conv) -> None:
        self.kernels = nnx.data(_transform_kernel(conv.kernel[...]))

    def __call__(self, x: jax.Array) -> jax.Array:
        return _reversible(current_setting(), x, self.kernels)


class Strided(nnx.Module):
    """A bias-free 3 x 3 `nnx.Conv` of stride 2, as one product with the windows laid out in rows."""

    strides = 2

    def __init__(self, conv: nnx.Conv) -> None:
        self.kernel = nnx.data(jax.lax.collapse(conv.kernel[...], 0, 3))

    def __call__(self, x: jax.Array) -> jax.Array:
        return _multiply_windows(x, self.kernel, self.strides)


class Pointwise(nnx.Module):
    """A bias-free 1 x 1 `nnx.Conv`, as one product."""

    def __init__(self, conv: nnx.Conv) -> None:
        self.kernel, self.strides = nnx.data(conv.kernel[0, 0]), cast(int, conv.strides)

    def __call__(self, x: jax.Array) -> jax.Array:
        return multiply_positions(x, self.kernel, self.strides)


def multiply_positions(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves with a 1 x 1 kernel [inputs, outputs], as one product with the positions in rows."""
    kept = x[:, ::stride, ::stride]
    return project(jax.lax.collapse(kept, 0, 3), kernel).reshape(*kept.shape[:3], -1)


def _multiply_windows(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves with a kernel [9 x inputs, outputs], as one product with the windows laid out in rows."""
    windows = jnp.concatenate(_strided_windows(x) if stride > 1 else _shifts(x, _WINDOW), axis=3)
    return project(jax.lax.collapse(windows, 0, 3), kernel).reshape(*windows.shape[:3], -1)


def _strided_windows(x: jax.Array) -> list[jax.Array]:
    """Returns each entry [N, rows, columns, C] of the 3 x 3 windows at stride 2 and padding 1."""
    ends = [1 + side % 2 for side in x.shape[1:3]]
    padded = jnp.pad(x, ((0, 0), (1, ends[0]), (1, ends[1]), (0, 0)))

    def taps(x: jax.Array, axis: int) -> list[jax.Array]:
        # Slices with a step would say the same, but have a slow gradient.
        even, odd = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        part = functools.partial(jax.lax.slice_in_dim, axis=axis)
        return [part(even, 0, -1), part(odd, 0, -1), part(even, 1, None)]

    return [entry for strip in taps(padded, 1) for entry in taps(strip, 2)]


def _shifts(x: jax.Array, size: int) -> list[jax.Array]:
    """Returns each entry of the square windows at stride 1."""
    (height, width), border = x.shape[1:3], (size // 2, size // 2)
    padded = jnp.pad(x, ((0, 0), border, border, (0, 0)))
    return [padded[:, i : i + height, j : j + width] for i in range(size) for j in range(size)]


@jax.jit
def _transform_kernel(kernel: jax.Array) -> jax.Array:
    """Returns G g G' for a kernel g, as [25, inputs, outputs]."""
    return _sandwich(_G, jax.lax.collapse(kernel, 0, 2))


@jax.jit  # So that one trace serves every layer of the same shape.
def _convolve(x: jax.Array, kernels: jax.Array) -> jax.Array:
    size, height, width, channels = x.shape
    rows, columns = math.ceil(height / _STEP), math.ceil(width / _STEP)
    padded = jnp.pad(x, ((0, 0), (1, _STEP * rows + 1 - height), (1, _STEP * columns + 1 - width), (0, 0)))
    transformed = _transform_tiles(_transform_tiles(padded, axis=-2), axis=-3)
    products = transformed.reshape(len(kernels), -1, channels) @ kernels
    outputs = _sandwich(_A, products).reshape(_STEP, _STEP, size, rows, columns, -1)
    maps = jnp.einsum("ijnrsc->nrisjc", outputs).reshape(size, _STEP * rows, _STEP * columns, -1)
    return maps[:, :height, :width]


def _transform_tiles(x: jax.Array, axis: int) -> jax.Array:
    """Multiplies the tiles along one axis by B, whose rows become a new first axis."""
    reach = x.shape[axis] - _TILE + 1
    taps = [jax.lax.slice_in_dim(x, tap, tap + reach, _STEP, axis) for tap in range(_TILE)]
    terms = ([factor * tap for factor, tap in zip(row, taps, strict=True) if factor] for row in _B)
    return jnp.stack([functools.reduce(jnp.add, row) for row in terms])


def _sandwich(matrix: Sequence[Sequence[float]], entries: jax.Array) -> jax.Array:
    """Returns M X M', as one product. The entries of X, and those of the result, lie along the first axis."""
    product = np.kron(matrix, matrix).astype(entries.dtype) @ jax.lax.collapse(entries, 1)
    return product.reshape(-1, *entries.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reversible(setting: str | None, x: jax.Array, kernels: jax.Array) -> jax.Array:
    return _convolve(x, kernels)


def _forward(setting: str | None, x: jax.Array, kernels: jax.Array) -> tuple[jax.Array, _Pair]:
    with jax.default_matmul_precision(setting):
        return _convolve(x, kernels), (x, kernels)


def _backward(setting: str | None, inputs: _Pair, cotangent: jax.Array) -> _Pair:
    """The input's gradient is the same convolution of the flipped cotangent, in half of autodiff's time."""
    x, kernels = inputs
    with jax.default_matmul_precision(setting):
        flipped = _convolve(jnp.flip(cotangent, (1, 2)), kernels.mT)
        _, to_kernels = jax.vjp(functools.partial(_convolve, x), kernels)
        return jnp.flip(flipped, (1, 2)), to_kernels(cotangent)[0]


_reversible.defvjp(_forward, _backward)
