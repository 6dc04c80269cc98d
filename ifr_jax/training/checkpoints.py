"""What a training run keeps in its work folder, and how it tells that a checkpoint is its own.

The checkpoint holds the weights and optimiser state from which training goes on. Beside it are the backbone and the
method that did best on the validation episodes, and `evaluate.json`, a config for those two.
"""

import contextlib
import dataclasses
import io
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.hub import read_json
from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.saving import weights_hash, write_trained
from ifr_jax.core.method import Method
from ifr_jax.errors import InputError
from ifr_jax.evaluation.evaluate import evaluate
from ifr_jax.evaluation.workdir import workdir_writer
from ifr_jax.features.decoding import decoding_for
from ifr_jax.fields import numbers_of
from ifr_jax.methods.registry import KIND, REVISION, describe_method, is_outline, kind_of, load, write_trained_method
from ifr_jax.runtime import hosts
from ifr_jax.storage.arrays import Tensors, named_leaves
from ifr_jax.storage.folders import check_series, is_incidental, read_last, write_next
from ifr_jax.storage.formats import Format, complete, describe, differences, to_json
from ifr_jax.training.data import Corpus, fingerprint
from ifr_jax.training.objective import Outcome, Plan, Run

_SERIES = "checkpoint"
FORMAT = Format("training checkpoint", 3, "Give the work folder of `ifr train`.")
EVALUATION_FORMAT = Format("evaluate.json", 3, "Give the one in the work folder of `ifr train`.")

_FREE_TO_CHANGE = ("precision", "device_memory_gb", "host_memory_gb")
"""Fields of the plan that suit a run to its hardware. Like the hardware, they change the weights only by rounding."""


def describe_run(run: Run, corpus: Corpus) -> dict[str, Any]:
    """Returns the fields of the plan and of the objective, with what identifies the backbone and the data."""
    backbone = run.backbone
    identity = {
        "objective": type(run.objective).__name__,
        "backbone": None if backbone is None or run.is_random else weights_hash(backbone),
        "datasets": list(map(fingerprint, corpus.datasets.values())),
        "validation_datasets": list(map(fingerprint, run.plan.open_validation().values())),
        "architecture": backbone and backbone.architecture,
        "preprocessing": backbone and backbone.preprocessing,
        "pooling": backbone and backbone.facts.pooling,
    }
    planned = {name: value for name, value in describe(run.plan).items() if name not in _FREE_TO_CHANGE}
    return planned | run.objective.identity() | describe(identity)


def changes_since(stored: Mapping[str, Any], run: Run, description: Mapping[str, Any]) -> list[str]:
    """Names the settings in which a run's description differs from the checkpoint's."""
    completed = run.objective.complete_identity(complete(Plan, stored))
    if run.backbone is not None and stored["architecture"] is not None:
        completed["architecture"] = complete(type(run.backbone.architecture), stored["architecture"])
        completed["preprocessing"] = complete(Preprocessing, stored["preprocessing"])
    return differences(description, completed)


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
    """Tells whether a folder with no checkpoint may hold this. A kill during the first one leaves an empty series."""
    return path.name == _SERIES or path.name.startswith(".") or is_incidental(path)


def write_evaluation_config(folder: Path, method: Method, pooling: str | None) -> None:
    """Replaces the folder's config. A run on given features has no pooling, and no backbone."""
    fields = describe_method(method)
    kind, _ = fields.pop(KIND), fields.pop(REVISION)
    backbone = {"backbone": ".", "pooling": pooling} if pooling else {}
    config = {"format_version": EVALUATION_FORMAT.version, **backbone, "methods": kind, kind: fields}
    workdir_writer(folder).write(folder / EVALUATION_FORMAT.kind, to_json(config, indent=2))


def claim_evaluation_config(folder: Path, overwrite: bool) -> None:
    """Refuses now a run whose config was edited, and would be replaced. With `overwrite`, it gets a receipt instead."""
    if (path := folder / EVALUATION_FORMAT.kind).is_file() and (folder / _SERIES).is_dir():
        writer = workdir_writer(folder, overwrite)
        writer.check(path)
        if overwrite and jax.process_index() == 0:
            writer.write(path, path.read_bytes())


def read_evaluation_config(path: Path) -> dict[str, Any]:
    """Returns config keys. The backbone's path is made absolute, and the method's arrays are read from beside it."""
    config = read_json(path)
    if "format_version" not in config:
        raise InputError(
            f"Config {path} is not the {EVALUATION_FORMAT.kind} of a training run. {EVALUATION_FORMAT.remedy}"
        )
    version = config.pop("format_version")
    config = EVALUATION_FORMAT.upgrade(config, version, path)
    folder = path.resolve().parent
    for fields in (value for value in config.values() if isinstance(value, dict)):
        if learned := [name for name, value in fields.items() if is_outline(value)]:
            method = load(folder)
            fields |= {name: getattr(method, name) for name in learned}
    return config | ({"backbone": str(folder / str(config["backbone"]))} if "backbone" in config else {})


def freeze(outcome: Outcome, first_backbone: Backbone | None) -> Outcome:
    """Puts the backbone in evaluation mode, and records in its facts any temperature that the method learned.

    A model that holds no backbone leaves the run's own as it was.
    """
    backbone, method = outcome.backbone, outcome.method.replace(**jax.tree.map(float, numbers_of(outcome.method)))
    if backbone is None:
        return Outcome(first_backbone, method)
    backbone.eval()
    learned: dict[str, Any] = {"temperature": None} | method.for_backbone(backbone).backbone_facts()
    backbone.facts = dataclasses.replace(backbone.facts, **learned)
    return outcome._replace(method=method)


def keep_best(folder: Path, outcome: Outcome, step: int) -> None:
    """Replaces the backbone and the method that the folder loads as, and the config that evaluates them."""
    backbone, method, head = outcome
    if backbone is not None:
        write_trained(folder, backbone, {} if head is None else to_tensors(head))
    write_trained_method(folder, method, step)
    write_evaluation_config(folder, method, None if backbone is None else backbone.facts.pooling)


def validation_accuracy(outcome: Outcome, run: Run, shared: Path) -> float:
    """Returns the mean few-shot accuracy, quietly. It leaves behind no features of a backbone that is changing."""
    plan = run.plan
    with hosts.together():
        if jax.process_index() == 0:
            shutil.rmtree(shared, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache, _quietly():
        summary = evaluate(
            plan.validation_datasets,
            {kind_of(outcome.method): outcome.method},
            backbone=outcome.backbone or DEFAULT_BACKBONE,
            protocol=plan.validation_protocol,
            split="test" if plan.has_features else "valid",  # A file of features is read whole.
            num_episodes=plan.validation_episodes,
            device_memory_gb=plan.device_memory_gb,
            host_memory_gb=plan.host_memory_gb,
            cache_dir=None if run.objective.reads_fixed_vectors else cache,
            workdir=shared if jax.process_count() > 1 else None,
        ).summary
    return summary["average"]["accuracy"][kind_of(outcome.method)]["mean"]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides an evaluation's progress, and what it says of its datasets, which would come again at every checkpoint."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        for function in (evaluate, decoding_for):
            log = logging.getLogger(function.__module__)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.WARNING)
        yield
