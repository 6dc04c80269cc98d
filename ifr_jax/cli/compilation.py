"""Keeps compiled programs between commands."""

import os

import jax

from ifr_jax.features.cache import cache_folder


def cache_programs(cache_dir: str | None = None) -> None:
    """Turns on JAX's compilation cache, unless the user has set it up."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache_dir) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
