"""The one training loop."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ifr_jax.data.images import PLAIN, Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.probing import decoding_for
from ifr_jax.runtime import hosts
from ifr_jax.runtime.memory import if_exhausted_lower
from ifr_jax.runtime.progress import activity, progress_bar
from ifr_jax.runtime.threads import in_threads, num_readers
from ifr_jax.storage.arrays import fill_leaves
from ifr_jax.training.best import freeze, keep_best, validation_accuracy
from ifr_jax.training.corpus import Corpus
from ifr_jax.training.identity import changes_since, describe_run, resume_run
from ifr_jax.training.monitor import DivergenceError, Monitor
from ifr_jax.training.objective import Objective
from ifr_jax.training.plan import Plan, Run
from ifr_jax.training.scalars import Scalars
from ifr_jax.training.snapshots import Position, read_snapshot, write_snapshot
from ifr_jax.training.steps import State, Stepper, copy_to_host

_BATCHES_AHEAD = 2
_DECODINGS = "decodings"  # In a checkpoint, so that they never change in mid-run. The first release has none.
_MODEL_SIZE = "the size of the backbone, or of the objective's own layers"

_log = logging.getLogger(__name__)


class Start(NamedTuple):
    """A run that is ready to step, from its first state or from its folder's checkpoint."""

    objective: Objective
    plan: Plan
    stepper: Stepper
    experiment: dict[str, Any]
    state: State
    position: Position


def train(run: Run, folder: Path) -> Position:
    """Trains from the backbone, or goes on from the folder's checkpoint. Every process calls this alike."""
    with hosts.together(), if_exhausted_lower(_MODEL_SIZE, _MODEL_SIZE), activity("preparing the data and the model"):
        start = _start(run, folder)
    experiment, position = start.experiment, start.position
    if not hosts.all_agree(repr((experiment, position, start.plan.precision))):
        raise InputError(f"The processes differ in their settings, or do not all see workdir {folder}.")
    if position.step:
        _log.info("Continuing from step %s, with pooling=%s.", f"{position.step:,}", experiment["pooling"])
    step_size = f"the objective's {start.objective.sizes_to_lower()}, or else image_size"
    with if_exhausted_lower(step_size, step_size):
        return _take_steps(start, folder)


def _take_steps(start: Start, folder: Path) -> Position:
    objective, plan, stepper, experiment, state, position = start
    is_first = jax.process_index() == 0

    def checkpoint(state: State, position: Position) -> Position:
        """The best backbone goes first, so that a kill between the two writes is repaired by repeating the steps."""
        outcome = freeze(objective.outcome(stepper.model(state)))
        accuracy = validation_accuracy(outcome, plan, folder / ".validation") if plan.validation_datasets else None
        is_best = accuracy is None or position.best_accuracy is None or accuracy > position.best_accuracy
        position = Position(position.step, position.step, accuracy) if is_best else position
        with hosts.together(), activity("saving a checkpoint"):
            if is_first and not position.step:  # This marks the folder as a run's, but holds no best yet.
                write_snapshot(folder, state, Position(), experiment)
            if is_first and is_best:
                keep_best(folder, outcome)
            if accuracy is not None:
                log(position.step, {"validation_accuracy": accuracy})
                bar.write(f"Step {position.step:,}: validation accuracy {accuracy:.2%}", file=bar.fp)
            if is_first:
                log.close()  # So that a kill loses none of the steps that will not be repeated.
                write_snapshot(folder, state, position, experiment)
        return position

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(Scalars(folder / "metrics" if is_first else None)))
        bar = stack.enter_context(progress_bar("training", plan.num_steps, "step", initial=position.step))
        readers = stack.enter_context(ThreadPoolExecutor(num_readers()))
        monitor = Monitor(log, bar, plan.num_steps)
        if position.best_step is None:
            position = checkpoint(state, position)
        state = stepper.replicate(state)
        numbers = range(position.step, plan.num_steps)
        batches = in_threads(lambda number: stepper.batch(number, readers), numbers, _BATCHES_AHEAD)
        stack.callback(batches.close)
        for number, batch in zip(numbers, batches, strict=True):
            state, metrics = stepper.step(state, batch, np.int32(number))
            step = number + 1
            try:
                monitor.add(step, metrics)
                if step % plan.checkpoint_every == 0 or step == plan.num_steps:
                    monitor.catch_up()
                    position = checkpoint(copy_to_host(state), position._replace(step=step))
            except DivergenceError as error:
                raise InputError(f"{error} {_what_is_kept(position, folder)}") from None
            except InputError as error:
                raise InputError(f"At step {step:,}: {error} {_what_is_kept(position, folder)}") from error
    return position


def _start(run: Run, folder: Path) -> Start:
    datasets, snapshot = run.plan.open_training(), read_snapshot(folder)
    has_learned = snapshot is not None and snapshot.position.step > 0
    if snapshot is not None and has_learned:
        run = resume_run(run, snapshot.experiment)
        stored = snapshot.experiment.get(_DECODINGS)
        decodings = list(map(Decoding.restore, stored)) if stored else [PLAIN] * len(datasets)
    else:
        decodings = [decoding_for(name, dataset) for name, dataset in datasets.items()]
    run = run._replace(backbone=run.backbone.with_pooling(run.pooling))
    corpus = Corpus(datasets, decodings, run.backbone.preprocessing)

    objective, plan = run.objective, run.plan
    model = objective.model(run.backbone, corpus, nnx.Rngs(plan.seed + 1))
    stepper = Stepper(objective, model, corpus, plan)
    identity = describe_run(run, corpus)
    experiment = identity | {_DECODINGS: [decoding.describe() for decoding in decodings]}
    fresh = Start(objective, plan, stepper, experiment, stepper.start, Position())
    if snapshot is None:
        return fresh
    changed = changes_since(snapshot.experiment, run, identity)
    if not changed:
        return fresh._replace(state=fill_leaves(stepper.start, snapshot.arrays), position=snapshot.position)
    if has_learned:
        raise InputError(f"Workdir {folder} holds a run with a different {', '.join(changed)}; choose another.")
    return fresh  # Nothing has been learned, so nothing is lost.


def _what_is_kept(position: Position, folder: Path) -> str:
    step, best_step, _ = position
    return f"The checkpoint of step {step:,} is kept; {folder} loads as the backbone of step {best_step:,}."
