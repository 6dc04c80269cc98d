"""A training run's folder: the last checkpoint, the best backbone, and the config that evaluates it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ifr_jax.backbones import converted
from ifr_jax.backbones.architectures import Pretrained, build
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.core.errors import InputError
from ifr_jax.core.method import Method, hyperparameters
from ifr_jax.evaluation.files import as_json, write_whole
from ifr_jax.methods.registry import kind_of
from ifr_jax.storage.arrays import Format, Tensors, named_leaves, section
from ifr_jax.storage.paths import as_path, local_path

_CHECKPOINT = Format("training checkpoint", 1, "Give the work folder of `ifr train`.")


class Position(NamedTuple):
    """How many steps a run has taken, and its best validation so far."""

    step: int = 0
    best_step: int | None = None
    best_accuracy: float | None = None


def resume(folder: Path, state: Any, experiment: Mapping[str, Any]) -> tuple[Any, Position]:
    """Returns the stored state and position of this experiment; or, for a new folder, the given state."""
    if not _CHECKPOINT.check_series(folder / "checkpoint"):
        if folder.exists() and not (folder.is_dir() and all(p.name.startswith(".") for p in folder.iterdir())):
            raise InputError(f"Workdir {folder} exists and holds no training run; choose a new folder.")
        return state, Position()
    arrays, metadata = _CHECKPOINT.read_last(folder / "checkpoint")
    stored = metadata["experiment"]
    if changed := [key for key, value in as_json(experiment).items() if stored.get(key) != value]:
        if not metadata["position"]["step"]:  # Nothing has been learned, so nothing is lost.
            return state, Position()
        raise InputError(f"Workdir {folder} holds a run with a different {', '.join(changed)}; choose another.")
    values = [arrays[name].reshape(leaf.shape) for name, leaf in named_leaves(state, convert=False).items()]
    return jax.tree.unflatten(jax.tree.structure(state), values), Position(**metadata["position"])


def write_checkpoint(folder: Path, state: Any, position: Position, experiment: Mapping[str, Any]) -> None:
    metadata = {"position": position._asdict(), "experiment": as_json(experiment)}
    _CHECKPOINT.write_next(folder / "checkpoint", named_leaves(state), metadata)


def write_best(folder: Path, backbone: Pretrained, method: Method, head: Any) -> None:
    """Replaces the backbone that the folder loads as, and the config that evaluates it with its method."""
    tensors = to_tensors(backbone) | ({} if head is None else named_leaves({"head": to_tensors(head)}))
    converted.FORMAT.write_next(folder / converted.TRAINED, tensors, converted.describe(backbone))
    config = {
        "format_version": 1,
        "backbone": ".",
        "methods": kind_of(method),
        kind_of(method): hyperparameters(method),
    }
    write_whole(as_path(folder / "evaluate.json"), json.dumps(as_json(config), indent=2).encode())


def read_best(folder: str) -> tuple[Pretrained, Tensors]:
    """Returns a run's best backbone, and the tensors of any classifier that was trained with it."""
    if not (local_path(folder) / converted.TRAINED).is_dir():
        raise InputError(f"{folder} holds no training run; give the work folder of one.")
    arrays, description = converted.FORMAT.read_last(local_path(folder) / converted.TRAINED)
    return build(converted.described(arrays, description, folder), folder), section(arrays, "head")
