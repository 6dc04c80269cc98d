"""Merges the runs that may be compared into one section of the report, and lists each section's settings."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ifr_jax.data.sources import name_sources
from ifr_jax.evaluation.config import Series
from ifr_jax.evaluation.experiment import given_hashes, method_on
from ifr_jax.evaluation.results import NAMES_NOTE, format_search, format_values
from ifr_jax.evaluation.workdir import Run
from ifr_jax.methods.registry import REVISION

# A seed's number and the episode's index under that seed, which do not depend on a run's length.
_Episode = tuple[int, int]


@dataclasses.dataclass
class DatasetResults:
    """All that the runs of a section measured on one dataset.

    Attributes:
        name: Unique in its section.
        given_name: What its runs call it.
        record: Its entry in their experiments.
        planned: The most episodes that any of them was to run.
        settings: Each method's kind and hyperparameters on this dataset.
        digests: The hash of each episode's images, where known.
        accuracies: By series, and then by episode.
    """

    name: str
    given_name: str
    record: Mapping[str, Any]
    planned: int = 0
    settings: dict[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    digests: dict[_Episode, str] = dataclasses.field(default_factory=dict)
    accuracies: dict[Series, dict[_Episode, float]] = dataclasses.field(default_factory=dict)

    def paired_accuracies(self, curves: bool = False) -> dict[Series, np.ndarray]:
        """Returns accuracies on the episodes that every series has. Only `curves` includes those stopped early."""
        chosen = {series: values for series, values in self.accuracies.items() if curves or series[1] is None}
        shared = sorted(set.intersection(*map(set, chosen.values()))) if chosen else []
        return {series: np.array([values[e] for e in shared]) for series, values in chosen.items() if shared}


class Section:
    """Runs of one protocol, under the same `conditions`.

    Attributes:
        methods: Each one's kind and hyperparameters, before any that a dataset replaces.
        conditions: The kind of queries, use of names, split, seed, weights or given features, preprocessing, pooling
            and precision.
        transductive: The methods that read the queries.
        searches: For each method whose settings a grid chose, a sentence that says so.
        trained_on: The backbone's training datasets; empty if unknown.
        notes: What a reader must know before trusting the figures.
    """

    def __init__(self, number: int, runs: Sequence[Run]) -> None:
        self.runs, self.experiment, self.config = runs, runs[0].experiment, runs[0].experiment["config"]
        self.number, self.conditions = number, _conditions(runs[0])
        self.transductive: set[str] = set()
        self.searches: dict[str, str] = {}
        self.name = f"{number}. {runs[0].name}" + (f" and {len(runs) - 1} more" if runs[1:] else "")
        self.methods: dict[str, Mapping[str, Any]] = {}
        self.datasets: list[DatasetResults] = []
        self.notes = [NAMES_NOTE] if self.config["names"] else []
        self._given_names: dict[str, str] = {}

        declared = {frozenset(run.experiment["config"]["trained_on"]) for run in runs} - {frozenset()}
        self.trained_on: frozenset[str] = next(iter(declared)) if len(declared) == 1 else frozenset()
        if len(declared) > 1:
            self.notes.append("These runs disagree on trained_on, so no dataset counts as seen or unseen.")
        for run in runs:
            self._add(run)

    def is_seen(self, dataset: DatasetResults) -> bool | None:
        """Tells whether the backbone was trained on this dataset; None if unknown."""
        names = {dataset.given_name, dataset.record["meta_dataset"]}
        return bool(names & self.trained_on) if self.trained_on else None

    def baseline(self, wanted: str | None) -> str:
        """Returns the method that the others are compared with."""
        return next(name for name in (wanted, "url", *self.methods) if name is not None and name in self.methods)

    def _add(self, run: Run) -> None:
        config = run.experiment["config"]
        digests: dict[str, dict[_Episode, str]] = {name: {} for name in run.experiment["datasets"]}
        for result in run.results:
            if result.images is not None:
                digests[result.dataset][divmod(result.episode, config["num_episodes"])] = result.images
        datasets = {name: self._dataset(run, name, own) for name, own in digests.items()}
        methods = {name: self._method(run, name, list(datasets.values())) for name in config["methods"]}
        self.transductive |= {methods[name] for name in config["transductive"]}
        self.searches |= {methods[name]: format_search(methods[name], own) for name, own in config["searches"].items()}

        for result in run.results:
            known = datasets[result.dataset].accuracies.setdefault((methods[result.method], result.steps), {})
            known[divmod(result.episode, config["num_episodes"])] = result.accuracy
        if len(self.runs) > 1 and any(result.images is None for result in run.results):
            self.notes.append(f"Run {run.folder} has no record of its images; its episodes are paired by number alone.")
        if _is_unfinished(run):
            self.notes.append(f"Run {run.folder} is unfinished; methods are compared on the episodes that all have.")

    def _dataset(self, run: Run, name: str, digests: Mapping[_Episode, str]) -> DatasetResults:
        """Returns the section's entry for a run's dataset. A namesake with other classes or images gets a new one."""
        record, config = run.experiment["datasets"][name], run.experiment["config"]
        namesakes = [dataset for dataset in self.datasets if dataset.given_name == name]
        for dataset in namesakes:
            same_images = all(dataset.digests.get(episode, own) == own for episode, own in digests.items())
            if same_images and _identity(dataset.record) == _identity(record):
                dataset.record = record if record["warning"] else dataset.record
                break
        else:
            dataset = DatasetResults(_free_name(name, run, [d.name for d in self.datasets]), name, record)
            self.datasets.append(dataset)
            if namesakes:
                self.notes.append(f"Dataset {name} has other images in {run.folder}; it is shown as {dataset.name}.")
        dataset.digests |= digests
        dataset.planned = max(dataset.planned, config["num_episodes"] * config["num_seeds"])
        return dataset

    def _method(self, run: Run, name: str, datasets: Sequence[DatasetResults]) -> str:
        """Returns the name to show a run's method under. A namesake that differs at all gets a new one."""
        general = run.experiment["config"]["methods"][name]
        own = [(dataset, method_on(run.experiment, name, dataset.given_name)) for dataset in datasets]
        namesakes = [shown for shown, given in self._given_names.items() if given == name]
        alike = [n for n in namesakes if self.methods[n] == general and all(d.settings.get(n, s) == s for d, s in own)]
        for shown in alike:
            if _agrees(run, name, shown, datasets):
                break
        else:
            shown = _free_name(name, run, self.methods)
            self.methods[shown], self._given_names[shown] = general, name
            if namesakes:
                is_revised = all(self.methods[other][REVISION] != general[REVISION] for other in namesakes)
                difference = "other results" if alike else "another revision" if is_revised else "other settings"
                self.notes.append(f"Method {name} has {difference} in {run.folder}; it is shown as {shown}.")
        for dataset, settings in own:
            dataset.settings[shown] = settings
        return shown


