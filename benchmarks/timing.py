"""Wall time of work that may be asynchronous."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def medians(*works: Callable[[], Any], repeats: int) -> list[float]:
    """Times the works in turn, so that a change in the machine's load reaches all of them."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
