"""`ifr evaluate` and `ifr report`."""

from argparse import Namespace

import jax

from ifr_jax.backbones.loading import load_backbone
from ifr_jax.cli.arguments import evaluation_arguments
from ifr_jax.cli.config import load_config
from ifr_jax.evaluation import evaluator
from ifr_jax.reporting import writer as reporting
from ifr_jax.runtime import hosts
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.runtime.joining import connect
from ifr_jax.storage.paths import as_path


def evaluate(arguments: Namespace) -> None:
    """Evaluates and prints. Each run of a sweep has a subfolder of the work folder."""
    connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    with hosts.together():
        config = load_config(arguments.config, arguments.flags)
        runs = {run: evaluation_arguments(settings) for run, settings in config.items()}
        first, *later = runs.values()
        cache_programs(first["cache_dir"])
        for keys in later:  # So that the last run's weights are not found missing days from now.
            if isinstance(keys["backbone"], str):
                load_backbone(keys["backbone"], **{key: keys[key] for key in ("image_size", "preprocessing")})

    for run, keys in runs.items():
        evaluation = evaluator.evaluate(**keys, workdir=as_path(arguments.workdir) / run)
        if jax.process_index() == 0:
            print(f"Run {run}\n\n{evaluation}\n" if run else evaluation, flush=True)


def report(arguments: Namespace) -> None:
    print(reporting.report(arguments.folders, arguments.output, arguments.baseline))
