"""How a process uses its devices, cores and memory.

`Policy` is the one place that says how a CPU and an accelerator are used differently. The rest spreads work over the
host's threads and the local devices, within a `Budget` of memory.
"""

import collections
import contextlib
import dataclasses
import gc
import itertools
import math
import numbers
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ifr_jax.errors import InputError
from ifr_jax.runtime.precision import PRECISION, products_in

_MAX_READERS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


BATCH_AXIS = "batch"

_ALIGNMENT = 64  # Bytes. XLA copies an array that starts anywhere else.


GIGABYTE = 10**9

_STEPS_PER_GIGABYTE = 10**4  # In a message.
_ACCELERATOR_SHARE = 0.75  # The rest is for weights, and for the gaps between arrays.
_CPU_BYTES = _HOST_BYTES_PER_DEVICE = 2 * GIGABYTE


@dataclasses.dataclass(frozen=True)
class Policy:
    """Sizes and kernels for one kind of device. They change speed and memory, and results only by rounding.

    Attributes:
        uses_cpu_kernels: Whether to use the forms in `kernels` and `convolutions` that suit XLA's CPU backend.
        fits_shapes_to_data: Whether episodes are padded no further than their dataset needs. Otherwise only the
            protocol decides the shapes, so that all datasets share their programs.
        support_buckets: The sizes that a support is padded to, besides the largest.
        coarse_buckets: The same for a quick method in a short run, where compiling takes longer than adapting.
        table_rows: The sizes that a table of features may have, if memory allows.
        shares_host_memory: Whether a lone device reads a table where the host wrote it. Otherwise it is sent in pieces.
        measures_backbone: Whether a trial compilation finds the memory that an image takes.
        decodes_in_workers: Whether many images are decoded in other processes.
        images_per_batch: The most that one device embeds in one call, at up to 224 px. Memory may allow fewer.
        positions_per_batch: The most positions of the last maps in one such call.
        episodes_per_batch: The most that one device adapts in one call. Memory may allow fewer.
        light_episodes_per_batch: The same for a method that pools and takes no steps, whose call costs as much as it.
        batches_in_flight: The most calls that run at once, each on its own thread.
        attention_rows: The positions that attend at a time.
        tile_tokens: The side of a tile of token-to-token scores.
        query_tokens: The tokens of queries that are scored at a time.
        kept_attention_bytes: The largest matrix of attention weights that is kept for the backward pass.
        kept_activations: What a method that tunes the backbone keeps at a time, in values of its stages' maps.
        kept_pixels: The pixels whose activations are kept at a time, in a gradient through a whole episode.
    """

    uses_cpu_kernels: bool
    fits_shapes_to_data: bool
    support_buckets: tuple[int, ...]
    coarse_buckets: tuple[int, ...]
    table_rows: tuple[int, ...]
    shares_host_memory: bool
    measures_backbone: bool
    decodes_in_workers: bool
    images_per_batch: int
    positions_per_batch: float
    episodes_per_batch: int
    light_episodes_per_batch: int
    batches_in_flight: int
    attention_rows: int
    tile_tokens: int
    query_tokens: int
    kept_attention_bytes: int
    kept_activations: int
    kept_pixels: int = 32 * 224**2


_RESNET_MAPS = 456_000  # The values in the maps of either ResNet-18's stages, at its own size.
_ACCELERATOR_BUCKETS = (32, 64, 128, 192, 256, 384)  # So few that a short run needs no coarser ones.

# Blocks are small enough to stay in the cache, as does the optimiser state of one episode to a thread. XLA keeps
# the cores busier with several small programs than with one. A thousand rows repay the packing of a layer's weights;
# with more, a program's working memory is so large that the allocator maps it afresh for each call.
CPU = Policy(
    uses_cpu_kernels=True,
    fits_shapes_to_data=True,
    support_buckets=(16, 32, 64, 96, 128, 192, 256, 320, 384, 448),
    coarse_buckets=(64, 128, 256, 384),
    table_rows=(2**7, 2**8, 2**11, 2**14, 2**17),
    shares_host_memory=True,
    measures_backbone=False,
    decodes_in_workers=False,
    images_per_batch=32,
    positions_per_batch=1024,
    episodes_per_batch=1,
    light_episodes_per_batch=32,
    batches_in_flight=8,
    attention_rows=384,
    tile_tokens=512,
    query_tokens=1024,
    kept_attention_bytes=768 * 2**20,
    kept_activations=64 * _RESNET_MAPS,
)

# Compiling costs more than padding, and blocks only bound the memory. The second thread sends a batch while the first
# one's runs.
ACCELERATOR = Policy(
    uses_cpu_kernels=False,
    fits_shapes_to_data=False,
    support_buckets=_ACCELERATOR_BUCKETS,
    coarse_buckets=_ACCELERATOR_BUCKETS,
    table_rows=tuple(2**power for power in range(7, 20, 2)),
    shares_host_memory=False,
    measures_backbone=True,
    decodes_in_workers=True,
    images_per_batch=512,
    positions_per_batch=math.inf,
    episodes_per_batch=32,
    light_episodes_per_batch=32,
    batches_in_flight=2,
    attention_rows=4096,
    tile_tokens=4096,
    query_tokens=2048,
    kept_attention_bytes=1536 * 2**20,
    kept_activations=256 * _RESNET_MAPS,
)


