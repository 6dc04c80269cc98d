"""Where features and compiled programs are kept between commands."""

import os
import socket
from pathlib import Path

import jax

from ifr_jax.errors import InputError
from ifr_jax.runtime.compilations import name_compilations
from ifr_jax.runtime.programs import repair_cache_entries
from ifr_jax.storage.paths import Location, for_epath, is_remote, local_path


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
