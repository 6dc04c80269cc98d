"""Keeps standard error from falling silent."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

from ifr_jax.runtime.progress import Activity, activity, innermost_activity
from ifr_jax.text import spelled_out

QUIET_SECONDS = 5.0
"""The silence after which a line is written. A library that holds Python's lock delays it, by a second or so."""

WAITING = "waiting for input"
"""The one activity during which silence is right."""


@contextlib.contextmanager
def heartbeat(words: str) -> Iterator[None]:
    """Prints the innermost activity, and how long it has run, whenever the block leaves standard error quiet.

    The block is itself an activity, with these words.
    """
    stream, is_over = WatchedStream(sys.stderr), threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):  # Nobody is listening any more.
            while not is_over.wait(QUIET_SECONDS - stream.silence()):
                if (work := innermost_activity()).words == WAITING:
                    stream.restart_silence()
                elif stream.silence() >= QUIET_SECONDS:
                    stream.interject(_line(work))

    speaker = threading.Thread(target=beat, daemon=True)
    with activity(words), contextlib.redirect_stderr(stream):
        speaker.start()
        try:
            yield
        finally:
            is_over.set()
            speaker.join()


class WatchedStream:
    """Passes text on, and knows when it last did. No message is appended to a progress bar."""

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
