"""Resuming a run: which results a work folder holds already, whether this run may add to them, and storing new ones."""

import collections
import logging
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ifr_jax.data.levels import FULL_RANGE, Decoding
from ifr_jax.errors import InputError
from ifr_jax.evaluation import workdir
from ifr_jax.evaluation.config import EvalConfig, Series
from ifr_jax.evaluation.experiment import Experiment, complete_experiment, differences, method_on, with_methods
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.methods.registry import KIND, REVISION, complete_method
from ifr_jax.runtime import hosts
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath

_MAX_SECONDS_UNSTORED, _MAX_SHARE_UNSTORED = 60, 0.05
_MAX_RUN_AGAIN = 20  # Of a dataset's episodes, for a method whose code cannot be compared.

_log = logging.getLogger(__name__)


class Journal:
    """One process's record of the results, kept in the work folder if there is one.

    Its methods come in the order in which a run calls them.

    Attributes:
        results: All that this process knows of, by `EpisodeResult.key`.
        predictions: The predicted labels of some of those, by the same keys.
    """

    def __init__(self, config: EvalConfig) -> None:
        """Reads what the work folder holds."""
        self.results: dict[tuple, EpisodeResult] = {}
        self.predictions: dict[tuple, np.ndarray] = {}
        self._config, self._folder = config, config.workdir
        self._numbers = range(config.num_seeds * config.num_episodes)
        self._experiment: Experiment = {}  # This run's, with the methods of any stored results besides its own.
        self._stored: list[Experiment] = []  # The summary's and the parts', oldest first.
        self._code: dict[str, Any] = {}  # What `describe_code` gave for the stored results and for this run.
        self._revised: set[str] = set()  # The methods whose stored results are of another revision.
        self._doubtful: set[str] = set()  # The methods whose code cannot be compared with that of their results.
        self._summarised: list[str] = []  # The methods in the stored summary.
        self._parts_read: set[AnyPath] = set()
        self._unstored: list[EpisodeResult] = []
        self._attempt = self._num_parts = 0
        self._began = self._last_stored = time.monotonic()
        if (folder := self._folder) is None:
            return
        with files.explaining_failure(folder):
            if summarised := workdir.read_summary(folder):
                self._note(summarised)
                self._summarised = list(summarised["config"]["methods"])
            self._read_parts(folder)
        workdir.results_writer(folder, config.overwrite, config.keep_predictions or bool(self.predictions))

    def stored_pooling(self) -> str | None:
        """Returns the pooling of any stored results."""
        return self._stored[0]["config"]["pooling"] if self._stored else None

    def stored_decodings(self) -> dict[str, Decoding]:
        """Returns how each dataset's images were decoded for any stored results."""
        decodings = {}
        for name, dataset in self._stored[0]["datasets"].items() if self._stored else ():
            levels = dataset["levels"]
            decodings[name] = FULL_RANGE if levels is None else Decoding.restore({"levels": levels})
            for own in decodings[name].levels if levels else ():
                _log.info("%s: reading %s, as the stored results did.", name, own)
        return decodings

    def resume(self, experiment: Experiment, code: Mapping[str, Any]) -> None:
        """Joins this run's experiment to the stored one, or refuses a folder that holds another. It writes nothing."""
        own = dict.fromkeys(experiment["config"]["methods"], experiment)
        stored = {name: one for one in self._stored for name in one["config"]["methods"]}
        self._revised = {name for name in own if name in stored and _is_other_revision(name, experiment, stored[name])}
        own |= {name: stored[name] for name in self._revised}
        self._experiment = with_methods(experiment, own)
        self._check_same_experiment()

        with_results = {result.method for result in self.results.values()}
        self._check_same_code({name: code[name] for name in code if name in with_results - self._revised})
        self._code |= {name: code[name] for name in code if name not in self._revised}
        if lost := [name for name in self._summarised if name not in {*own, *with_results}]:
            raise InputError(
                f"Workdir {self._folder} has lost its folder {workdir.PARTS}, so the results of {', '.join(lost)} "
                "would be overwritten; name those methods too, or choose another workdir."
            )
        if with_results - own.keys():
            newest_first = [name for one in reversed(self._stored) for name in one["config"]["methods"]]
            earlier = {name: stored[name] for name in newest_first if name in with_results}
            self._experiment = with_methods(experiment, earlier | own)

    def missing(self, dataset: str, series: Collection[Series]) -> dict[int, list[Series]]:
        """Returns, by episode number, the series that lack a result, or predictions that are to be kept."""
        missing = collections.defaultdict(list)
        for name, steps in series:
            stored = self.predictions if self._keeps_predictions(steps) else self.results
            numbers = [number for number in self._numbers if (dataset, name, steps, number) not in stored]
            if numbers and name in self._revised:
                raise InputError(
                    f"Workdir {self._folder} holds results of another revision of {name}, to which this one cannot "
                    f"add; choose a new workdir, or leave out {name}."
                )
            for number in numbers:
                missing[number].append((name, steps))
        return dict(missing)

    def doubtful(self, dataset: str, series: Collection[Series]) -> dict[int, list[Series]]:
        """Returns, by episode number, the stored results to compute again, since their method may have been edited."""
        doubtful = collections.defaultdict(list)
        for name, steps in series:
            if name in self._doubtful:
                stored = [number for number in self._numbers if (dataset, name, steps, number) in self.results]
                for number in stored[:_MAX_RUN_AGAIN]:
                    doubtful[number].append((name, steps))
        return dict(doubtful)

    def check_same_results(self, results: Iterable[EpisodeResult]) -> None:
        """Refuses stored results whose accuracies are not these."""
        self._refuse_edited({one.method for one in results if one.accuracy != self.results[one.key].accuracy})

    def stored_digests(self, dataset: str, series: Collection[Series], numbers: range) -> dict[int, set[str | None]]:
        """Returns, for those of these episodes that have results, the hashes that the results give of its images."""
        digests = collections.defaultdict(set)
        for result in self.results.values():
            if result.dataset == dataset and (result.method, result.steps) in series and result.episode in numbers:
                digests[result.episode].add(result.images)
        return digests

    def begin(self) -> None:
        """Checks that all processes can write to the same folder for the same experiment. Each must call this."""
        self._attempt = hosts.gather(time.time_ns())[0]
        if self._folder is not None:
            with hosts.together():
                self._write_part(self._folder)
            with hosts.together(), files.explaining_failure(self._folder):
                self._check_same_as_first_process(self._folder)
        for name, dataset in self._experiment["datasets"].items():
            _log.info("%s: %s", name, dataset["description"])
        if self.results:
            pooling = ", with pooling=mean" if self._experiment["config"]["pooling"] == "mean" else ""
            _log.info("Continuing from %s stored results%s.", f"{len(self.results):,}", pooling)
        for name in sorted(self._revised):
            _log.warning("The stored results of %s are of another revision; to run this one, use a new workdir.", name)

    def add(self, results: Iterable[EpisodeResult], predictions: Mapping[tuple, np.ndarray]) -> None:
        """Records results. They are stored at once early in a run, and later up to a minute's worth together."""
        for result in results:
            self.results[result.key] = result
            self._unstored.append(result)
            if self._keeps_predictions(result.steps):
                self.predictions[result.key] = predictions[result.key].copy()  # A view would keep its whole batch.
        now = time.monotonic()
        if now - self._last_stored >= min(_MAX_SECONDS_UNSTORED, _MAX_SHARE_UNSTORED * (now - self._began)):
            self.flush()

    def flush(self) -> None:
        """Stores whatever is not yet stored."""
        if self._folder is not None and self._unstored:
            self._write_part(self._folder)

    def collect(self, series: Mapping[str, Collection[Series]]) -> tuple[Experiment, list[EpisodeResult]]:
        """Reads the results of all processes, each of which must call this, and checks each dataset's `series`.

        Returns:
            The experiment with only the methods that have every episode, and the results of those, in order.
        """
        if self._folder is not None:
            with hosts.together():  # Or a part written after the first process has looked would outlive the merge.
                self._write_part(self._folder)  # A write makes a bucket's client forget its listing of the folder.
            with hosts.together(), files.explaining_failure(self._folder):
                self._read_parts(self._folder)
                self._check_same_experiment()
                if any(self.missing(dataset, own) for dataset, own in series.items()):
                    raise InputError(f"Workdir {self._folder} lost some results during the run; run the command again.")

        datasets, names = self._experiment["datasets"], self._experiment["config"]["methods"]
        counts = collections.Counter((result.method, result.steps) for result in self.results.values())
        whole = {one for one, count in counts.items() if count == len(datasets) * len(self._numbers)}
        finished = [name for name in names if (name, None) in whole]
        if unfinished := sorted(names.keys() - finished):
            _log.warning("The results of %s are unfinished, and stay out of the tables.", ", ".join(unfinished))
        shown = [(name, steps) for name in finished for steps in (None, *self._config.steps) if (name, steps) in whole]
        results = [self.results[dataset, *one, n] for dataset in datasets for one in shown for n in self._numbers]
        return with_methods(self._experiment, dict.fromkeys(finished, self._experiment)), results

    def merge(self) -> None:
        """Replaces the parts that were collected by one. Only one process may call this."""
        if self._folder is not None:
            self._unstored = list(self.results.values())
            self._write_part(self._folder)
            workdir.remove_leftovers(self._folder, self._parts_read)

    def refusal(self, cause: str) -> InputError:
        """Returns the error for stored results that this run cannot add to."""
        return InputError(f"Workdir {self._folder} holds results {cause}; choose another workdir, or remove this one.")

    def _keeps_predictions(self, steps: int | None) -> bool:
        return self._config.keep_predictions and steps is None

    def _note(self, stored: Experiment) -> None:
        in_use = [
            method for own in (self._config.methods, *self._config.per_dataset.values()) for method in own.values()
        ]
        if (completed := complete_experiment(stored, in_use)) not in self._stored:
            self._stored.append(completed)

    def _read_parts(self, folder: AnyPath) -> None:
        parts = workdir.read_parts(folder, known=self._parts_read)
        self._parts_read.update(parts)
        for part in parts.values():
            if part and part.results:
                self._note(part.experiment)
                self._code |= part.code
                self.results |= {result.key: result for result in part.results}
                self.predictions |= part.predictions

    def _write_part(self, folder: AnyPath) -> None:
        path = workdir.part_path(folder, self._attempt, jax.process_index(), self._num_parts)
        workdir.write_part(path, workdir.Part(self._experiment, self._code, self._unstored, self.predictions))
        self._unstored, self._num_parts, self._last_stored = [], self._num_parts + 1, time.monotonic()

    def _check_same_experiment(self) -> None:
        for stored in self._stored:
            if changed := differences(self._experiment, stored):
                raise self.refusal(f"with different {', '.join(changed)}")

    def _check_same_code(self, code: Mapping[str, Any]) -> None:
        """Refuses stored results of a user's method that has been edited, and notes where that cannot be told."""
        edited = set[str]()
        for name, now in sorted(code.items()):
            then = self._code.get(name)
            if then is None or None in (*now["programs"].values(), *then["programs"].values()):
                self._doubtful.add(name)
            elif now["programs"] != then["programs"]:
                (edited if now["context"] == then["context"] else self._doubtful).add(name)
        self._refuse_edited(edited)

    def _refuse_edited(self, edited: Collection[str]) -> None:
        if edited:
            raise InputError(
                f"Workdir {self._folder} holds results of different code for {', '.join(sorted(edited))}; "
                "choose another workdir, remove this one, or undo the edit."
            )

    def _check_same_as_first_process(self, folder: AnyPath) -> None:
        path = workdir.part_path(folder, self._attempt, process=0, number=0)
        if not (files.kind(path) and (first := workdir.read_part(path))):
            raise InputError(f"Not every host sees workdir {folder}; use a bucket or a shared filesystem.")
        has_same_methods = self._experiment["config"]["methods"].keys() == first.experiment["config"]["methods"].keys()
        if changed := differences(self._experiment, first.experiment) or ([] if has_same_methods else ["methods"]):
            raise InputError(f"Process 0 has different {', '.join(changed)}; give every host the same ones.")


def _is_other_revision(name: str, experiment: Experiment, stored: Experiment) -> bool:
    """Tells whether a method's stored revision is not today's, though each setting is the same or at its default."""
    changed = set[str]()
    for dataset in experiment["datasets"]:
        now, then = method_on(experiment, name, dataset), method_on(stored, name, dataset)
        defaults = complete_method({KIND: now[KIND]})  # A revision may change one.
        chosen = {key for key in now if key in (KIND, REVISION) or now[key] != defaults.get(key)}
        changed |= {key for key in chosen & then.keys() if now[key] != then[key]}
    return changed == {REVISION}
