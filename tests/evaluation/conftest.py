"""Watches the compiled programs of an evaluation."""

import pytest

from ifr_jax.evaluation import runner
from ifr_jax.evaluation.scoring import Program


@pytest.fixture
def calls(monkeypatch):
    """The method of each call of a compiled program."""
    made, original = [], Program.run
    monkeypatch.setattr(
        Program, "run", lambda self, method, *rest: made.append(method) or original(self, method, *rest)
    )
    return made


@pytest.fixture
def programs(monkeypatch):
    """The programs that are compiled."""
    made = []
    monkeypatch.setattr(runner, "Program", lambda *given: made.append(Program(*given)) or made[-1])
    return made
