"""Compiling programs, and the folder in which they and features are kept between commands."""

import contextlib
import functools
import os
import socket
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
from flax import nnx

from ifr_jax.runtime.devices import in_threads, num_cores
from ifr_jax.runtime.progress import activity, end_work, name_work, progress_bar
from ifr_jax.storage.cache_folder import COMPILED, HOSTS, own_folder, user_cache
from ifr_jax.storage.files import Location, for_epath

Name = TypeVar("Name")
Program = TypeVar("Program")
Model = TypeVar("Model")

_MAX_COMPILERS = 8
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_COMPILING = "/jax/core/compile/backend_compile_duration"  # JAX reports a scalar at its start, a duration at its end.


def cache_folder(chosen: Location | None = None) -> Path:
    """Returns the chosen folder, or else `$IFR_JAX_CACHE`, or else the user's cache folder.

    In a run of several processes, each machine gets its own subfolder. The folder may be on a filesystem that they
    share, across which SQLite's locks can fail.
    """
    folder = user_cache(chosen)
    return folder / HOSTS / socket.gethostname() if jax.distributed.is_initialized() else folder


def cache_programs(cache_dir: Location | None = None) -> None:
    """Turns on JAX's compilation cache, unless the user has set it up. It needs no locks, so machines may share it."""
    name_compilations()
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError):  # A program from a folder that another user can fill might do anything.
        jax.config.update("jax_compilation_cache_dir", for_epath(own_folder(user_cache(cache_dir) / COMPILED)))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compile_all(title: str, jobs: Mapping[Name, Callable[[], Program]]) -> dict[Name, Program]:
    """Runs functions that each compile a program, several at once, and returns the programs under the same names."""
    programs = in_threads(lambda name: jobs[name](), jobs, min(num_cores(), _MAX_COMPILERS))
    compiled = {}
    with progress_bar(f"{title}: compiling", len(jobs), "program") as bar:
        for name, program in zip(jobs, programs, strict=True):
            compiled[name] = program
            bar.update()
    return compiled


def draw_weights(make: Callable[[], Model]) -> Model:
    """Calls a function that makes a model with random weights, as one program that is not optimised.

    Each layer has its own unrolled copy of the random generator. Optimising them takes far longer than running them.
    """
    with activity("drawing random weights"):
        # Returned as a pytree, a model would no longer share the weights that it ties.
        graph, state = jax.jit(lambda: nnx.split(make()), compiler_options=_UNOPTIMISED)()
        return nnx.merge(graph, jax.block_until_ready(state))


@functools.cache  # So that it listens once.
def name_compilations() -> None:
    """Has a command that is waiting for the compiler say "compiling"."""

    def begin(event: str, value: float, **_: Any) -> None:
        if event == _COMPILING:
            name_work(threading.current_thread(), "compiling")

    def end(event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILING:
            end_work(threading.current_thread())

    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)
