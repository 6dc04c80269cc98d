"""Functions of many images, applied to a bounded or a fixed number of them at a time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def in_blocks(function: Callable[[Any], Any], images: jax.Array, size: int) -> Any:
    """Applies a function of a batch to `size` images at a time. The backward pass recomputes each block."""
    if len(images) <= size:
        return function(images)
    of_one_image = jax.checkpoint(_for_one_image(function), prevent_cse=False)
    return jax.lax.map(of_one_image, images, batch_size=size)


def _for_one_image(function: Callable[[Any], Any]) -> Callable[[jax.Array], Any]:
    """Turns a function of a batch into one whose argument and results lack the first axis."""
    return lambda image: jax.tree.map(lambda result: result[0], function(image[None]))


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
