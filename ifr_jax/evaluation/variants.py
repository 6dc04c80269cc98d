"""From the methods that a user names to those that run on each dataset."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ifr_jax.core.errors import check_choice
from ifr_jax.core.method import Method
from ifr_jax.methods.registry import named_methods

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
