"""The one training loop."""

import contextlib
import dataclasses
import io
import logging
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ifr_jax.backbones.architectures import Pretrained
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.core.errors import InputError, check_integer
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sources import locate, name_sources, open_dataset
from ifr_jax.evaluation import hosts
from ifr_jax.evaluation.evaluator import evaluate
from ifr_jax.features.cache import cache_folder
from ifr_jax.features.execution import in_threads, num_readers, progress_bar
from ifr_jax.methods import FewTURE
from ifr_jax.methods.registry import kind_of
from ifr_jax.storage.arrays import digest
from ifr_jax.training import workdir
from ifr_jax.training.corpus import Corpus, fingerprint
from ifr_jax.training.objective import Objective, Outcome
from ifr_jax.training.scalars import Scalars
from ifr_jax.training.steps import State, Stepper
from ifr_jax.training.workdir import Position

_LOG_EVERY = 10

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does besides its objective. Without validation datasets, its result is the last backbone."""

    datasets: tuple[str, ...] = ()
    num_steps: int = 1_000
    seed: int = 0
    checkpoint_every: int = 1_000
    validation_datasets: tuple[str, ...] = ()
    validation_protocol: str = "standard"
    validation_episodes: int = 200

    def __post_init__(self) -> None:
        for name in ("num_steps", "checkpoint_every", "validation_episodes"):
            check_integer(name, getattr(self, name), minimum=1, maximum=2**31 - 1)
        check_integer("seed", self.seed, minimum=0, maximum=2**31 - 1)


class Run(NamedTuple):
    """What to train. A backbone that `is_random` is known by the seed, since other hardware may round it otherwise."""

    objective: Objective
    backbone: Pretrained
    plan: Plan
    is_random: bool


def opened(locations: Sequence[str], split: str) -> dict[str, Dataset]:
    """Opens one split of each source, by name. Only validation may have none."""
    sources = name_sources([locate(location) for location in locations]) if locations or split == "train" else {}
    return {name: open_dataset(location, split, cache_folder(None)) for name, location in sources.items()}


def train(run: Run, folder: Path) -> Position:
    """Trains from the backbone, or goes on from the folder's checkpoint. Every process calls this alike."""
    objective, backbone, plan, _ = run
    is_first = jax.process_index() == 0
    with hosts.together():
        corpus = Corpus(opened(plan.datasets, "train"), backbone.preprocessing)
        stepper = Stepper(
            objective, objective.model(backbone, corpus, nnx.Rngs(plan.seed + 1)), corpus, plan.num_steps, plan.seed
        )
        experiment = _experiment(run, corpus)
        state, position = workdir.resume(folder, stepper.start, experiment)
    if len(set(hosts.gather(int(digest({repr((experiment, position)): np.zeros(0)})[:16], 16)))) > 1:
        raise InputError(f"The processes differ in their settings, or do not all see workdir {folder}.")
    if position.step:
        _log.info("Continuing from step %s.", f"{position.step:,}")

    def checkpoint(state: State, position: Position) -> Position:
        """The best backbone goes first, so that a kill between the two writes is repaired by repeating the steps."""
        outcome, validating = _frozen(objective.outcome(stepper.model(state))), bool(plan.validation_datasets)
        accuracy = _validate(outcome, plan, folder / ".validation") if validating else None
        is_best = accuracy is None or position.best_accuracy is None or accuracy > position.best_accuracy
        position = Position(position.step, position.step, accuracy) if is_best else position
        with hosts.together():
            if is_first and not position.step:  # This marks the folder as a run's, but holds no best yet.
                workdir.write_checkpoint(folder, state, Position(), experiment)
            if is_first and is_best:
                workdir.write_best(folder, *outcome)
            if accuracy is not None:
                log(position.step, {"validation_accuracy": accuracy})
                bar.write(f"Step {position.step:,}: validation accuracy {accuracy:.2%}", file=bar.fp)
            if is_first:
                log.close()  # So that a kill loses none of the steps that will not be repeated.
                workdir.write_checkpoint(folder, state, position, experiment)
        return position

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(Scalars(folder / "metrics" if is_first else None)))
        bar = stack.enter_context(progress_bar("training", plan.num_steps, "step", initial=position.step))
        readers, numbers = stack.enter_context(ThreadPoolExecutor(num_readers())), range(position.step, plan.num_steps)
        position = checkpoint(state, position) if position.best_step is None else position
        state = stepper.placed(state)
        batches = stack.enter_context(contextlib.closing(in_threads(lambda n: stepper.batch(n, readers), numbers, 2)))
        for number, batch in zip(numbers, batches, strict=True):
            state, metrics = stepper.step(state, batch, np.int32(number))
            metrics, step = jax.device_get(metrics), number + 1
            if bad := [name for name, value in metrics.items() if not np.isfinite(value)]:
                raise InputError(
                    f"At step {step:,} the {', '.join(bad)} became non-finite; lower the learning rate. "
                    + _kept(position, folder)
                )
            bar.set_postfix(loss=f"{metrics['loss']:.4g}", refresh=False)
            bar.update()
            if step % _LOG_EVERY == 0 or step in (1, plan.num_steps):
                log(step, metrics)
            if step % plan.checkpoint_every == 0 or step == plan.num_steps:
                try:
                    position = checkpoint(jax.device_get(state), position._replace(step=step))
                except InputError as error:
                    raise InputError(f"At step {step:,}: {error} {_kept(position, folder)}") from error
    return position


def _experiment(run: Run, corpus: Corpus) -> dict[str, Any]:
    """Returns what decides the weights. Where the files lie is not among it."""
    objective, backbone, plan, is_random = run
    return (
        dataclasses.asdict(plan)
        | objective.identity()
        | {
            "objective": type(objective).__name__,
            "backbone": None if is_random else digest(to_tensors(backbone)),
            "datasets": list(map(fingerprint, corpus.datasets.values())),
            "validation_datasets": list(map(fingerprint, opened(plan.validation_datasets, "valid").values())),
            "architecture": dataclasses.asdict(backbone.architecture),
            "preprocessing": dataclasses.asdict(backbone.preprocessing),
        }
    )


def _kept(position: Position, folder: Path) -> str:
    step, best_step, _ = position
    return f"The checkpoint of step {step:,} is kept; {folder} loads as the backbone of step {best_step:,}."


def _frozen(outcome: Outcome) -> Outcome:
    """Puts the backbone in evaluation mode, and gives it the temperature that was learned with it."""
    method = jax.tree.map(float, outcome.method)
    outcome.backbone.eval()
    outcome.backbone.temperature = (
        (method.temperature or outcome.backbone.temperature) if isinstance(method, FewTURE) else None
    )
    return outcome._replace(method=method)


def _validate(outcome: Outcome, plan: Plan, shared: Path) -> float:
    """Returns the mean few-shot accuracy, quietly, and leaves no features behind."""
    with hosts.together():
        if jax.process_index() == 0:
            shutil.rmtree(shared, ignore_errors=True)
    log = logging.getLogger(evaluate.__module__)
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as cache, contextlib.redirect_stderr(io.StringIO()):
            summary = evaluate(
                plan.validation_datasets,
                {kind_of(outcome.method): outcome.method},
                backbone=outcome.backbone,
                protocol=plan.validation_protocol,
                split="valid",
                num_episodes=plan.validation_episodes,
                cache_dir=cache,
                workdir=shared if jax.process_count() > 1 else None,
            ).summary
    finally:
        log.setLevel(level)
    return summary["average"]["accuracy"][kind_of(outcome.method)]["mean"]
