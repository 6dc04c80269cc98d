"""Progress bars, and names for the work that has none."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqdm import tqdm

_TERMINAL_SECONDS, _LOG_FILE_SECONDS, _MAX_SECONDS = 0.2, 30, 60  # Between two updates.


class Activity(NamedTuple):
    """What is being done, and since when on the monotonic clock."""

    words: str
    start: float


_under_way: dict[object, Activity] = {}


@contextlib.contextmanager
def activity(words: str) -> Iterator[None]:
    """Names what a block does, as in "compiling the training step". Only a command that falls silent prints it."""
    _under_way[key := object()] = Activity(words, time.monotonic())
    try:
        yield
    finally:
        del _under_way[key]


def progress_bar(description: str, total: int, unit: str, **options: Any) -> tqdm:
    """Returns a bar on standard error, which writes seldom when that is a log file."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        mininterval=_TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_FILE_SECONDS,
        maxinterval=_MAX_SECONDS,
        disable=not total,
        **options,
    )
