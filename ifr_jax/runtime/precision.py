"""The precision of matrix products and convolutions."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

PRECISION, MIXED, BFLOAT16 = "highest", "mixed", "bfloat16"

PRECISIONS = {PRECISION: "highest", "tf32": "tensorfloat32", MIXED: "BF16_BF16_F32"}
"""What JAX calls each. All three keep weights, activations, norms and sums in float32, and differ in how the inputs of
a product are rounded: not at all, to TF32, or to bfloat16."""

BACKBONE_PRECISIONS = {**PRECISIONS, BFLOAT16: "highest"}
"""A frozen backbone can also have its weights and activations in bfloat16."""

_MIXED_ON_CPU = "bfloat16"
"""XLA's CPU backend rounds no matrix product under either name, and fails to compile some under the other."""

_AMPERE = 8.0  # The compute capability that brought TF32 and bfloat16.

_log = logging.getLogger(__name__)


def compute_capability() -> float | None:
    """Returns that of the NVIDIA card that JAX computes on, or None for any other device."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else None


def has_reduced_precisions() -> bool:
    """Tells whether the device has them all. An NVIDIA card before Ampere, such as a T4, has none."""
    return (compute_capability() or _AMPERE) >= _AMPERE


def usable_precision(precision: str) -> str:
    """Returns a precision if the device has it. Otherwise it says so once, and returns "highest"."""
    if precision not in ("tf32", MIXED, BFLOAT16) or has_reduced_precisions():
        return precision
    _warn_of_lacking(precision)
    return PRECISION


@functools.cache
def _warn_of_lacking(precision: str) -> None:
    _log.warning("This card lacks the precision %s, so products are in full float32.", precision)


def products_in(precision: str) -> contextlib.AbstractContextManager:
    """Sets the precision of what is traced in the block, whatever the caller has set."""
    return jax.default_matmul_precision(_jax_name(usable_precision(precision)))


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keeps GPUs and TPUs from rounding the inputs of matrix products and convolutions."""
    with products_in(PRECISION):
        yield


@contextlib.contextmanager
def callers_precision() -> Iterator[None]:
    """Like `full_precision`, unless the caller has set a precision. It decorates what users call directly."""
    with jax.default_matmul_precision(current_setting() or PRECISIONS[PRECISION]):
        yield


def current_setting() -> str | None:
    """Returns JAX's setting. A custom derivative must be told it, since it may be traced after the block has ended."""
    return jax.default_matmul_precision.value


def is_mixed() -> bool:
    """Tells whether the products that are being traced take bfloat16 inputs."""
    return current_setting() in (PRECISIONS[MIXED], _jax_name(MIXED))


def _jax_name(precision: str) -> str:
    is_mixed_on_cpu = precision == MIXED and _is_on_cpu()
    return _MIXED_ON_CPU if is_mixed_on_cpu else BACKBONE_PRECISIONS[precision]


def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def with_mixed_convolutions(module: nnx.Module) -> Any:
    """Returns a copy whose convolutions take bfloat16 inputs. JAX's setting asks that only of matrix products."""
    copy = nnx.clone(module)
    for _, layer in nnx.iter_modules(copy):
        if isinstance(layer, nnx.Conv) and layer.conv_general_dilated is jax.lax.conv_general_dilated:
            layer.conv_general_dilated = _convolve_in_bfloat16
    return copy


def _convolve_in_bfloat16(maps: jax.Array, kernel: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
    rounded = cast_floats((maps, kernel), jnp.bfloat16)
    return jax.lax.conv_general_dilated(*rounded, *arguments, **options).astype(maps.dtype)


def has_bfloat16_products() -> bool:
    """Tells whether JAX computes on a processor that multiplies bfloat16 itself. Only Linux says so."""
    description = Path("/proc/cpuinfo")
    return _is_on_cpu() and description.exists() and "avx512_bf16" in description.read_text()


def with_rounded_products(module: nnx.Module) -> Any:
    """Returns a copy whose dense layers multiply in bfloat16 and sum in float32: the one form that XLA's CPU speeds."""
    copy = nnx.clone(module)
    for _, layer in nnx.iter_modules(copy):
        if isinstance(layer, nnx.Linear):
            layer.kernel, layer.dot_general = cast_floats(layer.kernel, jnp.bfloat16), _multiply_in_bfloat16
    return copy


def _multiply_in_bfloat16(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return rounded_product("...i,io->...o", x, kernel).astype(x.dtype)


def rounded_product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `einsum` in float32, of inputs that are rounded to bfloat16."""
    left, right = cast_floats((left, right), jnp.bfloat16)
    return jnp.einsum(subscripts, left, right, precision=jax.lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def cast_floats(tree: Any, dtype: DTypeLike) -> Any:
    """Converts the floating-point leaves, and leaves integers and random keys as they are."""

    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(cast, tree)
