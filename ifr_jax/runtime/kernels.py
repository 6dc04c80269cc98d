"""Operations whose quickest form depends on the device, and passes over many images in bounded memory.

Each gives the result of the plain operation, but for rounding. Most of the special forms work around XLA's CPU backend,
and an accelerator gets the plain one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.runtime.devices import device_policy
from ifr_jax.runtime.precision import (
    cast_floats,
    compute_capability,
    current_setting,
    has_reduced_precisions,
    is_mixed,
    rounded_product,
)

GROUP_SIZE = 4
"""Images that together have enough rows to repay the packing of a layer's weights."""

_MIN_LARGE_IMAGE = 16_384  # Values. A batch of smaller ones stays in the cache.

_MAX_MAXIMA = 16  # Up to this many of the largest values are found one by one.

# What cuDNN's fused attention needs, as JAX checks it.
_MAX_HEAD_WIDTH, _HEAD_WIDTH_STEP = 128, 8


_WINDOW = 3
_TILE, _STEP = 5, 3  # Winograd's tiles overlap.

_B = ((2, -1, -2, 1, 0), (0, 2, 1, -1, 0), (0, -2, 3, -1, 0), (0, -1, 0, 1, 0), (0, 2, -1, -2, 1))
_G = ((1 / 2, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 6, -1 / 6, 1 / 6), (1 / 6, 1 / 3, 2 / 3), (0, 0, 1))
_A = ((1, 1, 1, 1, 0), (0, 1, -1, 2, 0), (0, 1, 1, 4, 1))

_Pair = tuple[jax.Array, jax.Array]


def in_blocks(function: Callable[[Any], Any], images: jax.Array, size: int, keeps_products: bool = False) -> Any:
    """Applies a function of a batch to at most `size` images at a time.

    The backward pass computes each block again; or if it `keeps_products`, all but its dense layers' products.
    """
    if len(images) <= size:
        return function(images)
    kept = jax.checkpoint_policies.dots_with_no_batch_dims_saveable if keeps_products else None
    results = jax.lax.map(jax.checkpoint(function, prevent_cse=False, policy=kept), _as_blocks(images, size))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: len(images)], results)


def sum_over_blocks(function: Callable[..., Any], *arrays: jax.Array, size: int) -> Any:
    """Sums a function of at most `size` rows of each array. Rows of zeros must add nothing."""

    def add_block(total: Any, blocks: list[jax.Array]) -> tuple[Any, None]:
        return optax.tree.add(total, function(*blocks)), None

    blocks = [_as_blocks(array, size) for array in arrays]
    zeros = optax.tree.zeros_like(jax.eval_shape(function, *(block[0] for block in blocks)))
    return jax.lax.scan(add_block, zeros, blocks)[0]


