"""What the command says while it works, and what it leaves unsaid."""

import io
import logging
import os
import subprocess
import sys
import threading
import warnings

import jax
import pytest
from PIL import Image

from ifr_jax.cli import evaluating, heartbeat, pulse
from ifr_jax.cli.main import main
from ifr_jax.errors import InputError
from ifr_jax.runtime.compilations import name_compilations
from ifr_jax.runtime.progress import activity, following, progress_bar

PATIENCE = 60  # Seconds, after which a test that would hang fails.

HOLDS_THE_GIL = """
import ctypes, sys, types
from ifr_jax.cli import heartbeat, main
from ifr_jax.runtime.progress import activity

def report(arguments):
    with activity("thinking"):
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
    print("the result")

heartbeat.QUIET_SECONDS = 0.05
sys.modules["ifr_jax.cli.evaluating"] = types.SimpleNamespace(report=report)
sys.exit(main.main(["report", "folder"]))
"""


@pytest.fixture
def command(monkeypatch):
    """Runs a function as the body of a command."""

    def run(body):
        monkeypatch.setattr(evaluating, "report", lambda arguments: body())
        return main(["report", "folder"])

    return run


@pytest.mark.skipif(os.name != "posix", reason="it calls the C library")
def test_a_command_speaks_even_while_a_library_holds_the_gil():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_GIL], text=True, **pipes) as process:
        (timer := threading.Timer(PATIENCE, process.kill)).start()
        beats = (line for line in process.stderr if line.startswith("ifr: thinking [00:"))
        heard = [next(beats, None) for _ in range(3)]
        timer.cancel()
        output, _ = process.communicate("x")
    assert all(heard) and (process.returncode, output) == (0, "the result\n")


@pytest.mark.parametrize(
    ("open_line", "is_terminal", "expected"),
    [
        ("", True, ("ifr: saving [01:15]\n", "")),
        ("", False, ("ifr: saving [01:15]\n", "")),
        ("40%|#", True, ("\r     \rifr: saving [01:15]\n40%|#", "40%|#")),
        ("40%|#", False, ("\nifr: saving [01:15]\n", "")),
    ],
)
def test_a_beat_has_a_line_of_its_own(open_line, is_terminal, expected):
    assert pulse.beat(pulse.State("saving", 100, open_line=open_line), 175.5, is_terminal) == expected


def test_the_open_line_is_known_and_no_message_joins_a_bar():
    told, text = [], io.StringIO()
    stream = heartbeat._WatchedStream(text, lambda open_line, last_output: told.append(open_line))
    for piece in (
        "one",
        " line",
        "\n",
        "\r10%",
        "\r20%",
        "A warning.\n",
        "\r30%",
        "\r   \r",
        "A note.\n",
        "\r40%",
        "\n",
    ):
        stream.write(piece)
    assert told == ["one", "one line", "", "10%", "20%", "", "30%", "", "", "40%", ""]
    assert text.getvalue() == "one line\n\r10%\r20%\nA warning.\n\r30%\r   \rA note.\n\r40%\n"


def test_the_innermost_activity_bar_or_compilation_is_followed():
    told = []
    name_compilations()
    with following(told.append), activity("fitting"), progress_bar("embedding", 1200, "image", delay=99) as bar:
        bar.update(1000)
        jax.jit(lambda: 1)()
    begun, advanced = "embedding, 0 of 1,200 done", "embedding, 1,000 of 1,200 done"
    assert [words for words, _ in told] == ["fitting", begun, advanced, "compiling", advanced, "fitting"]
    assert told[1].start == told[2].start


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
        logging.getLogger("tifffile").warning("A tag is odd.")
        logging.getLogger("PIL.TiffImagePlugin").error("A tag is odd.")

    assert command(body) == 0
    assert (len(recwarn), len(caplog.records)) == (0, 0)
    body()
    assert (len(recwarn), len(caplog.records)) == (1, 2)
