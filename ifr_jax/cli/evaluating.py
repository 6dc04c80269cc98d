"""`ifr evaluate` and `ifr report`."""

import contextlib
from argparse import Namespace

import jax

from ifr_jax.cli.arguments import evaluation_arguments, naming_run
from ifr_jax.cli.config import load_config
from ifr_jax.evaluation import evaluator
from ifr_jax.evaluation.preparation import check_ahead
from ifr_jax.evaluation.workdir import hold_workdir
from ifr_jax.reporting import writer as reporting
from ifr_jax.runtime import hosts
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.runtime.joining import connect
from ifr_jax.storage.paths import as_path


def evaluate(arguments: Namespace) -> None:
    """Evaluates and prints. Each run of a sweep has a subfolder of the work folder."""
    connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            config, workdir = load_config(arguments.config, arguments.flags), as_path(arguments.workdir)
            runs = {run: evaluation_arguments(settings) for run, settings in config.items()}
            first, *later = runs
            cache_programs(runs[first]["cache_dir"])
            if later:
                for run in runs:
                    stack.enter_context(hold_workdir(workdir / run))
            for run in later:  # So that the last run's data or weights are not found missing days from now.
                with naming_run(run):
                    check_ahead(**runs[run], workdir=workdir / run)

        for run, keys in runs.items():
            evaluation = evaluator.evaluate(**keys, workdir=workdir / run)
            if jax.process_index() == 0:
                print(f"Run {run}\n\n{evaluation}\n" if run else evaluation, flush=True)


def report(arguments: Namespace) -> None:
    print(reporting.report(arguments.folders, arguments.output, arguments.baseline))
