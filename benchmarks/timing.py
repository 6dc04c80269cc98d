"""Wall time of work that may be asynchronous."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Row(NamedTuple):
    """One comparison, in seconds."""

    work: str
    baseline: float
    ours: float
    note: str = ""


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """Returns the work's result, and its seconds."""
    start = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - start


def seconds(work: Callable[[], Any]) -> float:
    return timed(work)[1]


def medians(*works: Callable[[], Any], repeats: int) -> list[float]:
    """Times the works in turn, so that a change in the machine's load reaches all of them."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def calls_a_second(work: Callable[[], Any], duration: float) -> float:
    """Repeats the work, at least once, until it has taken `duration` seconds."""
    count, total = 1, seconds(work)
    while total < duration:
        count += 1
        total += seconds(work)
    return count / total
