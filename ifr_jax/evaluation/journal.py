"""One process's record of a run: what is already stored, and new results as they come."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from ifr_jax.core.method import Method
from ifr_jax.errors import InputError
from ifr_jax.evaluation.experiment import Experiment, complete_experiment, differences
from ifr_jax.evaluation.parts import FOLDER, distinct_results, part_path, read_part, read_parts, write_part
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.workdir import EPISODES, SUMMARY, read_summary
from ifr_jax.runtime import hosts
from ifr_jax.storage.files import PARTIAL

_MAX_SECONDS_UNSTORED, _MAX_SHARE_UNSTORED = 60, 0.05

REMEDY = "choose another workdir, or remove this one"


class Journal:
    """The results of one experiment, kept in a work folder if there is one.

    Attributes:
        results: Those that this process knows of, by their keys.
    """

    def __init__(self, folder: epath.Path | None) -> None:
        """Reads what is stored. Call `claim` next."""
        self._folder = folder
        self._experiment: Experiment = {}
        self._methods: Sequence[Method] = ()
        self._found: list[Experiment] = []
        self._unstored: list[EpisodeResult] = []
        self._read: set[epath.Path] = set()
        self._attempt = self._num_parts = 0
        self._began = self._stored = time.monotonic()
        self.results: dict[tuple, EpisodeResult] = {}
        if folder is None:
            return
        self._load(folder)
        if summarised := read_summary(folder):
            self._found.append(summarised)
        elif not self._read and ((folder / SUMMARY).exists() or (folder / EPISODES).exists()):
            raise InputError(f"Workdir {folder} holds results that this version cannot read; {REMEDY}.")

    @property
    def stored_config(self) -> Mapping[str, Any] | None:
        """The settings that the folder's results were computed with, if it has any."""
        return self._found[0]["config"] if self._found else None

    def claim(self, experiment: Experiment, methods: Sequence[Method]) -> None:
        """Refuses a folder that holds anything but this experiment, which runs these methods. Nothing is written."""
        self._experiment, self._methods = experiment, methods
        self._check_found()

    def begin(self) -> None:
        """Checks, on every process at once, that all can write to the same folder for the same experiment."""
        self._attempt = hosts.gather(time.time_ns())[0]
        if self._folder is None:
            return
        with hosts.together():
            self._write(self._folder)
        with hosts.together():
            first = self._path(self._folder, process=0, number=0)
            if not (first.exists() and (part := read_part(first))):
                raise InputError(f"Not every host sees workdir {self._folder}; use a bucket or a shared filesystem.")
            if changed := differences(self._experiment, part.experiment):
                raise InputError(f"Process 0 has different {', '.join(changed)}; give every host the same ones.")

    def add(self, results: Iterable[EpisodeResult]) -> None:
        """Records results. They are stored at once early in a run, and later up to a minute's worth together."""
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
            self._load(self._folder)
            self._check_found()

    def merge(self) -> None:
        """Replaces the parts that were collected by one. Only one process may call this."""
        if self._folder is None:
            return
        self._unstored = list(self.results.values())
        self._write(self._folder)
        leftovers = [p for folder in (self._folder, self._folder / FOLDER) for p in folder.iterdir()]
        for path in (*self._read, *(p for p in leftovers if p.name.startswith(".") and p.name.endswith(PARTIAL))):
            path.unlink(missing_ok=True)

    def _load(self, folder: epath.Path) -> None:
        parts = read_parts(folder, self._read)
        filled = [part for part in parts.values() if part and part.results]
        for part in filled:
            if part.experiment not in self._found:
                self._found.append(part.experiment)
        self._read.update(parts)
        self.results |= {result.key: result for result in distinct_results(filled)}

    def _check_found(self) -> None:
        for stored in self._found:
            if changed := differences(self._experiment, complete_experiment(stored, self._methods)):
                raise InputError(f"Workdir {self._folder} holds results with different {', '.join(changed)}; {REMEDY}.")

    def _path(self, folder: epath.Path, process: int, number: int) -> epath.Path:
        return part_path(folder, f"{self._attempt}-{process}-{number:06}")

    def _write(self, folder: epath.Path) -> None:
        write_part(self._path(folder, jax.process_index(), self._num_parts), self._experiment, self._unstored)
        self._unstored, self._num_parts, self._stored = [], self._num_parts + 1, time.monotonic()