def _as_blocks(rows: jax.Array, most: int) -> jax.Array:
    """Splits rows into equal blocks, padded with zeros. Their size, from `most` down to half, is what pads least."""
    size = min(range(most, (most - 1) // 2, -1), key=lambda size: -len(rows) % size)
    filling = jnp.zeros((-len(rows) % size, *rows.shape[1:]), rows.dtype)
    return jnp.concatenate([rows, filling]).reshape(-1, size, *rows.shape[1:])


def runs_of(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Splits an array on the host into views of `size` rows; the last may be shorter."""
    return np.split(rows, range(size, len(rows), size))


def at_fixed_size(function: Callable[[Any], Any], batch: Any, size: int) -> Any:
    """Applies a compiled function to exactly `size` rows at a time, so that it compiles for one shape.

    The batch and the result are pytrees of NumPy arrays with a row for each item. A short run is filled with repeats.
    """

    def apply(start: int) -> Any:
        num_real = min(size, num_rows - start)
        rows = slice(start, start + size) if num_real == size else start + np.arange(size) % num_real
        results = function(jax.tree.map(lambda x: x[rows], batch))
        return jax.tree.map(lambda x: np.asarray(x)[:num_real], results)

    num_rows = len(jax.tree.leaves(batch)[0])
    return jax.tree.map(lambda *runs: np.concatenate(runs), *map(apply, range(0, num_rows, size)))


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


def rounded_attention(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Returns the same from products in bfloat16.

    XLA's CPU backend takes those to float32 unless they have one batch axis, and the barrier keeps it from transposing
    the keys first.
    """
    runs, _, heads, width = query.shape
    by_head = [jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (query / math.sqrt(width), key, value)]
    query, key, value = jax.lax.optimization_barrier(cast_floats(by_head, jnp.bfloat16))
    logits = rounded_product("nqc,nkc->nqk", query, key)
    if bias is not None:
        logits += jax.lax.collapse(jnp.broadcast_to(bias, (runs, heads, *bias.shape[2:])), 0, 2)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    mixed = rounded_product("nqk,nkc->nqc", weights, value) / weights.sum(-1, keepdims=True)
    return mixed.reshape(runs, heads, -1, width).swapaxes(1, 2)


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
    is_recent, width = compute_capability() is not None and has_reduced_precisions(), query.shape[-1]
    is_rounded = is_mixed() or query.dtype == jnp.bfloat16
    return is_recent and is_rounded and width <= _MAX_HEAD_WIDTH and width % _HEAD_WIDTH_STEP == 0


def for_learning_kernels(module: nnx.Module) -> Any:
    """Returns a module with the same outputs, whose kernels' gradients a CPU finds quickly.

    Inside a loop, XLA takes 40 times as long over the gradient of a plain convolution.
    """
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


def are_quicker(smallest_side: int) -> bool:
    """Tells whether `as_products` repays its longer compilation, given the side of a network's last maps.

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


def halve(x: jax.Array) -> jax.Array:
    """Returns the maxima of 2 x 2 windows. A CPU finds their gradient sooner than that of `nnx.max_pool`."""
    size, height, width, channels = x.shape
    whole = x[:, : height - height % 2, : width - width % 2]
    windows = whole.reshape(size, height // 2, 2, width // 2, 2, channels)
    for axis in (2, 3):
        # The gradient of `max` looks for values equal to the result, and is NaN if fusion rounds them otherwise.
        first, second = jnp.unstack(windows, axis=axis)
        windows = jnp.where(first < second, second, first)
    return windows


def halved_training_block(conv: nnx.Conv, norm: Any, x: jax.Array) -> jax.Array:
    """Returns `halve(norm(conv(x)))`, for a bias-free 3 x 3 convolution of stride 1 and a BatchNorm in training mode.

    A CPU pools first, and normalises a quarter as much. A channel whose scale is negative has its kernel negated.
    """
    if not are_quicker(min(x.shape[1:3])):
        return halve(norm(conv(x)))
    signs = jnp.where(norm.scale[...] < 0, -1, 1)
    convolve = _convolve_few_channels if x.shape[-1] <= _WINDOW else _convolve_many_channels
    maxima, mean, variance = convolve(x, signs * conv.kernel[...])
    for running, latest in ((norm.mean, signs * mean), (norm.var, variance)):
        running[...] = jax.lax.stop_gradient(norm.momentum * running[...] + (1 - norm.momentum) * latest)
    return (maxima - mean) * jax.lax.rsqrt(variance + norm.epsilon) * signs * norm.scale[...] + norm.bias[...]


def _convolve_many_channels(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the convolution halved, and its mean and variance before that."""
    convolve = functools.partial(_reversible, current_setting(), kernels=_transform_kernel(kernel))
    maps = in_blocks(convolve, x, 3 * GROUP_SIZE)
    mean = maps.mean(axis=(0, 1, 2))
    return halve(maps), mean, jnp.maximum(jnp.mean(maps**2, axis=(0, 1, 2)) - mean**2, 0)


def _convolve_few_channels(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the same. The moments follow from those of the windows, so the whole maps are never in memory."""
    matrix, windows = jax.lax.collapse(kernel, 0, 3), jnp.concatenate(_shifts(x, _WINDOW), axis=3)
    maxima = in_blocks(lambda some: halve(_multiply_rows(some, matrix)), windows, GROUP_SIZE)
    mean = windows.mean(axis=(0, 1, 2))
    centred = jax.lax.collapse(windows - mean, 0, 3)
    covariance = centred.T @ centred / len(centred)
    return maxima, mean @ matrix, jnp.maximum(jnp.sum(matrix * (covariance @ matrix), axis=0), 0)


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
