"""One process's record of a run: what is already stored, and new results as they come."""

import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ifr_jax.core.method import Method
from ifr_jax.errors import InputError
from ifr_jax.evaluation.experiment import (
    CODE,
    Experiment,
    check_unedited,
    complete_experiment,
    differences,
    with_earlier_code,
    with_methods,
)
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.workdir import (
    EPISODES,
    FOLDER,
    SUMMARY,
    distinct_results,
    part_path,
    read_part,
    read_parts,
    read_summary,
    write_part,
)
from ifr_jax.runtime import hosts
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath

_MAX_SECONDS_UNSTORED, _MAX_SHARE_UNSTORED = 60, 0.05

REMEDY = "choose another workdir, or remove this one"


class Journal:
    """The results of one experiment, kept in a work folder if there is one.

    Attributes:
        results: Those that this process knows of, by their keys.
        predictions: Likewise, the predicted labels of those that have them.
        experiment: The one that was claimed, with the methods of any earlier results besides its own.
    """

    def __init__(self, folder: AnyPath | None) -> None:
        """Reads what is stored. Call `claim` next."""
        self._folder = folder
        self.experiment: Experiment = {}
        self._own: Experiment = {}
        self._code: dict[str, Any] = {}
        self._methods: Sequence[Method] = ()
        self._in_parts: list[Experiment] = []
        self._summarised: list[Experiment] = []
        self._unstored: list[EpisodeResult] = []
        self._read: set[AnyPath] = set()
        self._attempt = self._num_parts = 0
        self._began = self._stored = time.monotonic()
        self.results: dict[tuple, EpisodeResult] = {}
        self.predictions: dict[tuple, np.ndarray] = {}
        if folder is None:
            return
        with files.explaining_failure(folder):
            self._load(folder)
            if summarised := read_summary(folder):
                self._summarised.append(summarised)
            elif not self._read and (files.kind(folder / SUMMARY) or files.kind(folder / EPISODES)):
                raise InputError(f"Workdir {folder} holds results that this version cannot read; {REMEDY}.")

    @property
    def stored_experiment(self) -> Experiment | None:
        """The experiment that the folder's results belong to, if it has any."""
        return self._found[0] if self._found else None

    def claim(self, experiment: Experiment, methods: Sequence[Method]) -> None:
        """Refuses a folder that holds another experiment than this, which runs these methods. Nothing is written."""
        self.experiment, self._own, self._methods = experiment, experiment, methods
        self._check_found()
        named, stored = experiment["config"]["methods"], dict.fromkeys(name for _, name, _, _ in self.results)
        summarised = [name for one in self._summarised for name in one["config"]["methods"]]
        if lost := [name for name in summarised if name not in named and name not in stored]:
            raise InputError(
                f"Workdir {self._folder} has lost its folder {FOLDER}, so the results of {', '.join(lost)} would be "
                "overwritten; name those methods too, or choose another workdir."
            )
        if stored.keys() - named.keys():
            earlier = [complete_experiment(one, methods) for one in reversed(self._in_parts)]
            in_order = [name for one in earlier for name in one["config"]["methods"] if name in stored]
            self.experiment = with_methods(experiment, dict.fromkeys([*in_order, *named]), *earlier)

    def claim_code(self, code: Mapping[str, Any]) -> None:
        """After `claim`, refuses results of other code than this, which is stored with the new ones."""
        check_unedited(self._own | {CODE: code}, self._in_parts, self._folder)
        self._code = {CODE: functools.reduce(with_earlier_code, reversed(self._in_parts), code)}

    def begin(self) -> None:
        """Checks, on every process at once, that all can write to the same folder for the same experiment."""
        self._attempt = hosts.gather(time.time_ns())[0]
        if self._folder is None:
            return
        with hosts.together():
            self._write(self._folder)
        with hosts.together(), files.explaining_failure(self._folder):
            first = self._path(self._folder, process=0, number=0)
            if not (files.kind(first) and (part := read_part(first))):
                raise InputError(f"Not every host sees workdir {self._folder}; use a bucket or a shared filesystem.")
            has_same_methods = (
                self.experiment["config"]["methods"].keys() == part.experiment["config"]["methods"].keys()
            )
            if changed := differences(self.experiment, part.experiment) or ([] if has_same_methods else ["methods"]):
                raise InputError(f"Process 0 has different {', '.join(changed)}; give every host the same ones.")

    def add(self, results: Iterable[EpisodeResult], predictions: Mapping[tuple, np.ndarray]) -> None:
        """Records results. They are stored at once early in a run, and later up to a minute's worth together."""
        self.predictions |= predictions
        for result in results:
            self.results[result.key] = result
            self._unstored.append(result)
        now = time.monotonic()
        if now - self._stored >= min(_MAX_SECONDS_UNSTORED, _MAX_SHARE_UNSTORED * (now - self._began)):
            self.flush()

    def flush(self) -> None:
        """Stores whatever is not yet stored."""
        if self._folder is not None and self._unstored:
            self._write(self._folder)

    def collect(self) -> None:
        """Reads the results of all processes, once they have finished."""
        if self._folder is not None:
            with hosts.together():  # Or a part written after the first process has looked would outlive the merge.
                self._write(self._folder)  # A write makes a bucket's client forget its listing of the folder.
            with files.explaining_failure(self._folder):
                self._load(self._folder)
            self._check_found()

    def merge(self) -> None:
        """Replaces the parts that were collected by one. Only one process may call this."""
        if self._folder is None:
            return
        self._unstored = list(self.results.values())
        self._write(self._folder)
        with files.explaining_failure(self._folder):
            for path in (*self._read, *_unfinished_files(self._folder), *_unfinished_files(self._folder / FOLDER)):
                files.remove(path)

    @property
    def _found(self) -> list[Experiment]:
        return self._in_parts + self._summarised

    def _load(self, folder: AnyPath) -> None:
        parts = read_parts(folder, self._read)
        filled = [part for part in parts.values() if part and part.results]
        for part in filled:
            if part.experiment not in self._in_parts:
                self._in_parts.append(part.experiment)
            self.predictions |= part.predictions
        self._read.update(parts)
        self.results |= {result.key: result for result in distinct_results(filled)}

    def _check_found(self) -> None:
        for stored in self._found:
            if changed := differences(self._own, complete_experiment(stored, self._methods)):
                raise InputError(f"Workdir {self._folder} holds results with different {', '.join(changed)}; {REMEDY}.")

    def _path(self, folder: AnyPath, process: int, number: int) -> AnyPath:
        return part_path(folder, f"{self._attempt}-{process}-{number:06}")

    def _write(self, folder: AnyPath) -> None:
        path = self._path(folder, jax.process_index(), self._num_parts)
        write_part(path, self.experiment | self._code, self._unstored, self.predictions)
        self._unstored, self._num_parts, self._stored = [], self._num_parts + 1, time.monotonic()


def _unfinished_files(folder: AnyPath) -> list[AnyPath]:
    return [folder / name for name in files.list_names(folder) if name.startswith(".") and name.endswith(files.PARTIAL)]
