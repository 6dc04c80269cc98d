"""Makes sure that Ctrl-C stops the command.

Python raises `KeyboardInterrupt` once, in whatever code runs next. A finaliser, a callback of the garbage collector or
a library's `except` may drop it, and a long call into XLA puts it off.
"""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

STATUS, MESSAGE = 130, "ifr: interrupted"

GRACE_SECONDS = 3.0
"""How long the command may take to tidy up. What it stores is safe from a kill at any moment."""

_REPEAT_SECONDS = 0.05
_FILE_EVENTS = ("open", "os.rename", "os.remove")  # Python's audit events. `os.replace` counts as a rename.
_CTRL_C = bytes([signal.SIGINT])


@contextlib.contextmanager
def interruptible(owns_process: bool) -> Iterator[None]:
    """After Ctrl-C, the block touches no file except to tidy up, and raises `KeyboardInterrupt` however it ends.

    If the process is the command's own, it ends after `GRACE_SECONDS`, even inside a library or with threads running.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # As in a background job.
        yield
        return

    guard = _Guard(owns_process)
    try:
        yield
    finally:
        guard.is_over = True  # Before any call, since signals are handled there.
        guard.close()
        if guard.is_interrupted:
            raise KeyboardInterrupt


class _Guard:
    """Remembers Ctrl-C, and raises it again until the command is on its way out."""

    def __init__(self, owns_process: bool) -> None:
        self.is_interrupted = self.is_over = False
        self._owns_process = owns_process
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        self._usual_wakeup = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        self._usual_hook, sys.unraisablehook = sys.unraisablehook, self._on_dropped
        signal.signal(signal.SIGINT, self._on_signal)

    def close(self) -> None:
        signal.set_wakeup_fd(self._usual_wakeup)
        self._wakeup.shutdown(socket.SHUT_WR)
        self._watcher.join()
        self._wakeup.close()
        self._signals.close()
        sys.unraisablehook = self._usual_hook
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_signal(self, *_: Any) -> None:
        self._remember()
        self._stop()

    def _on_dropped(self, dropped: Any) -> None:
        if not issubclass(dropped.exc_type, KeyboardInterrupt):
            self._usual_hook(dropped)
        elif not self.is_interrupted:
            self._remember()
            self._wakeup.send(_CTRL_C)

    def _on_audit(self, event: str, _: Any) -> None:
        if event in _FILE_EVENTS and threading.get_ident() == threading.main_thread().ident:
            self._stop()

    def _remember(self) -> None:
        if not self.is_interrupted:
            self.is_interrupted = True
            sys.addaudithook(self._on_audit)  # Only now, because a hook slows Python down and cannot be removed.

    def _stop(self) -> None:
        if not (self.is_over or _is_tidying_up()):
            raise KeyboardInterrupt

    def _watch(self) -> None:
        """Python writes a signal's number to the socket at once, even while the main thread is inside a library."""
        while (number := self._signals.recv(1)) != _CTRL_C:
            if not number:
                return
        if self._owns_process:
            timer = threading.Timer(GRACE_SECONDS, self._end_process)
            timer.daemon = True
            timer.start()
        while not self.is_over:
            _thread.interrupt_main()
            time.sleep(_REPEAT_SECONDS)

    def _end_process(self) -> None:
        try:
            if not self.is_over:  # Otherwise the command has said so itself.
                print(MESSAGE, file=sys.stderr, flush=True)
        finally:
            os._exit(STATUS)


def _is_tidying_up() -> bool:
    """Tells whether this thread is in an `except`, `finally` or `__exit__` that an interrupt has led to."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
