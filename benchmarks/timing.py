"""Timing work that may be asynchronous, and watching when episodes were adapting and what was compiled.

`python -m benchmarks.timing ARGUMENTS` is `ifr`, followed by a line of JSON with what was watched.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import jax

from ifr_jax.cli.main import main
from ifr_jax.evaluation.scoring import Program

_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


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


Span: TypeAlias = tuple[float, float]

_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


def run_ifr(*arguments: str) -> tuple[float, float, float]:
    """Returns the seconds, CPU seconds and peak megabytes of a whole `ifr` process."""
    # A child's peak starts at its parent's, so a small process stands between.
    start, command = time.perf_counter(), [sys.executable, "-m", "ifr_jax", *arguments]
    cpu_seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", _WATCHER, *command]).split())
    return time.perf_counter() - start, cpu_seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def covered(spans: list[Span]) -> float:
    """Returns the length of the union of intervals."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


@contextlib.contextmanager
def calls_in_flight() -> Iterator[list[Span]]:
    """Yields a list that gains the start and end of each call of `Program.run`, on any thread."""
    spans, run = [], Program.run

    def timed_run(*arguments: Any) -> Any:
        start = time.perf_counter()
        scores = run(*arguments)
        spans.append((start, time.perf_counter()))
        return scores

    with mock.patch.object(Program, "run", timed_run):
        yield spans


class Compilations:
    """Listens, for the rest of the process, for XLA compiling a program or loading one from the cache on disk."""

    def __init__(self) -> None:
        self._events: list[tuple[int, float]] = []
        jax.monitoring.register_event_duration_secs_listener(self._note)

    @contextlib.contextmanager
    def during(self, *, on_any_thread: bool) -> Iterator[list[float]]:
        """Yields a list that holds, once the block has ended, the seconds that each of its programs took."""
        first, durations = len(self._events), list[float]()
        yield durations
        own = threading.get_ident()
        durations += [seconds for thread, seconds in self._events[first:] if on_any_thread or thread == own]

    def _note(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILATION_EVENT:
            self._events.append((threading.get_ident(), duration_secs))


def watch() -> int:
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with calls_in_flight() as spans:
        status = main(sys.argv[1:])
    asked, found = (events.count(f"/jax/compilation_cache/{e}") for e in ("compile_requests_use_cache", "cache_hits"))
    print(json.dumps({"compiled": asked - found, "found": found, "adapting": covered(spans)}))
    return status


if __name__ == "__main__":
    sys.exit(watch())
