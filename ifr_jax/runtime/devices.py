"""This process's devices, and spreading a batch over them."""

import gc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ifr_jax.runtime.precision import PRECISION, products_in

BATCH_AXIS = "batch"

_ALIGNMENT = 64  # Bytes. XLA copies an array that starts anywhere else.


def local_mesh() -> Mesh:
    """Returns this process's devices, along one axis."""
    return Mesh(jax.local_devices(), (BATCH_AXIS,))


def over_devices(
    function: Callable[[Any, Any], Any], mesh: Mesh | AbstractMesh, precision: str = PRECISION
) -> jax.stages.Wrapped:
    """Jits `function(shared, batch)` so that each device runs it on its own slice of the batch's first axis."""

    def precise(shared: Any, batch: Any) -> Any:
        with products_in(precision):
            return function(shared, batch)

    precise.__name__ = getattr(function, "func", function).__name__  # For profiles and JAX's logs.
    whole, sliced = PartitionSpec(), PartitionSpec(BATCH_AXIS)
    # check_vma would refuse a scan whose carry starts from constants, as an optimiser's state does.
    mapped = jax.shard_map(precise, mesh=mesh, in_specs=(whole, sliced), out_specs=sliced, check_vma=False)
    return jax.jit(mapped, in_shardings=(NamedSharding(mesh, whole), NamedSharding(mesh, sliced)))


def spread(batch: Any, mesh: Mesh) -> Any:
    """Sends each device its slice of a batch. With several processes, `jit` refuses to do this itself."""
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec(BATCH_AXIS)))


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Gives each device a copy."""
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def aligned_zeros(num_rows: int, width: int) -> np.ndarray:
    """Returns a float32 matrix that a CPU device takes over without a copy. Rows take no memory until written."""
    gc.collect(0)  # Until a collection, JAX keeps the memory of an earlier matrix that nothing uses any more.
    num_bytes = num_rows * width * np.dtype(np.float32).itemsize
    memory = np.zeros(num_bytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + num_bytes].view(np.float32).reshape(num_rows, width)
