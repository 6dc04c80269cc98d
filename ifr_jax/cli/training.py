"""`ifr train`."""

from argparse import Namespace

import jax

from ifr_jax.cli.config import load_config
from ifr_jax.cli.training_arguments import training_arguments, warn_of_unused
from ifr_jax.runtime import hosts
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.runtime.joining import connect
from ifr_jax.storage.paths import local_path
from ifr_jax.training import loop


def train(arguments: Namespace) -> None:
    connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    with hosts.together():
        cache_programs()
        config = load_config(arguments.config, arguments.flags, default="train")
        runs = {local_path(arguments.workdir) / run: training_arguments(settings) for run, settings in config.items()}
        warn_of_unused(arguments.flags, config.values())
        for run in list(runs.values())[1:]:  # So that the last run's data is not found missing days from now.
            run.plan.open_training()
            run.plan.open_validation()
    for folder, run in runs.items():
        _, step, accuracy = loop.train(run, folder)
        if jax.process_index() == 0:
            best = "" if accuracy is None else f", whose validation accuracy of {accuracy:.2%} was the best"
            print(f"{folder} loads as the backbone of step {step:,}{best}.", flush=True)
