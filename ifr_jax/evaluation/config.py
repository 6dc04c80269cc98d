"""The settings of an evaluation as one frozen object, with every check that needs no data."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.method import Method
from ifr_jax.data.dataset import SPLIT_NAMES
from ifr_jax.data.episode_lists import count_episodes
from ifr_jax.data.sources import locate, name_sources, without_options
from ifr_jax.errors import InputError, check_choice, check_integer
from ifr_jax.methods.registry import named_methods
from ifr_jax.runtime.precision import PRECISIONS, usable_precision
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath, Location, as_path, is_remote

Series = tuple[str, int | None]
"""A method's name, and the number of steps after which it is stopped early, or None if it runs to its end."""

_MAX_EPISODES, _MAX_SEEDS = 10**6, 100

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """The arguments of `evaluate`, which documents them and has their defaults. Make one with `of`.

    Attributes:
        datasets: Each one's location, by the name that it is reported under.
        per_dataset: Only for the datasets of this run.
        searches: What a grid chose, by method, once it has run.
        is_search: Whether the methods are a grid's points, of which some may diverge.
    """

    datasets: Mapping[str, str]
    methods: Mapping[str, Method]
    backbone: Location | nnx.Module
    image_size: int | None
    preprocessing: Mapping[str, Any] | None
    pooling: str | None
    protocol: str
    queries: str
    names: bool
    split: str
    num_episodes: int
    seed: int
    num_seeds: int
    steps: tuple[int, ...]
    trained_on: tuple[str, ...]
    per_dataset: Mapping[str, Mapping[str, Method]]
    grid: Mapping[str, Mapping[str, Iterable[Any]]] | None
    validation: Mapping[str, str]
    keep_predictions: bool
    precision: str
    head_precision: str
    batch_size: int | None
    device_memory_gb: float | None
    host_memory_gb: float | None
    cache_dir: Location | None
    workdir: AnyPath | None
    overwrite: bool = False
    searches: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_search: bool = False

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Takes every argument of `evaluate`, in any of the forms that it accepts."""
        datasets, methods = _named_locations(given["datasets"]), named_methods(given["methods"])
        check_counts(given["num_episodes"], given["seed"], given["num_seeds"])
        protocol = str(given["protocol"])
        converted: dict[str, Any] = {
            "protocol": protocol,
            "num_episodes": count_episodes(protocol, given["queries"], given["num_episodes"], given["num_seeds"]),
            "precision": usable_precision(given["precision"]),
            "head_precision": usable_precision(given["head_precision"]),
            "datasets": datasets,
            "methods": methods,
            "per_dataset": _replacements(given["per_dataset"] or {}, methods, list(datasets)),
            "validation": _named_locations(given["validation"]) if given["validation"] else {},
            "steps": _sorted_steps(given["steps"]),
            "trained_on": _as_tuple(given["trained_on"] or ()),
            "workdir": None if given["workdir"] is None else as_path(given["workdir"]),
        }
        return cls(**given | converted)

    def __post_init__(self) -> None:
        check_choice("split", self.split, SPLIT_NAMES)
        check_choice("head_precision", self.head_precision, PRECISIONS)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, minimum=1)
        if not isinstance(self.names, bool):
            raise InputError(f"names must be True or False, not {self.names!r}.")
        if self.validation and not self.grid:
            raise InputError("Validation data only serves to choose from a grid; give a grid, or leave it out.")
        if self.workdir is not None:
            _check_workdir(self.workdir, self.datasets.values())
        elif jax.process_count() > 1:
            raise InputError("Several processes need a workdir that all of them see; give one.")

    def for_backbone(self, backbone: Backbone) -> Self:
        """Returns the config in which each method has what it takes from the backbone, such as a temperature."""

        def completed(methods: Mapping[str, Method]) -> dict[str, Method]:
            return {name: method.for_backbone(backbone) for name, method in methods.items()}

        per_dataset = {dataset: completed(own) for dataset, own in self.per_dataset.items()}
        return dataclasses.replace(self, methods=completed(self.methods), per_dataset=per_dataset)

    def methods_on(self, dataset: str) -> dict[str, Method]:
        """Returns the methods that run on a dataset, by name."""
        return {**self.methods, **self.per_dataset.get(dataset, {})}

    def series_on(self, dataset: str) -> dict[Series, Method]:
        """Returns those methods, each followed by a copy for every one of `steps` that stops it early."""
        series: dict[Series, Method] = {}
        for name, method in self.methods_on(dataset).items():
            series[name, None] = method
            for step in self.steps:
                if (stopped := method.stopped_after(step)) is not None:
                    series[name, step] = stopped
        return series


def check_counts(num_episodes: int, seed: int, num_seeds: int = 1) -> None:
    """Refuses a number out of its range."""
    check_integer("num_seeds", num_seeds, minimum=1, maximum=_MAX_SEEDS)
    check_integer("num_episodes", num_episodes, minimum=1, maximum=_MAX_EPISODES // num_seeds)
    check_integer("seed", seed, minimum=0, maximum=2**32 - num_seeds)


def _as_tuple(one_or_several: Any) -> tuple:
    is_several = isinstance(one_or_several, Iterable) and not isinstance(one_or_several, str | os.PathLike)
    return tuple(one_or_several) if is_several else (one_or_several,)


def _named_locations(datasets: Location | Iterable[Location]) -> dict[str, str]:
    return name_sources([locate(dataset) for dataset in _as_tuple(datasets)])


def _sorted_steps(steps: int | Iterable[int]) -> tuple[int, ...]:
    steps = _as_tuple(steps)
    for step in steps:
        check_integer("Each of steps", step, minimum=0)
    return tuple(sorted(set(steps)))


def _replacements(
    per_dataset: Mapping[str, Mapping[str, Method]], methods: Mapping[str, Method], datasets: Sequence[str]
) -> dict[str, Mapping[str, Method]]:
    """Checks `per_dataset`, and drops the entries of datasets that are not in the run."""
    # A ConfigDict's keys cannot hold dots.
    spellings = {name.replace(".", "_"): name for name in datasets} | {name: name for name in datasets}
    used = {}
    for dataset, replacements in per_dataset.items():
        for name in replacements:
            check_choice(f"method for dataset {dataset}:", name, methods)
        if dataset in spellings and replacements:
            used[spellings[dataset]] = named_methods(replacements)
    if unused := [dataset for dataset in per_dataset if dataset not in spellings]:
        _log.warning("Settings for %s are not used: this run has %s.", ", ".join(unused), ", ".join(datasets))
    return used


def _check_workdir(folder: AnyPath, datasets: Iterable[str]) -> None:
    def resolve(location: Location) -> Path:
        return Path(location) if is_remote(location) else Path(location).resolve()

    for dataset in map(without_options, datasets):
        if resolve(folder).is_relative_to(resolve(dataset)):
            raise InputError(
                f"Workdir {folder} is inside dataset {dataset} and would count as a class; choose another."
            )
    with files.explaining_failure(folder):
        if files.kind(folder) == "file":
            raise InputError(f"Workdir {folder} is a file; choose a folder.")
