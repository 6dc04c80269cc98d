"""Checks of `evaluate`'s arguments that need no data."""

import os
from collections.abc import Iterable
from pathlib import Path

import jax

from ifr_jax.data.sources import locate
from ifr_jax.errors import InputError, check_integer
from ifr_jax.storage import files
from ifr_jax.storage.paths import AnyPath, Location, as_path, is_remote

_MAX_EPISODES, _MAX_SEEDS = 10**6, 100


def check_counts(num_episodes: int, seed: int, num_seeds: int, batch_size: int | None) -> None:
    """Refuses a number out of its range."""
    check_integer("num_seeds", num_seeds, minimum=1, maximum=_MAX_SEEDS)
    check_integer("num_episodes", num_episodes, minimum=1, maximum=_MAX_EPISODES // num_seeds)
    check_integer("seed", seed, minimum=0, maximum=2**32 - num_seeds)
    if batch_size is not None:
        check_integer("batch_size", batch_size, minimum=1)


def validate_steps(steps: Iterable[int]) -> list[int]:
    """Returns the distinct steps in order, given several or one."""
    steps = list(steps) if isinstance(steps, Iterable) else [steps]
    for step in steps:
        check_integer("Each of steps", step, minimum=0)
    return sorted(set(steps))


def locate_datasets(datasets: Location | Iterable[Location]) -> list[str]:
    """Returns where each is, given several or one."""
    given = [datasets] if isinstance(datasets, str | os.PathLike) else datasets
    return [locate(dataset) for dataset in given]


def validate_workdir(workdir: Location | None, sources: Iterable[str]) -> AnyPath | None:
    """Returns the work folder's path, or refuses one that cannot serve."""
    if workdir is None:
        if jax.process_count() > 1:
            raise InputError("Several processes need a workdir that all of them see; give one.")
        return None

    folder = as_path(workdir)
    for source in sources:
        if _resolve(folder).is_relative_to(_resolve(source)):
            raise InputError(f"Workdir {folder} is inside dataset {source} and would count as a class; choose another.")
    with files.explaining_failure(folder):
        if files.kind(folder) == "file":
            raise InputError(f"Workdir {folder} is a file; choose a folder.")
    return folder


def _resolve(location: Location) -> Path:
    return Path(location) if is_remote(location) else Path(location).resolve()
