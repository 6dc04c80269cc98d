"""The one training loop, whose steps are data-parallel over every device of every host."""

import collections
import contextlib
import functools
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tensorboardX import SummaryWriter
from tqdm import tqdm

from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.levels import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import decoding_for
from ifr_jax.runtime import hosts
from ifr_jax.runtime.devices import BATCH_AXIS, if_exhausted_lower, in_threads, num_readers
from ifr_jax.runtime.precision import is_mixed, products_in, with_mixed_convolutions
from ifr_jax.runtime.progress import activity, progress_bar
from ifr_jax.storage.arrays import fill_leaves
from ifr_jax.training.checkpoints import (
    Position,
    changes_since,
    describe_run,
    freeze,
    keep_best,
    read_snapshot,
    validation_accuracy,
    write_snapshot,
)
from ifr_jax.training.data import Corpus, FeatureCorpus, FeatureDataset, embedded
from ifr_jax.training.objective import TRAINED, Batch, Metrics, Objective, Plan, Run, Time

STEPS_IN_FLIGHT = 3
"""The most steps that have been started and not yet read. Each holds its batch on the devices."""

_LOG_EVERY = 10
_BATCHES_AHEAD = 2
_DECODINGS = "decodings"  # In a checkpoint, so that they never change in mid-run.
_MODEL_SIZE = "the size of the backbone, or of the objective's own layers"

_log = logging.getLogger(__name__)


class State(NamedTuple):
    """All that changes from step to step. `rest` holds statistics and frozen weights."""

    parameters: Any
    rest: Any
    optimizer: Any


class Start(NamedTuple):
    """A run that is ready to step, from its first state or from its folder's checkpoint."""

    run: Run
    stepper: "Stepper"
    experiment: dict[str, Any]
    state: State
    position: Position


def train(run: Run, folder: Path) -> Position:
    """Trains from the backbone, or goes on from the folder's checkpoint. Every process calls this alike."""
    with hosts.together(), if_exhausted_lower(_MODEL_SIZE, _MODEL_SIZE), activity("preparing the data and the model"):
        start = _start(run, folder)
    experiment, position = start.experiment, start.position
    if not hosts.all_agree(repr((experiment, position, run.plan.precision))):
        raise InputError(f"The processes differ in their settings, or do not all see workdir {folder}.")
    if position.step:
        pooling = f", with pooling={experiment['pooling']}" if experiment["pooling"] else ""
        _log.info("Continuing from step %s%s.", f"{position.step:,}", pooling)
    step_size = f"the objective's {run.objective.sizes_to_lower()}, or else image_size"
    with if_exhausted_lower(step_size, step_size):
        return _take_steps(start, folder)


def _take_steps(start: Start, folder: Path) -> Position:
    run, stepper, experiment, state, position = start
    plan, is_first = run.plan, jax.process_index() == 0

    def checkpoint(state: State, position: Position) -> Position:
        """Validates and saves. The best backbone goes first, so repeating the steps repairs a kill in between."""
        outcome = freeze(run.objective.outcome(stepper.model(state)), run.backbone)
        accuracy = validation_accuracy(outcome, run, folder / ".ifr-validation") if plan.validation_datasets else None
        is_best = accuracy is None or position.best_accuracy is None or accuracy > position.best_accuracy
        position = Position(position.step, position.step, accuracy) if is_best else position
        with hosts.together(), activity("saving a checkpoint"):
            if is_first and not position.step:  # This marks the folder as a run's, but holds no best yet.
                write_snapshot(folder, state, Position(), experiment)
            if is_first and is_best:
                keep_best(folder, outcome, position.step)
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
    """Builds the model, and resumes from the folder's checkpoint if that is of the same run."""
    datasets, snapshot = run.plan.open_training(), read_snapshot(folder)
    has_learned = snapshot is not None and snapshot.position.step > 0
    if snapshot is not None and has_learned:
        run = run._replace(pooling=run.pooling or snapshot.experiment["pooling"])
        decodings = list(map(Decoding.restore, snapshot.experiment[_DECODINGS]))
    else:
        decodings = [] if run.backbone is None else [decoding_for(name, dataset) for name, dataset in datasets.items()]
    if run.backbone is not None:
        run = run._replace(backbone=run.backbone.with_pooling(run.pooling))
    corpus = _corpus(run, datasets, decodings)

    objective, plan = run.objective, run.plan
    model = objective.model(
        None if isinstance(corpus, FeatureCorpus) else run.backbone, corpus, nnx.Rngs(plan.seed + 1)
    )
    stepper = Stepper(objective, model, corpus, plan)
    identity = describe_run(run, corpus)
    experiment = identity | {_DECODINGS: [decoding.describe() for decoding in decodings]}
    fresh = Start(run, stepper, experiment, stepper.start, Position())
    if snapshot is None:
        return fresh
    changed = changes_since(snapshot.experiment, run, identity)
    if not changed:
        return fresh._replace(state=fill_leaves(stepper.start, snapshot.arrays), position=snapshot.position)
    if has_learned:
        raise InputError(f"Workdir {folder} holds a run with a different {', '.join(changed)}; choose another.")
    return fresh  # Nothing has been learned, so nothing is lost.


