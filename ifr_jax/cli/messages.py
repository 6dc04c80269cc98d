"""What a command says while it works: its notes, a few warnings of each kind, and a heartbeat in long silences."""

import collections
import contextlib
import io
import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

import ifr_jax
from ifr_jax.runtime.progress import Activity, activity, innermost_activity, is_under_way
from ifr_jax.text import spelled_out

QUIET_SECONDS = 5.0
"""The silence after which a line is written. A library that holds Python's lock delays it, by a second or so."""

WAITING = "waiting for input"
"""The one activity during which silence is right, whatever other threads do meanwhile."""

MAX_REPEATS = 5
"""How many warnings are shown from one line of code."""

_IMAGE_LIBRARIES = ("PIL", "tifffile")  # Their remarks on odd metadata name no file, and are not shown.


def say(message: str) -> None:
    """Prints a line on standard error, however many like it there have been."""
    print(f"ifr: {spelled_out(message)}", file=sys.stderr)


def print_in_utf8() -> None:
    """Makes standard output the same bytes on every system, if it is a file or a pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


@contextlib.contextmanager
def heartbeat(words: str) -> Iterator[None]:
    """Prints the innermost activity, and how long it has run, whenever the block leaves standard error quiet.

    The block is itself an activity, with these words.
    """
    stream, is_over = WatchedStream(sys.stderr), threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):  # Nobody is listening any more.
            while not is_over.wait(QUIET_SECONDS - stream.silence()):
                if is_under_way(WAITING):
                    stream.restart_silence()
                elif stream.silence() >= QUIET_SECONDS:
                    stream.interject(_line(innermost_activity()))

    speaker = threading.Thread(target=beat, daemon=True)
    with activity(words), contextlib.redirect_stderr(stream):
        speaker.start()
        try:
            yield
        finally:
            is_over.set()
            speaker.join()


class WatchedStream:
    """Wraps a stream and times its silences. It starts a new line for text that would run on from a progress bar."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lock = stream, threading.RLock()
        self._last_write = time.monotonic()
        self._open_line = ""  # What follows the last line break. A bar begins with a carriage return.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def silence(self) -> float:
        """Returns the seconds since the last text."""
        return time.monotonic() - self._last_write

    def restart_silence(self) -> None:
        self._last_write = time.monotonic()

    def write(self, text: str) -> int:
        if not text:
            return 0
        with self._lock:
            shows_bar = "\r" in self._open_line and not self._open_line.endswith("\r")
            self._send(f"\n{text}" if shows_bar and text[0].isprintable() else text)
        return len(text)

    def interject(self, line: str) -> None:
        """Writes a line of its own. On a terminal, an open line such as a bar moves down to make room."""
        with self._lock:
            shown = self._open_line.lstrip("\r")
            if not shown:
                self._send(f"{line}\n")
            elif self._stream.isatty():
                self._send(f"\r{line:<{len(shown)}}\n{self._open_line}")
            else:
                self._send(f"\n{line}\n")

    def _send(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
        last_line = (self._open_line + text).rpartition("\n")[2]
        self._open_line = "".join(last_line.rpartition("\r")[1:])
        self.restart_silence()


def _line(work: Activity) -> str:
    minutes, seconds = divmod(int(time.monotonic() - work.start), 60)
    return f"ifr: {spelled_out(work.words)} [{minutes:02}:{seconds:02}]"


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
        for name in _IMAGE_LIBRARIES:
            warnings.filterwarnings("ignore", module=rf"{name}(\.|$)")
            library_log = logging.getLogger(name)
            stack.callback(library_log.setLevel, library_log.level)
            library_log.setLevel(logging.CRITICAL)
        yield


class _Repeats:
    """Lets the first few warnings from each line of code through, and counts the rest."""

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
