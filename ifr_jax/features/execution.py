"""How batches run: at what precision, on how many threads, behind what progress bar."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

import jax
from tqdm import tqdm

PRECISION = "highest"
"""Of matrix products and convolutions. GPUs and TPUs would otherwise round their inputs."""

_MAX_THREADS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_cpu() -> bool:
    """Tells whether JAX computes on the host."""
    return jax.default_backend() == "cpu"


def num_cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def num_threads() -> int:
    """Returns how many batches to have in flight.

    XLA keeps a CPU's cores busier with several small programs than with one. On an accelerator, the second
    thread loads a batch while the first one's runs.
    """
    return min(num_cores(), _MAX_THREADS) if on_cpu() else 2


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


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Splits items into runs of `size`; the last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def run_batches(
    work: Callable[[Sequence[Item]], Result], batches: Sequence[Sequence[Item]], bar: tqdm, threads: int
) -> list[Result]:
    """Applies `work` to every batch, advancing the bar by its length. An error cancels those not begun."""
    pool = ThreadPoolExecutor(threads)
    try:
        futures = {pool.submit(work, batch): len(batch) for batch in batches}
        for future in as_completed(futures):
            future.result()
            bar.update(futures[future])
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
