"""Waiting for the compiler: saying so, and not waiting for a program that runs only once."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from ifr_jax.runtime.progress import activity, end_work, name_work

_COMPILING = "/jax/core/compile/backend_compile_duration"  # JAX reports a scalar at its start, a duration at its end.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}

Model = TypeVar("Model")


def draw_weights(make: Callable[[], Model]) -> Model:
    """Returns what a function makes of random numbers, from one program that is not optimised.

    Each layer has its own unrolled copy of the random generator. Optimising them takes far longer than running them.
    """
    with activity("drawing random weights"):
        # Returned as a pytree, a model would no longer share the weights that it ties.
        graph, state = jax.jit(lambda: nnx.split(make()), compiler_options=_UNOPTIMISED)()
        return nnx.merge(graph, jax.block_until_ready(state))


@functools.cache  # So that it listens once.
def name_compilations() -> None:
    """Makes every compilation from now on an activity."""
    jax.monitoring.register_scalar_listener(_begin)
    jax.monitoring.register_event_duration_secs_listener(_end)


def _begin(event: str, value: float, **_: Any) -> None:
    if event == _COMPILING:
        name_work(threading.current_thread(), "compiling")


def _end(event: str, duration_secs: float, **_: Any) -> None:
    if event == _COMPILING:
        end_work(threading.current_thread())
