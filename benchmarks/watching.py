"""What happens inside a block of work: when episodes were adapting, and what was compiled."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeAlias
from unittest import mock

import jax

from ifr_jax.evaluation.runner import Program

Span: TypeAlias = tuple[float, float]

_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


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
