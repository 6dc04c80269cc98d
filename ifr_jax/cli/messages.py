"""Which warnings and log lines the command shows."""

import collections
import contextlib
import ctypes
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from PIL import Image

import ifr_jax
from ifr_jax.text import spelled_out

MAX_REPEATS = 5
"""How many warnings are shown from one line of code."""

_IMAGE_LIBRARIES = ("PIL", "tifffile")


def say(message: str) -> None:
    """Prints a line on standard error, however many like it there have been."""
    print(f"ifr: {spelled_out(message)}", file=sys.stderr)


@contextlib.contextmanager
def showing_messages() -> Iterator[None]:
    """Sends the library's log to standard error, shows a few warnings of each kind, and counts the rest at the end."""
    repeats, handler = _Repeats(), logging.StreamHandler()
    log = logging.getLogger(ifr_jax.__name__)
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)

    with contextlib.ExitStack() as stack:
        stack.callback(repeats.print_counts)
        for each in filter(None, (handler, logging.lastResort)):  # Other libraries' logs end up in the second.
            each.addFilter(repeats.filter)
            stack.callback(each.removeFilter, repeats.filter)
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = repeats.show_warning
        _quieten_image_libraries(stack)
        yield


def _quieten_image_libraries(stack: contextlib.ExitStack) -> None:
    """They remark on odd metadata, and name no file. An image that cannot be read raises an error all the same."""
    for name in _IMAGE_LIBRARIES:
        warnings.filterwarnings("ignore", module=rf"{name}(\.|$)")
        log = logging.getLogger(name)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)

    # Pillow's libtiff prints from C, and Pillow has no setting for that. Some builds, such as Windows', hide libtiff.
    with contextlib.suppress(AttributeError):
        set_handler = ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler
        set_handler.argtypes, set_handler.restype = [ctypes.c_void_p], ctypes.c_void_p
        stack.callback(set_handler, set_handler(None))


class _Repeats:
    """Counts warnings by the line of code that gives them."""

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._last_shown: dict[tuple[str, int], str] = {}
        self._show_as_usual, self._lock = warnings.showwarning, threading.RLock()

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or self._admit((record.pathname, record.lineno), record.getMessage())

    def show_warning(self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **options: Any) -> None:
        if self._admit((filename, lineno), str(message)):
            self._show_as_usual(message, category, filename, lineno, *rest, **options)

    def print_counts(self) -> None:
        for place, count in self._counts.items():
            if count > MAX_REPEATS:
                example = spelled_out(self._last_shown[place])
                print(f"ifr: {count - MAX_REPEATS:,} more like this, not shown: {example}", file=sys.stderr)

    def _admit(self, place: tuple[str, int], text: str) -> bool:
        with self._lock:
            self._counts[place] += 1
            if is_shown := self._counts[place] <= MAX_REPEATS:
                self._last_shown[place] = text
        return is_shown
