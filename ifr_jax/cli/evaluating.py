"""`ifr evaluate`: each run of a config, in turn."""

import os
from collections.abc import Sequence

import jax

from ifr_jax.backbones.loading import load_backbone
from ifr_jax.cli.arguments import evaluation_arguments
from ifr_jax.cli.config import load_config
from ifr_jax.evaluation import hosts
from ifr_jax.evaluation.evaluator import evaluate
from ifr_jax.features.cache import cache_folder
from ifr_jax.storage.paths import as_path


def run_config(name: str, flags: Sequence[str], workdir: str) -> None:
    """Evaluates and prints. Each run of a sweep has a subfolder of the work folder."""
    with hosts.together():
        runs = {run: evaluation_arguments(settings) for run, settings in load_config(name, flags).items()}
        first, *later = runs.values()
        _cache_programs(first["cache_dir"])
        for arguments in later:  # So that the last run's weights are not found missing days from now.
            if isinstance(arguments["backbone"], str):
                load_backbone(arguments["backbone"], **{key: arguments[key] for key in ("image_size", "preprocessing")})

    for run, arguments in runs.items():
        evaluation = evaluate(**arguments, workdir=as_path(workdir) / run)
        if jax.process_index() == 0:
            print(f"Run {run}\n\n{evaluation}\n" if run else evaluation, flush=True)


def _cache_programs(cache_dir: str | None) -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache_dir) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
