"""Keeps standard error from falling silent.

The lines come from a small second process, since no thread of this one can write while a library holds the GIL.
"""

import contextlib
import io
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from ifr_jax.cli import pulse
from ifr_jax.runtime.progress import following
from ifr_jax.text import spelled_out

QUIET_SECONDS = 7.0
"""The silence after which a line is written. It leaves a busy machine some time before ten seconds are up."""

_MAX_TEXT = 300  # Characters. A message is then short enough for a pipe to keep it apart from another thread's.


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
    """Prints the innermost activity, and how long it has run, whenever the block leaves standard error quiet."""
    try:
        descriptor = sys.stderr.fileno()
    except io.UnsupportedOperation:  # The caller collects the text in memory, where nobody watches it.
        yield
        return

    encoding = ["-X", "utf8"] if sys.flags.utf8_mode else []
    command = [sys.executable, "-I", "-S", *encoding, pulse.__file__, str(QUIET_SECONDS)]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=descriptor) as speaker:

        def tell(**fields: Any) -> None:
            assert speaker.stdin is not None
            with contextlib.suppress(OSError, ValueError):  # It has ended, and the work can do without it.
                speaker.stdin.write(f"{json.dumps(fields)}\n".encode())

        with (
            following(lambda activity: tell(words=spelled_out(activity.words)[:_MAX_TEXT], start=activity.start)),
            contextlib.redirect_stderr(_WatchedStream(sys.stderr, tell)),  # type: ignore[type-var]
        ):
            try:
                yield
            finally:
                speaker.kill()  # A process that the command forked may hold the pipe open.


class _WatchedStream:
    """Passes text on, and tells when it did and what line it left open. No message is appended to a progress bar."""

    def __init__(self, stream: TextIO, tell: Callable[..., None]) -> None:
        self._stream, self._tell, self._line = stream, tell, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not text:
            return 0
        shows_bar = "\r" in self._line and not self._line.endswith("\r")
        line_break = "\n" if shows_bar and text[0].isprintable() else ""
        self._stream.write(line_break + text)
        last_line = (self._line + line_break + text).rpartition("\n")[2]
        _, carriage_return, visible = last_line.rpartition("\r")
        self._line = carriage_return + visible
        self._tell(last_output=time.monotonic(), open_line=visible[:_MAX_TEXT])
        return len(text)
