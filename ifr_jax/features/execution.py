"""How batches run: at what precision, on which devices and threads, behind what progress bar."""

import collections
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

PRECISION = "highest"
"""Of matrix products and convolutions. GPUs and TPUs would otherwise round their inputs."""

BATCH_AXIS = "batch"

_MAX_THREADS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_cpu() -> bool:
    """Tells whether JAX computes on the host."""
    return jax.default_backend() == "cpu"


def num_cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def num_readers() -> int:
    """Returns how many images to read and decode at once."""
    return min(num_cores(), 32)


def num_threads() -> int:
    """Returns how many batches to have in flight.

    XLA keeps a CPU's cores busier with several small programs than with one. On an accelerator, the second
    thread loads a batch while the first one's runs.
    """
    return min(num_cores(), _MAX_THREADS) if on_cpu() else 2


def local_mesh() -> Mesh:
    """Returns this process's devices, along one axis."""
    return Mesh(jax.local_devices(), (BATCH_AXIS,))


def over_devices(function: Callable[[Any, Any], Any], mesh: Mesh | AbstractMesh) -> jax.stages.Wrapped:
    """Jits `function(shared, batch)` so that each device runs it on its own slice of the batch's first axis."""

    def precise(shared: Any, batch: Any) -> Any:
        with jax.default_matmul_precision(PRECISION):
            return function(shared, batch)

    whole, sliced = PartitionSpec(), PartitionSpec(BATCH_AXIS)
    # check_vma would refuse a scan whose carry starts from constants, as an optimiser's state does.
    mapped = jax.shard_map(precise, mesh=mesh, in_specs=(whole, sliced), out_specs=sliced, check_vma=False)
    return jax.jit(mapped, in_shardings=(NamedSharding(mesh, whole), NamedSharding(mesh, sliced)))


def spread(batch: Any, mesh: Mesh) -> Any:
    """Sends each device its slice of a batch. With several processes, `jit` refuses to do this itself."""
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec(BATCH_AXIS)))


def progress_bar(description: str, total: int, unit: str, **options: Any) -> tqdm:
    """Returns a bar on standard error, which writes seldom when that is a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        mininterval=interval,
        maxinterval=60,
        disable=not total,
        **options,
    )


def chunks(items: Any, size: int) -> Iterator[Sequence[Any]]:
    """Splits a sequence or an array into runs of `size`; the last may be shorter."""
    return (items[start : start + size] for start in range(0, len(items), size))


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
