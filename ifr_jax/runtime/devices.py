"""This process's devices: spreading a batch over them, and how much they hold."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.precision import full_precision

BATCH_AXIS = "batch"

_HOST_BUDGET_BYTES = 2**30
_USUAL_IMAGE_SIZE = 224


def local_mesh() -> Mesh:
    """Returns this process's devices, along one axis."""
    return Mesh(jax.local_devices(), (BATCH_AXIS,))


def over_devices(function: Callable[[Any, Any], Any], mesh: Mesh | AbstractMesh) -> jax.stages.Wrapped:
    """Jits `function(shared, batch)` so that each device runs it on its own slice of the batch's first axis."""

    def precise(shared: Any, batch: Any) -> Any:
        with full_precision():
            return function(shared, batch)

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


def images_per_batch(image_size: int) -> int:
    """Returns how many images to embed in one call, over all devices. Larger images make smaller batches."""
    most = device_policy().images_per_batch
    with_as_many_pixels = most * _USUAL_IMAGE_SIZE**2 // image_size**2
    return jax.local_device_count() * max(1, min(most, with_as_many_pixels))


def budget_bytes() -> int:
    """Returns the memory that a device's episodes in flight may take together: half of an accelerator's."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics["bytes_limit"] // 2 if "bytes_limit" in statistics else _HOST_BUDGET_BYTES


def bytes_needed(compiled: jax.stages.Compiled) -> int:
    """Returns the memory that one call takes on each device."""
    usage = compiled.memory_analysis()
    if usage is None:  # The backend does not say, so run one episode at a time.
        return budget_bytes()
    return usage.argument_size_in_bytes + usage.temp_size_in_bytes + usage.output_size_in_bytes