def merge(runs: Sequence[Run]) -> list[Section]:
    """Returns a section for each set of runs that may be compared, in the order given. Their folders become names."""
    groups = collections.defaultdict(list)
    by_folder = {run.folder: run for run in runs}
    for name, folder in name_sources(list(by_folder)).items():
        run = by_folder[folder]._replace(folder=name, name=name.rpartition("/")[2])
        groups[run.experiment["config"]["protocol"], _conditions(run)].append(run)
    return [Section(number, group) for number, group in enumerate(groups.values(), start=1)]


def _agrees(run: Run, name: str, shown: str, datasets: Sequence[DatasetResults]) -> bool:
    """Tells whether a run's method has the accuracies of the one that is shown so, on every episode that both have."""
    known = {dataset.given_name: dataset.accuracies for dataset in datasets}
    for result in run.results:
        episode = divmod(result.episode, run.experiment["config"]["num_episodes"])
        earlier = known[result.dataset].get((shown, result.steps), {}).get(episode, result.accuracy)
        if result.method == name and earlier != result.accuracy:
            return False
    return True


def _conditions(run: Run) -> Hashable:
    config, experiment = run.experiment["config"], run.experiment
    backbone = experiment["weights_sha256"], json.dumps(experiment["preprocessing"], sort_keys=True)
    given = frozenset(given_hashes(experiment).values())
    features = backbone, given, experiment["pooled"], config["precision"], config["head_precision"]
    return config["queries"], config["names"], config["split"], config["seed"], features


def _is_unfinished(run: Run) -> bool:
    config = run.experiment["config"]
    series = {(dataset, method, None) for dataset in run.experiment["datasets"] for method in config["methods"]}
    started = {(result.dataset, result.method, result.steps) for result in run.results}
    return len(run.results) < len(series | started) * config["num_episodes"] * config["num_seeds"]


def _free_name(name: str, run: Run, taken: Container[str]) -> str:
    """Returns the name or, if it is taken, the name with the run's."""
    numbered = (f"{name} ({run.name}, {number})" for number in itertools.count(2))
    return next(n for n in itertools.chain([name, f"{name} ({run.name})"], numbered) if n not in taken)


def _identity(record: Mapping[str, Any]) -> list[Any]:
    """Returns what two runs' entries for one dataset must share. No levels and unmeasured levels count as the same."""
    return [record["classes_sha256"], record["meta_dataset"], record["levels"] or None]


def list_settings(section: Section) -> list[tuple[str, str]]:
    """Returns all that decided the section's figures, with every hyperparameter."""
    config, experiment = section.config, section.experiment
    listed = [
        *((key, str(config[key])) for key in ("protocol", "queries", "names", "split", "seed", "backbone")),
        *_of_features(experiment),
        ("head precision", config["head_precision"]),
        ("trained_on", ", ".join(sorted(section.trained_on)) or "unknown"),
    ]
    for run in section.runs:
        sizes = {key: run.experiment["config"][key] for key in ("num_episodes", "num_seeds", "steps")}
        listed.append((f"run {run.name}", f"{run.folder}: {format_values(sizes)}"))
    for dataset in section.datasets:
        listed.append((f"dataset {dataset.name}", dataset.record["description"]))
        listed += [(f"levels of {dataset.name}", format_values(levels)) for levels in dataset.record["levels"] or ()]

    for method, general in section.methods.items():
        listed.append((f"method {method}", format_values(general)))
        exceptions = collections.defaultdict(list)
        for dataset in section.datasets:
            own = dataset.settings.get(method, general)
            if changed := {key: value for key, value in own.items() if general.get(key) != value}:
                exceptions[format_values(changed)].append(dataset.name)
        listed += [(f"method {method}", f"on {', '.join(names)}: {fields}") for fields, names in exceptions.items()]
    return listed


def _of_features(experiment: Mapping[str, Any]) -> list[tuple[str, str]]:
    if hashes := given_hashes(experiment):
        return [(f"features_sha256 of {name}", value) for name, value in hashes.items()]
    preprocessings = experiment["preprocessing"].get("members", [experiment["preprocessing"]])
    return [
        ("weights_sha256", experiment["weights_sha256"]),
        ("pooling", experiment["pooled"]),
        *(("preprocessing", format_values(own)) for own in preprocessings),
        ("precision", experiment["config"]["precision"]),
    ]