def _corpus(run: Run, datasets: Mapping[str, Dataset], decodings: Sequence[Decoding]) -> Corpus:
    """Chooses what the steps read: given features, vectors that are computed once, or pixels."""
    if run.backbone is None:
        if images := [name for name, dataset in datasets.items() if not isinstance(dataset, FeatureDataset)]:
            raise InputError(f"{images[0]} holds images, and another dataset holds features; `ifr embed` the images.")
        return FeatureCorpus(datasets, [own.features for own in datasets.values() if isinstance(own, FeatureDataset)])
    if not run.objective.reads_fixed_vectors:
        return Corpus(datasets, decodings, run.backbone.preprocessing)
    named = zip(datasets.items(), decodings, strict=True)
    return FeatureCorpus(datasets, [embedded(*item, decoding, run.backbone) for item, decoding in named])


def _what_is_kept(position: Position, folder: Path) -> str:
    step, best_step, _ = position
    return f"The checkpoint of step {step:,} is kept; {folder} loads as it was at step {best_step:,}."


def copy_to_host(state: State) -> State:
    """Returns NumPy arrays that no later step can change. On a CPU, `device_get` alone gives views."""
    return jax.tree.map(np.array, jax.device_get(state))


class Stepper:
    """A step is a pure function of the state, the seed and its own number, on any number of devices.

    The compiler splits one program over the batch, so BatchNorm and the losses see all of it.

    Attributes:
        start: The first state, on the host.
        step: From (state, batch, number) to the next state and the metrics. It reuses the memory of the state that it
            is given, which must come from `replicate` or from an earlier step, and cannot be read afterwards.
    """

    def __init__(self, objective: Objective, model: nnx.Module, corpus: Corpus, plan: Plan) -> None:
        self._objective, self._corpus, self._plan = objective, corpus, plan
        self._graph, (parameters, rest) = nnx.graphdef(model), nnx.state(model, TRAINED, ...)
        self._optimizer = objective.optimizer(plan.num_steps)
        self.start = copy_to_host(State(parameters, rest, jax.jit(self._optimizer.init)(parameters)))
        mesh = Mesh(jax.devices(), (BATCH_AXIS,))
        self._whole, self._sliced = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(BATCH_AXIS))
        self.step = jax.jit(self._step, out_shardings=self._whole, donate_argnames="state")
        for leaf in jax.tree.leaves(self._draw(0)):
            if len(leaf) % mesh.size:
                raise InputError(f"A batch of {len(leaf)} cannot be split over {mesh.size} devices; change batch_size.")

    def model(self, state: State) -> Any:
        return nnx.merge(self._graph, state.parameters, state.rest, copy=True)

    def replicate(self, state: State) -> State:
        """Gives every device a copy of a state that is on the host. None shares memory with the original."""
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self._whole, np.array(x)), state)

    def batch(self, number: int, readers: Executor) -> Batch:
        """Returns a step's batch, of which this process decodes only its own devices' images."""

        def spread(values: np.ndarray, convert: Any = np.asarray) -> jax.Array:
            slices = self._sliced.addressable_devices_indices_map(values.shape)
            shards = [jax.device_put(convert(values[index]), device) for device, index in slices.items()]
            return jax.make_array_from_single_device_arrays((len(values), *shards[0].shape[1:]), self._sliced, shards)

        (images, labels), read = self._draw(number), functools.partial(self._corpus.read, readers=readers)
        return Batch(jax.tree.map(functools.partial(spread, convert=read), images), jax.tree.map(spread, labels))

    def _draw(self, number: int) -> Batch:
        return self._objective.draw(self._corpus, np.random.default_rng([self._plan.seed, number]))

    def _step(self, state: State, batch: Batch, number: jax.Array) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(self._plan.seed), number)
        time = Time(number, number / self._plan.num_steps)
        batch = batch._replace(images=jax.tree.map(as_fractions, batch.images))

        def loss(parameters: Any) -> tuple[jax.Array, tuple[Metrics, Any]]:
            model = self.model(state._replace(parameters=parameters))
            if is_mixed():
                model = with_mixed_convolutions(model)
            value, metrics = self._objective.loss(model, batch, key, time)
            return value, ({"loss": value, **metrics}, nnx.state(model, nnx.Not(TRAINED)))

        with products_in(self._plan.precision):
            gradients, (metrics, rest) = jax.grad(loss, has_aux=True)(state.parameters)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.parameters)
        model = self.model(State(optax.apply_updates(state.parameters, updates), rest, None))
        self._objective.after_step(model, time)
        parameters, rest = nnx.state(model, TRAINED, ...)
        sizes = {"gradient_norm": optax.tree.norm(gradients), "weight_norm": optax.tree.norm((parameters, rest))}
        return State(parameters, rest, optimizer), jax.tree.map(jnp.float32, metrics | sizes)


