"""From the methods that a user names to those that run on each dataset."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.core.method import Method, check_hyperparameters
from ifr_jax.methods.registry import METHODS

_log = logging.getLogger(__name__)


class Variant(NamedTuple):
    """A method's name, and the step at which it is stopped early, if it is."""

    name: str
    steps: int | None


def with_early_stops(methods: Mapping[str, Method], steps: Sequence[int]) -> dict[Variant, Method]:
    """Returns each method, then copies that stop at those of the steps that come before its last."""
    variants = {}
    for name, method in methods.items():
        variants[Variant(name, None)] = method
        for step in steps:
            if step < getattr(method, "num_steps", 0):
                variants[Variant(name, step)] = method.replace(num_steps=step)
    return variants


def for_backbone(methods: Mapping[str, Method], backbone: object) -> dict[str, Method]:
    """Gives each method what it takes from the backbone."""
    return {name: method.for_backbone(backbone) for name, method in methods.items()}


def named_methods(methods: str | Sequence[str] | Mapping[str, Method]) -> Mapping[str, Method]:
    """Returns methods by name, given those or only their names."""
    if not methods:
        raise InputError(f"No method was given; choose from: {', '.join(METHODS)}.")
    if not isinstance(methods, Mapping):
        names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods
        for name in names:
            if not isinstance(name, str):
                raise InputError(f"Give each method a name, as in methods={{'mine': {type(name).__name__}()}}.")
            check_choice("method", name, METHODS)
        return {name: METHODS[name]() for name in names}
    for name, method in methods.items():
        if not isinstance(name, str):
            raise InputError(f"A method's name must be text, not {name!r}.")
        if not isinstance(method, Method):
            raise InputError(f"Method {name!r} is {method!r}; give an instance, such as ifr_jax.methods.IFR().")
        check_hyperparameters(method)
    return methods


def checked_replacements(
    per_dataset: Mapping[str, Mapping[str, Method]], datasets: Sequence[str], methods: Mapping[str, Method]
) -> Mapping[str, Mapping[str, Method]]:
    """Returns the methods that replace others on one of these datasets."""
    # A ConfigDict's keys cannot hold dots.
    spellings = {name.replace(".", "_"): name for name in datasets} | {name: name for name in datasets}
    checked = {}
    for dataset, replacements in per_dataset.items():
        for name in replacements:
            check_choice(f"method for dataset {dataset}:", name, methods)
        if dataset in spellings and replacements:
            checked[spellings[dataset]] = named_methods(replacements)
    if unused := [dataset for dataset in per_dataset if dataset not in spellings]:
        _log.warning("Settings for %s are not used: this run has %s.", ", ".join(unused), ", ".join(datasets))
    return checked
