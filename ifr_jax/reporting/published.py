"""The IFR paper's figures, and when one describes the same experiment as ours."""

import functools
import importlib.resources
import tomllib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ifr_jax.methods.stored import complete_method
from ifr_jax.reporting.sections import DatasetResults, Section

_HIGH_RATE, _LOW_RATE = 1.0, 0.1
_PREPROCESSING = {"image_size": 84, "interpolation": "aligned", "mean": [0.5] * 3, "std": [0.5] * 3}


class Quote(NamedTuple):
    """An accuracy and its 95% interval, from 0 to 1, and where the paper has them."""

    mean: float
    ci95: float
    source: str


@functools.cache
def paper() -> dict[str, Any]:
    """Returns the contents of `published.toml`."""
    return tomllib.loads((importlib.resources.files(__package__) / "published.toml").read_text(encoding="utf-8"))


def quote(section: Section, dataset: DatasetResults, method: str) -> Quote | None:
    """Returns the paper's figure for this protocol, backbone, dataset and method's settings, if it has one."""
    directory = dataset.record["meta_dataset"]
    if (
        [section.config[key] for key in ("protocol", "queries", "split")] != ["standard", "balanced", "test"]
        or section.config["names"]
        or directory not in paper()["datasets"]
        or any(section.experiment["preprocessing"].get(key) != value for key, value in _PREPROCESSING.items())
        or dataset.record["warning"]
        or method not in dataset.settings
    ):
        return None

    directories = {other.given_name: other.record["meta_dataset"] for other in section.datasets}
    trained_on = {directories.get(name) or name for name in section.trained_on}
    for column in paper()["columns"]:
        their_training = set(column.get("trained_on", paper()["training_datasets"]))
        settings = _settings(column, directory, seen=directory in their_training)
        if trained_on == their_training and _canonical(settings) == _canonical(dataset.settings[method]):
            figure = column["figures"].split()[paper()["datasets"].index(directory)]
            if figure != "-":
                mean, ci95 = (float(number) / 100 for number in figure.split("±"))
                return Quote(mean, ci95, f"Table {column['table']}, {column['heading']}")
    return None


def _settings(column: Mapping[str, Any], directory: str, seen: bool) -> dict[str, Any]:
    kind = column["method"]
    high_rate = not seen if kind == "url" else directory in ("traffic_sign", "mnist")
    rate = _HIGH_RATE if high_rate else _LOW_RATE
    settings = {"method": kind, "learning_rate": rate, **paper()["defaults"][kind], **column.get("settings", {})}
    return complete_method(settings)  # The paper knew of no field that has been added since.


def _canonical(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Removes the differences that cannot change a result: the order of augmentations, and IFR's shortcut."""
    attention = "auto" if settings.get("attention") == "dense" else settings.get("attention")
    return {**settings, "attention": attention, "augmentations": sorted(settings.get("augmentations", []))}
