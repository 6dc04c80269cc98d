"""Ctrl-C stops a command, wherever it lands."""

import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from ifr_jax.cli import evaluate, fit
from ifr_jax.cli.main import main
from ifr_jax.storage.files import replacing

PATIENCE = 60  # Seconds, after which a test that would hang fails.

STUCK = """
import os, signal, sys, threading, types
from ifr_jax.cli import main

def in_a_long_call(arguments):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # So that, like XLA, the call below does not return.
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    os.read(os.pipe()[0], 1)

def leaving_a_thread(arguments):
    threading.Thread(target=threading.Event().wait).start()
    signal.raise_signal(signal.SIGINT)

def crashing_at_shutdown(arguments):
    sys.doomed = type("Doomed", (), {"__del__": lambda self, abort=os.abort: abort()})()
    main.GRACE_SECONDS = 60
    signal.raise_signal(signal.SIGINT)

main.GRACE_SECONDS = 0.2
sys.modules["ifr_jax.cli.evaluate"] = types.SimpleNamespace(report=globals()[sys.argv[2]])
sys.exit(main.main())
"""


@pytest.fixture(autouse=True)
def foreground():
    """Tests that run as a background job inherit an ignored SIGINT."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def press():
    signal.raise_signal(signal.SIGINT)


def work_a_while():
    for _ in range(100 * PATIENCE):
        time.sleep(0.01)


def in_a_finaliser():
    type("Doomed", (), {"__del__": lambda self: press()})()


def in_the_collector():
    def callback(phase, details):
        gc.callbacks.remove(callback)
        press()

    gc.callbacks.append(callback)
    gc.collect(0)


def in_a_bare_except():
    with contextlib.suppress(BaseException):
        press()


def as_another_error():
    with contextlib.suppress(ImportError):
        try:
            press()
        except KeyboardInterrupt as error:
            raise ImportError from error


SWALLOWERS = [in_a_finaliser, in_the_collector, in_a_bare_except, as_another_error]


@pytest.mark.parametrize("swallow", SWALLOWERS)
def test_fit_does_not_go_on_to_replace_the_model(swallow, classifier, saved, bars, tmp_path, monkeypatch, capsys):
    def fit_classifier(*arguments):
        swallow()
        work_a_while()
        return classifier.model_, classifier.report_

    def contents():
        return {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}

    model = shutil.copytree(saved, tmp_path / "model")
    before = contents()
    monkeypatch.setattr(fit, "fit_classifier", fit_classifier)
    assert main(["fit", str(bars), "--output", str(model)]) == 130
    assert contents() == before and capsys.readouterr() == ("", "ifr: interrupted\n")


def test_a_command_that_ends_at_once_still_has_the_status(monkeypatch):
    monkeypatch.setattr(evaluate, "report", lambda arguments: in_a_bare_except())
    assert main(["report", "folder"]) == 130


def test_tidying_up_may_write_and_nothing_outlasts_the_command(tmp_path, monkeypatch):
    def work(arguments):
        try:
            press()
        finally:
            press()
            with replacing(tmp_path / "progress") as file:
                file.write(b"kept")

    hook, threads = sys.unraisablehook, set(threading.enumerate())
    monkeypatch.setattr(evaluate, "report", work)
    assert main(["report", "folder"]) == 130
    assert (tmp_path / "progress").read_bytes() == b"kept"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and signal.set_wakeup_fd(-1) == -1
    assert sys.unraisablehook is hook and set(threading.enumerate()) <= threads


@pytest.mark.skipif(os.name != "posix", reason="it masks signals")
@pytest.mark.parametrize("how", ["in_a_long_call", "leaving_a_thread", "crashing_at_shutdown"])
def test_a_process_that_cannot_unwind_is_ended(how):
    ended = subprocess.run([sys.executable, "-c", STUCK, "report", how], capture_output=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (130, b"ifr: interrupted\n")
