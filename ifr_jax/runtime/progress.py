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
    name_work(key := object(), words)
    try:
        yield
    finally:
        end_work(key)


def name_work(key: object, words: str) -> None:
    """Begins an activity that is not a block, or gives new words to the one with this key."""
    earlier = _under_way.get(key)
    _under_way[key] = Activity(words, earlier.start if earlier else time.monotonic())


def end_work(key: object) -> None:
    """Ends the activity with this key, if there is one."""
    _under_way.pop(key, None)


def innermost_activity() -> Activity:
    """Returns the one that began last, on any thread. There must be one."""
    return list(_under_way.values())[-1]


def is_under_way(words: str) -> bool:
    """Tells whether any thread has an activity with these words."""
    return any(work.words == words for work in list(_under_way.values()))


def progress_bar(description: str, total: int, unit: str, **options: Any) -> tqdm:
    """Returns a bar on standard error, which writes seldom when that is a log file."""
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        mininterval=_TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_FILE_SECONDS,
        maxinterval=_MAX_SECONDS,
        disable=not total,
        **options,
    )


class _Bar(tqdm):
    """A bar that is also an activity, whether or not it has been drawn."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._name_work()

    def update(self, n: Any = 1) -> bool | None:
        is_drawn = super().update(n)
        self._name_work()
        return is_drawn

    def close(self) -> None:
        end_work(id(self))
        super().close()

    def _name_work(self) -> None:
        if not self.disable:
            name_work(id(self), f"{self.desc}, {self.n:,} of {self.total:,} done")
