"""Work on the host's threads."""

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ifr_jax.runtime.policy import device_policy

_MAX_READERS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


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
