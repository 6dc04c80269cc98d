"""The precision of matrix products, and of a backbone's weights and activations."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

PRECISION = "highest"

DTYPES = {PRECISION: jnp.float32, "bfloat16": jnp.bfloat16}
"""The type that a backbone computes in, for each value of the setting `precision`."""


def full_precision() -> AbstractContextManager:
    """Keeps GPUs and TPUs from rounding the inputs of matrix products and convolutions."""
    return jax.default_matmul_precision(PRECISION)


def cast_floats(tree: Any, dtype: DTypeLike) -> Any:
    """Converts the floating-point leaves, and leaves integers and random keys as they are."""

    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(cast, tree)