def device_policy() -> Policy:
    """Returns the policy of the device that JAX computes on. Programs read it when they are traced.

    `IFR_JAX_POLICY=accelerator` gives a CPU the other one, to try it.
    """
    is_forced = os.environ.get("IFR_JAX_POLICY") == "accelerator"
    return CPU if jax.default_backend() == "cpu" and not is_forced else ACCELERATOR


def num_cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def num_readers() -> int:
    """Returns how many images to read and decode at once."""
    return min(num_cores(), _MAX_READERS)


def num_threads() -> int:
    """Returns how many batches to have in flight. With two, one is prepared while the other runs."""
    return max(2, min(num_cores(), device_policy().batches_in_flight))


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields runs of `size` items; the last may be shorter."""
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def in_threads(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """Yields `work(item)` in order, working only a few items ahead. An error cancels those not begun."""
    pool = ThreadPoolExecutor(threads)
    ahead: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def pipeline(work: Callable[[Item], Result], batches: Iterable[Item]) -> Iterator[Result]:
    """Yields `work(batch)` in order. The first runs alone, or every thread would compile the same programs."""
    remaining = iter(batches)
    yield from map(work, itertools.islice(remaining, 1))
    yield from in_threads(work, remaining, num_threads())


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


class Budget(NamedTuple):
    """Bytes for images and features on their way through a run. Weights and compiled programs come on top.

    Attributes:
        device: On each device. The table of features gets one half, and the calls in flight the other.
        host: In this process, besides.
        is_strict: Whether the user chose `device`, so that not even a single episode may exceed it.
    """

    device: int
    host: int
    is_strict: bool = False

    @classmethod
    def of(cls, device_memory_gb: float | None = None, host_memory_gb: float | None = None) -> "Budget":
        """Checks the user's figures, and chooses those that are None."""
        statistics = jax.local_devices()[0].memory_stats() or {}
        usual = _ACCELERATOR_SHARE * statistics["bytes_limit"] if "bytes_limit" in statistics else _CPU_BYTES
        device = _in_bytes("device_memory_gb", device_memory_gb, usual)
        host = _in_bytes("host_memory_gb", host_memory_gb, _HOST_BYTES_PER_DEVICE * jax.local_device_count())
        return cls(device, host, is_strict=device_memory_gb is not None)

    @property
    def table(self) -> int:
        return self.device // 2

    @property
    def calls(self) -> int:
        return self.device - self.table

    def check(self, what: str, needed: int, allowed: int) -> None:
        """Refuses a budget of the user's whose share of `allowed` bytes is too small for something."""
        if self.is_strict and needed > allowed:
            enough = math.ceil(_STEPS_PER_GIGABYTE * 2 * needed / GIGABYTE) / _STEPS_PER_GIGABYTE
            raise InputError(f"{what} does not fit in device_memory_gb; raise it to {enough:g} or more.")

    def remedies(self, sets_batch_size: bool) -> tuple[str, str]:
        """Names what to lower if the device runs out of memory, and what if the host does."""
        on_device = f"device_memory_gb (now {self.device / GIGABYTE:.3g})"
        on_host = f"host_memory_gb (now {self.host / GIGABYTE:.3g})"
        on_device = f"batch_size or {on_device}" if sets_batch_size else on_device
        return f"{on_device}, or else image_size", on_host


def working_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the memory that one call takes on each device, besides its arguments, or 1 if that is not told."""
    usage = compiled.memory_analysis()
    return max(1, usage.temp_size_in_bytes + usage.output_size_in_bytes) if usage else 1


def bytes_of(tree: object) -> int:
    """Returns the size of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))


@contextlib.contextmanager
def if_exhausted_lower(on_device: str, on_host: str) -> Iterator[None]:
    """Turns running out of memory into one line that names these settings."""
    try:
        yield
    except MemoryError as error:
        raise InputError(f"The host ran out of memory; lower {on_host}.") from error
    except (RuntimeError, ValueError) as error:  # JAX raises either, by where the allocation failed.
        if isinstance(error, InputError) or not any(s in str(error) for s in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        raise InputError(f"The device ran out of memory; lower {on_device}.") from error


def _in_bytes(name: str, gigabytes: float | None, usual_bytes: float) -> int:
    if gigabytes is None:
        return int(usual_bytes)
    if isinstance(gigabytes, bool) or not (isinstance(gigabytes, numbers.Real) and 0 < gigabytes < math.inf):
        raise InputError(f"{name} must be a number above 0, not {gigabytes!r}.")
    return int(gigabytes * GIGABYTE)
