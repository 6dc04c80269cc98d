"""A training run's checkpoint: the weights and optimiser state from which it goes on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ifr_jax.errors import InputError
from ifr_jax.storage.arrays import Tensors, named_leaves
from ifr_jax.storage.formats import Format
from ifr_jax.storage.series import check_series, read_last, write_next
from ifr_jax.storage.vacancy import is_incidental

_SERIES = "checkpoint"


def _record_pooling(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean, and listed a method's empty field for weights among its settings."""
    experiment = metadata["experiment"] | {"pooling": "mean"}
    if "method" in experiment:
        experiment["method"] = {name: value for name, value in experiment["method"].items() if name != "backbone"}
    return metadata | {"experiment": experiment}


FORMAT = Format("training checkpoint", "Give the work folder of `ifr train`.", upgrades=(_record_pooling,))


class Position(NamedTuple):
    """How many steps a run has taken, and its best validation so far."""

    step: int = 0
    best_step: int | None = None
    best_accuracy: float | None = None


class Snapshot(NamedTuple):
    """The state's arrays, how far the run had come, and what `describe_run` gave for it."""

    arrays: Tensors
    position: Position
    experiment: dict[str, Any]


def read_snapshot(folder: Path) -> Snapshot | None:
    """Returns the last checkpoint, or None for a new folder. It refuses a folder that holds anything else."""
    if check_series(FORMAT, folder / _SERIES):
        arrays, metadata = read_last(FORMAT, folder / _SERIES)
        return Snapshot(arrays, Position(**metadata["position"]), metadata["experiment"])
    if folder.exists() and not (folder.is_dir() and all(map(_may_precede_a_run, folder.iterdir()))):
        raise InputError(f"Workdir {folder} exists and holds no training run; choose a new folder.")
    return None


def write_snapshot(folder: Path, state: Any, position: Position, experiment: Mapping[str, Any]) -> None:
    """Replaces the last checkpoint."""
    metadata = {"position": position._asdict(), "experiment": experiment}
    write_next(FORMAT, folder / _SERIES, named_leaves(state), metadata)


def _may_precede_a_run(path: Path) -> bool:
    """A run that is killed during its first checkpoint leaves an empty series."""
    return path.name == _SERIES or path.name.startswith(".") or is_incidental(path)