class Scalars:
    """Writes metrics for TensorBoard, if given a folder. Only `close` waits for the disk, and a new file follows it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._writer: SummaryWriter | None = None

    def __call__(self, step: int, scalars: Mapping[str, Any]) -> None:
        if self._folder is None:
            return
        # `purge_step` hides what a killed run wrote from this step on. Without a suffix, names are only to the second.
        self._writer = self._writer or SummaryWriter(
            str(self._folder), purge_step=step, flush_secs=10, filename_suffix=f".{time.time_ns()}"
        )
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None


class DivergenceError(InputError):
    """A step's loss, gradient or weights are not finite."""


class Monitor:
    """Checks and logs the steps' metrics. It reads them a little late, so that the devices always have work."""

    def __init__(self, log: Scalars, bar: tqdm, num_steps: int) -> None:
        self._log, self._bar, self._num_steps = log, bar, num_steps
        self._unread: collections.deque[tuple[int, Metrics]] = collections.deque()

    def add(self, step: int, metrics: Metrics) -> None:
        """Takes the metrics of a step that has been started, and waits only until there is room for another."""
        self._unread.append((step, jax.copy_to_host_async(metrics)))
        if len(self._unread) == STEPS_IN_FLIGHT:
            self._read_oldest()

    def catch_up(self) -> None:
        """Waits for every step. If this returns, none has diverged."""
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        step, metrics = self._unread.popleft()
        values = jax.device_get(metrics)
        if bad := [name for name, value in values.items() if not np.isfinite(value)]:
            jax.block_until_ready(list(self._unread))  # No process may leave while the others need it for a step.
            raise DivergenceError(f"At step {step:,} the {', '.join(bad)} became non-finite; lower the learning rate.")
        self._bar.set_postfix(loss=f"{values['loss']:.4g}", refresh=False)
        self._bar.update()
        if step % _LOG_EVERY == 0 or step in (1, self._num_steps):
            self._log(step, values)
