"""Exit statuses. Heavy imports wait until a command needs them, so that `--help` is quick."""

import contextlib
import gc
import importlib
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from ifr_jax.cli import interrupts
from ifr_jax.cli.heartbeat import heartbeat
from ifr_jax.cli.messages import showing_messages
from ifr_jax.cli.parser import parser
from ifr_jax.cli.user_code import import_file
from ifr_jax.errors import InputError
from ifr_jax.runtime.progress import activity
from ifr_jax.text import spelled_out


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `ifr` command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A folder's name may not suit the terminal.
    os.environ.setdefault("EPATH_USE_TF", "0")  # Or a path in a bucket would import TensorFlow, if it is there.
    try:
        arguments, rest = parser().parse_known_args(argv)
        if rest and "flags" not in arguments:
            raise InputError(f"unrecognized arguments: {' '.join(rest)}; see `ifr {arguments.command} --help`.")
        arguments.flags = rest
        with (
            interrupts.interruptible(owns_process=argv is None),
            heartbeat(f"running {arguments.command}"),
            showing_messages(),
        ):
            status = _run(arguments, owns_process=argv is None)
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print("ifr: error:", spelled_out(str(error)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(interrupts.MESSAGE, file=sys.stderr)
        return interrupts.STATUS
    return status or 0


def _run(arguments: Namespace, owns_process: bool) -> int | None:
    module, function = arguments.run
    with activity("importing libraries"), _kept_for_good() if owns_process else contextlib.nullcontext():
        for path in arguments.imports:
            import_file(path)
        command = getattr(importlib.import_module(f"ifr_jax.cli.{module}"), function)
    status = command(arguments)
    sys.stdout.flush()
    return status


@contextlib.contextmanager
def _kept_for_good() -> Iterator[None]:
    """Spares the garbage collector from going through what the block makes, again and again, and at the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
