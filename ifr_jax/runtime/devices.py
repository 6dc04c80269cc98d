"""This process's devices, and spreading a batch over them."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ifr_jax.runtime.precision import PRECISION, products_in

BATCH_AXIS = "batch"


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
