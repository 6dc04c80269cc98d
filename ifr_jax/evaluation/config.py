"""Checks of `evaluate`'s arguments that need no data.

From the methods that a user names to those that run on each dataset.
"""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.method import Method
from ifr_jax.data.sources import locate
from ifr_jax.errors import InputError, check_choice, check_integer
from ifr_jax.methods.registry import describe_method, named_methods
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath, Location, as_path, is_remote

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


_log = logging.getLogger(__name__)


class Variant(NamedTuple):
    """A method's name, and the step at which it is stopped early, if it is."""

    name: str
    steps: int | None


@dataclasses.dataclass(frozen=True)
class Lineup:
    """A run's methods by name, and for some datasets the methods that replace them."""

    methods: Mapping[str, Method]
    per_dataset: Mapping[str, Mapping[str, Method]]

    @classmethod
    def of(cls, methods: Any, per_dataset: Mapping[str, Mapping[str, Method]], datasets: Sequence[str]) -> "Lineup":
        """Checks what `evaluate` was given, and drops the replacements for datasets that are not in the run."""
        methods = named_methods(methods)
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
        return cls(methods, used)

    def for_backbone(self, backbone: Backbone) -> "Lineup":
        """Gives each method what it takes from the backbone."""
        return self._map(lambda dataset, name, method: method.for_backbone(backbone))

    def describe(self) -> dict[str, Any]:
        """Returns the entries `methods`, `per_dataset` and `transductive` of a stored config."""
        everywhere = (self.methods, *self.per_dataset.values())
        transductive = [
            name for name in self.methods if any(name in own and own[name].needs.unlabelled for own in everywhere)
        ]
        return vars(self._map(lambda dataset, name, method: describe_method(method))) | {"transductive": transductive}

    def in_use(self) -> list[Method]:
        """Returns every method, on whichever dataset it runs."""
        return [method for methods in (self.methods, *self.per_dataset.values()) for method in methods.values()]

    def on(self, dataset: str) -> dict[str, Method]:
        """Returns the methods that run on a dataset, by name."""
        return {**self.methods, **self.per_dataset.get(dataset, {})}

    def variants(self, dataset: str, steps: Sequence[int]) -> dict[Variant, Method]:
        """Returns each method of a dataset, then copies that stop at those of the steps that come before its last."""
        variants = {}
        for name, method in self.on(dataset).items():
            variants[Variant(name, None)] = method
            for step in steps:
                if (stopped := method.stopped_after(step)) is not None:
                    variants[Variant(name, step)] = stopped
        return variants

    def _map(self, change: Callable[[str | None, str, Method], Any]) -> "Lineup":
        def change_all(dataset: str | None, methods: Mapping[str, Method]) -> dict[str, Any]:
            return {name: change(dataset, name, method) for name, method in methods.items()}

        per_dataset = {dataset: change_all(dataset, own) for dataset, own in self.per_dataset.items()}
        return Lineup(change_all(None, self.methods), per_dataset)
