"""`ifr train`."""

import contextlib
from argparse import Namespace
from pathlib import Path

import jax

from ifr_jax.cli.arguments import naming_run
from ifr_jax.cli.config import load_config
from ifr_jax.cli.training_arguments import training_arguments, warn_of_unused
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.evaluation.workdir import hold_workdir
from ifr_jax.runtime import hosts
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.runtime.joining import connect
from ifr_jax.storage.paths import local_path
from ifr_jax.training import loop
from ifr_jax.training.corpus import fingerprint
from ifr_jax.training.plan import Plan
from ifr_jax.training.snapshots import read_snapshot


def train(arguments: Namespace) -> None:
    connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            cache_programs()
            config = load_config(arguments.config, arguments.flags, default="train")
            folders = {name: local_path(arguments.workdir) / name for name in config}
            for folder in folders.values():
                stack.enter_context(hold_workdir(folder))
            runs = {name: training_arguments(settings) for name, settings in config.items()}
            warn_of_unused(arguments.flags, config.values())
            for name in list(runs)[1:]:  # So that the last run's data is not found missing days from now.
                with naming_run(name):
                    _check_ahead(runs[name].plan, folders[name])

        for name, folder in folders.items():
            _, step, accuracy = loop.train(runs[name], folder)
            if jax.process_index() == 0:
                best = "" if accuracy is None else f", whose validation accuracy of {accuracy:.2%} was the best"
                print(f"{folder} loads as the backbone of step {step:,}{best}.", flush=True)


def _check_ahead(plan: Plan, folder: Path) -> None:
    """Refuses a folder of something else, data that cannot be read, and validation episodes that cannot be drawn."""
    read_snapshot(folder)
    training, validation = plan.open_training(), plan.open_validation()
    for dataset in (*training.values(), *validation.values()):
        fingerprint(dataset)
    for name, dataset in validation.items():
        Sampler(name, dataset, Protocol.named(plan.validation_protocol), plan.seed)
