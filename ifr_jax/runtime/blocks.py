"""Functions of many images, applied to a bounded or a fixed number of them at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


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
    """Fills with zeros, so that one shape is compiled. Of the sizes from half the most, it takes what needs fewest."""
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
