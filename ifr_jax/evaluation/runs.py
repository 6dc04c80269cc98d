"""Reads work folders back, finished or not."""

from typing import NamedTuple

from ifr_jax.errors import InputError
from ifr_jax.evaluation.experiment import FORMAT, Experiment, complete_experiment, differences
from ifr_jax.evaluation.parts import distinct_results, read_parts
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.workdir import EPISODES, read_episodes, read_summary
from ifr_jax.storage import files
from ifr_jax.storage.paths import AnyPath, Location, as_path


class Run(NamedTuple):
    """What one work folder holds. Its experiment is described as this release would describe it."""

    folder: str
    name: str
    experiment: Experiment
    results: list[EpisodeResult]


def read_runs(location: Location) -> list[Run]:
    """Returns the run in a work folder, or else those in its subfolders."""
    folder = as_path(location)
    with files.explaining_failure(location):
        if files.kind(folder) != "directory":
            raise InputError(f"{location} is not a folder. {FORMAT.remedy}")
        if run := _read_run(folder):
            return [run]
        children = [folder / name for name, is_folder in sorted(files.list_names(folder).items()) if is_folder]
        if runs := [run for child in children if (run := _read_run(child))]:
            return runs
    raise InputError(f"{location} holds no results that can be read. {FORMAT.remedy}")


def _read_run(folder: AnyPath) -> Run | None:
    if parts := [part for part in read_parts(folder).values() if part]:
        filled = [part for part in parts if part.results]
        experiment = complete_experiment((filled or parts)[-1].experiment)
        if any(differences(experiment, complete_experiment(part.experiment)) for part in filled):
            raise InputError(f"{folder} holds results of two experiments; run each in a workdir of its own.")
        return Run(str(folder), folder.name, experiment, distinct_results(filled))
    if (summarised := read_summary(folder)) and files.kind(folder / EPISODES):
        results = read_episodes(folder / EPISODES, summarised)
        return Run(str(folder), folder.name, complete_experiment(summarised), results)
    return None
