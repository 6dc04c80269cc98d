"""What the command says while it works, and what it leaves unsaid."""

import io
import logging
import subprocess
import sys
import threading
import warnings

import jax
import pytest
from jax._src import compiler
from PIL import Image

from ifr_jax.cli import evaluate
from ifr_jax.cli.main import main
from ifr_jax.cli.messages import WatchedStream
from ifr_jax.errors import InputError
from ifr_jax.runtime.compilation import name_compilations
from ifr_jax.runtime.progress import activity, innermost_activity, progress_bar

PATIENCE = 60  # Seconds, after which a test that would hang fails.

WAITS_IN_AN_IMPORT = """
import sys
from ifr_jax.cli import main, messages

assert "jax" not in sys.modules and "numpy" not in sys.modules, "The heartbeat would start too late."
messages.QUIET_SECONDS = 0.05
sys.exit(main.main())
"""


@pytest.fixture
def command(monkeypatch):
    """Runs a function as the body of a command."""

    def run(body):
        monkeypatch.setattr(evaluate, "report", lambda arguments: body())
        return main(["report", "folder"])

    return run


def test_a_piped_command_speaks_while_it_imports(tmp_path):
    (slow := tmp_path / "slow.py").write_text("import sys\nprint(input())\nsys.exit()")
    arguments = [sys.executable, "-c", WAITS_IN_AN_IMPORT, "report", "folder", "--import", slow]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, text=True, **pipes) as process:
        (timer := threading.Timer(PATIENCE, process.kill)).start()
        beats = (line for line in process.stderr if line.startswith("ifr: importing libraries [00:"))
        heard = [next(beats, None) for _ in range(3)]
        timer.cancel()
        output, _ = process.communicate("the result")
    assert all(heard) and output == "the result\n"


@pytest.mark.parametrize(
    ("before", "is_terminal", "expected"),
    [
        ("A note.\n", True, "beat\n"),
        ("A note.\n", False, "beat\n"),
        ("\r20%|#\r40%|##", True, "\rbeat  \n\r40%|##"),
        ("\r20%|#\r40%|##", False, "\nbeat\n"),
    ],
)
def test_a_beat_has_a_line_of_its_own(before, is_terminal, expected):
    text = io.StringIO()
    text.isatty = lambda: is_terminal
    stream = WatchedStream(text)
    stream.write(before)
    stream.interject("beat")
    assert text.getvalue() == before + expected


def test_no_message_joins_a_bar():
    stream = WatchedStream(text := io.StringIO())
    for piece in ("one", " line\n", "\r10%", "", "\r20%", "A warning.\n", "\r30%", "\r   \r", "A note.\n"):
        stream.write(piece)
    assert text.getvalue() == "one line\n\r10%\r20%\nA warning.\n\r30%\r   \rA note.\n"


def test_bars_and_compilations_are_activities(monkeypatch):
    def noting(*arguments, **options):
        told.append(innermost_activity().words)
        return compile_now(*arguments, **options)

    told, compile_now = [], compiler.compile_or_get_cached
    monkeypatch.setattr(compiler, "compile_or_get_cached", noting)
    name_compilations()
    with activity("fitting"):
        with progress_bar("embedding", 1200, "image", delay=99) as bar:
            bar.update(1000)
            jax.jit(lambda: 1)()
            told.append(innermost_activity().words)
        told.append(innermost_activity().words)
    assert told == ["compiling", "embedding, 1,000 of 1,200 done", "fitting"]


@pytest.mark.parametrize(
    "warn",
    [
        lambda n: logging.getLogger("ifr_jax.data").warning("Image %d is odd.", n),
        lambda n: logging.getLogger("ifr_jax.data").warning(f"Image {n} is odd."),
        lambda n: logging.Logger("another library").warning("Image %d is odd.", n),
        lambda n: warnings.warn(f"Image {n} is odd.", stacklevel=1),
    ],
)
def test_repeated_warnings_are_counted_before_the_last_word(warn, command, capsys, monkeypatch):
    def body():
        for number in range(5000):
            warn(number)
        logging.getLogger("ifr_jax.data").warning("Something else.")
        raise InputError("It failed.")

    monkeypatch.setattr(warnings, "showwarning", lambda message, *_: print(message, file=sys.stderr))
    assert command(body) == 2
    assert capsys.readouterr().err.splitlines() == [
        *(f"Image {number} is odd." for number in range(5)),
        "Something else.",
        "ifr: 4,995 more like this, not shown: Image 4 is odd.",
        "ifr: error: It failed.",
    ]


def test_remarks_on_metadata_are_shown_only_outside_the_command(command, caplog, recwarn):
    def body():
        Image.Exif().load(b"II*\x00\x08\x00\x00\x00\x05\x00")  # It promises five tags, and has none.
        Image.open(io.BytesIO(b"P5 10000 10000 255 "))  # It has more pixels than Pillow likes.
        logging.getLogger("tifffile").warning("A tag is odd.")
        logging.getLogger("PIL.TiffImagePlugin").error("A tag is odd.")

    assert command(body) == 0
    assert (len(recwarn), len(caplog.records)) == (0, 0)
    body()
    assert (len(recwarn), len(caplog.records)) == (2, 2)
