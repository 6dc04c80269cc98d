"""JAX's compilation cache: repairing its entries, and sharing them among the processes of a run.

JAX never replaces an entry, even one that it cannot read. It writes the cache from process 0 alone, and its keys name
the cache's folder and, on a CPU, the process. There are no settings for that, so this module, and no other, reaches
into JAX's private parts.

Waiting for the compiler: saying so, and not waiting for a program that runs only once.

Where features and compiled programs are kept between commands.
"""

import contextlib
import copy
import functools
import logging
import os
import platform
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import jax
import numpy as np
from flax import nnx
from jax._src import cache_key, compilation_cache, compiler, lru_cache

from ifr_jax.errors import InputError
from ifr_jax.runtime import hosts
from ifr_jax.runtime.devices import in_threads, num_cores
from ifr_jax.runtime.progress import activity, end_work, name_work, progress_bar
from ifr_jax.storage.files import Location, cause, for_epath, is_remote, local_path

_MAX_COMPILERS = 8

_hash_options_as_jax_does = cache_key._hash_serialized_compile_options

_log = logging.getLogger(__name__)

Program = TypeVar("Program")


def repair_cache_entries() -> None:
    """Has a cache that JAX opens from now on replace the entries that cannot be read, without a warning."""
    compilation_cache.LRUCache = _RepairingCache  # type: ignore[misc]
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")


class _RepairingCache(lru_cache.LRUCache):
    """JAX stores a program only if it could not load it, so an entry that is already there is of no use."""

    _has_warned = False

    def put(self, key: str, value: bytes) -> None:
        entry = self.path / f"{key}{lru_cache._CACHE_SUFFIX}"
        try:
            if self.get(key) != value:
                entry.unlink(missing_ok=True)
                super().put(key, value)
        except OSError as error:
            with contextlib.suppress(OSError):
                entry.unlink(missing_ok=True)
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "Cannot keep compiled programs in %s (%s); the next run compiles again.", self.path, cause(error)
                )


@contextlib.contextmanager
def cached_by_every_process() -> Iterator[None]:
    """Has each process keep what it compiles in the block, under a key that is the same on a like host."""
    with contextlib.ExitStack() as stack:
        if jax.process_count() > 1:
            stack.enter_context(mock.patch.object(compiler, "_cache_write", _write))
            stack.enter_context(mock.patch.object(cache_key, "_hash_serialized_compile_options", _hash_options))
        if jax.process_count() > 1 and jax.default_backend() == "cpu":
            stack.enter_context(mock.patch.object(cache_key, "_hash_accelerator_config", _hash_processor))
        yield


def compile_all(title: str, jobs: Mapping[str, Callable[[], Program]]) -> dict[str, Program]:
    """Runs jobs that compile, on threads. Every process must call this, and one compiles a name that several have."""

    def run(names: list[str]) -> dict[str, Program]:
        programs = in_threads(lambda name: jobs[name](), names, min(num_cores(), _MAX_COMPILERS))
        compiled = {}
        with progress_bar(f"{title}: compiling", len(names), "program") as bar:
            for name, program in zip(names, programs, strict=True):
                compiled[name] = program
                bar.update()
        return compiled

    done = {}
    if jax.process_count() > 1:
        cache = compilation_cache._get_cache(jax.local_devices()[0].client)
        with _keys_used() as keys:
            done = run(_own_share(sorted(jobs) if cache else []))
        for entries in hosts.exchange({key: cache.get(key) for key in keys} if cache else {}):
            for key, entry in entries.items():
                if cache and entry:
                    cache.put(key, entry)
    return done | run([name for name in jobs if name not in done])


def _own_share(names: list[str]) -> list[str]:
    """Deals each name to one of the processes that have it."""
    lists, share = hosts.exchange(names), []
    for turn, name in enumerate(sorted(set().union(*lists))):
        having = [process for process, own in enumerate(lists) if name in own]
        if having[turn % len(having)] == jax.process_index():
            share.append(name)
    return share


@contextlib.contextmanager
def _keys_used() -> Iterator[set[str]]:
    keys, get = set[str](), cache_key.get

    def noting(*arguments: Any, **options: Any) -> str:
        keys.add(key := get(*arguments, **options))
        return key

    with mock.patch.object(cache_key, "get", noting):
        yield keys


def _write(key: str, seconds: float, name: str, backend: Any, executable: Any, host_callbacks: Any = ()) -> None:
    if not host_callbacks:
        with contextlib.suppress(OSError):  # A full disk costs only a later compilation.
            compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))


def _hash_options(digest: Any, options: Any, strip_device_assignment: bool = False) -> None:
    options = copy.deepcopy(options)
    options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir = ""
    _hash_options_as_jax_does(digest, options, strip_device_assignment or jax.default_backend() == "cpu")


def _hash_processor(digest: Any, devices: np.ndarray) -> None:
    """Stands for the instructions that a program may use, and for whether it spans processes."""
    processes = {device.process_index for device in devices.flat}
    instructions = np.show_config("dicts")["SIMD Extensions"]
    digest.update(repr((platform.machine(), instructions, devices.size, len(processes))).encode())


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


def cache_folder(chosen: Location | None = None) -> Path:
    """Returns the chosen folder, or else `$IFR_JAX_CACHE`, or else the user's cache folder.

    In a run of several processes, each machine gets its own subfolder. The folder may be on a filesystem that they
    share, across which SQLite's locks can fail.
    """
    folder = _top_folder(chosen)
    return folder / "hosts" / socket.gethostname() if jax.distributed.is_initialized() else folder


def cache_programs(cache_dir: str | None = None) -> None:
    """Turns on JAX's compilation cache, unless the user has set it up. It needs no locks, so machines may share it."""
    repair_cache_entries()
    name_compilations()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", for_epath(_top_folder(cache_dir) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _top_folder(chosen: Location | None) -> Path:
    folder = chosen or os.environ.get("IFR_JAX_CACHE") or _users_cache_folder()
    if is_remote(folder):
        raise InputError(f"The cache cannot be in a bucket ({folder}); set cache_dir to a folder on a local disk.")
    return local_path(folder)


def _users_cache_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("ifr_jax")
