"""The process that speaks for a silent command. It is run as a script, and needs only the standard library.

Each line of its standard input is a JSON object with new values for some fields of `State`. It ends with that input.
"""

import dataclasses
import json
import queue
import signal
import sys
import threading
import time


@dataclasses.dataclass
class State:
    """What is known of the command. Times are on the monotonic clock, which all processes of a machine share.

    Attributes:
        words, start: The innermost activity.
        last_output: When standard error was last written to.
        open_line: What it shows after its last line break, such as a progress bar.
    """

    words: str = "starting"
    start: float = dataclasses.field(default_factory=time.monotonic)
    last_output: float = dataclasses.field(default_factory=time.monotonic)
    open_line: str = ""


def beat(state: State, now: float, is_terminal: bool) -> tuple[str, str]:
    """Returns the text to write, and the line that is then open. On a terminal, an open line moves down."""
    minutes, seconds = divmod(int(now - state.start), 60)
    line = f"ifr: {state.words} [{minutes:02}:{seconds:02}]\n"
    if not state.open_line:
        return line, ""
    if is_terminal:
        return f"\r{' ' * len(state.open_line)}\r{line}{state.open_line}", state.open_line
    return f"\n{line}", ""


def speak(quiet_seconds: float) -> None:
    """Writes a line whenever standard error has been quiet for so long."""
    messages: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=(messages,), daemon=True).start()
    state = State()
    while True:
        try:
            message = messages.get(timeout=max(0, state.last_output + quiet_seconds - time.monotonic()))
        except queue.Empty:
            message = "{}"
        if not message:
            return
        state, now = dataclasses.replace(state, **json.loads(message)), time.monotonic()
        if now >= state.last_output + quiet_seconds:
            text, state.open_line = beat(state, now, sys.stderr.isatty())
            state.last_output = now
            print(text, end="", file=sys.stderr, flush=True)


def _listen(messages: queue.Queue[str]) -> None:
    for line in sys.stdin:
        messages.put(line)
    messages.put("")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C here too.
    speak(float(sys.argv[1]))
