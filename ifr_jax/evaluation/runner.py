"""Runs every method on the same episodes of one dataset.

Episodes as rows of a table: gathered, adapted and scored under `jit(vmap(...))` on all local devices.

Compiles a program for each group of episodes, with a batch size that does not depend on how many remain.
"""

import copy
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import PRNGKeyArray

from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.sampler import Episode, Sizes
from ifr_jax.errors import InputError
from ifr_jax.evaluation.config import Variant
from ifr_jax.evaluation.features import Supply
from ifr_jax.evaluation.planning import NO_ROW, Group, Rows, Table, plan_groups
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.resuming import REMEDY, Journal
from ifr_jax.evaluation.schedule import Schedule, Slab, slabs
from ifr_jax.runtime.compilation import compile_all
from ifr_jax.runtime.devices import (
    Budget,
    chunks,
    device_policy,
    in_threads,
    local_mesh,
    num_threads,
    over_devices,
    replicate,
    spread,
    working_bytes,
)
from ifr_jax.runtime.precision import PRECISION
from ifr_jax.runtime.progress import progress_bar

_KEY_WORDS = 2


class Batch(struct.PyTreeNode):
    """Padded episodes, or under `vmap` one of them. They are one array, because each costs the host a transfer.

    Attributes:
        packed: For each episode, the fields of an `Episode` and then the two words of `fit`'s key, end to end. An
            image is a row of the table. Padding has `NO_ROW`, and the label 0.
    """

    packed: Any
    bucket: Sizes = struct.field(pytree_node=False)

    @classmethod
    def of(cls, episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]], bucket: Sizes, size: int) -> "Batch":
        """Pads episodes. A short batch is filled with repeats."""
        lengths = _lengths(bucket)
        starts = [0, *itertools.accumulate(lengths[:-1])]
        blank = np.repeat(np.array([NO_ROW, 0, NO_ROW, 0, 0], np.uint32), lengths)
        packed = np.tile(blank, (size, 1))
        for row, (episode, seed) in zip(packed, itertools.cycle(zip(episodes, seeds, strict=True)), strict=False):
            for start, values in zip(starts, [*episode, np.array(seed)], strict=True):
                row[start : start + len(values)] = values
        return cls(packed, bucket)

    def unpack(self) -> tuple[Episode, PRNGKeyArray]:
        """Returns the one episode, and its key."""
        *fields, seed = jnp.split(self.packed, np.cumsum(_lengths(self.bucket)[:-1]))
        episode = Episode._make(field.astype(jnp.int32) for field in fields)
        return episode, jax.random.wrap_key_data(seed, impl="threefry2x32")


def _lengths(bucket: Sizes) -> list[int]:
    return [bucket.num_support, bucket.num_support, bucket.num_query, bucket.num_query, _KEY_WORDS]


class Scores(NamedTuple):
    """For each episode and method: the queries that were right, whether all logits were finite, and the labels."""

    num_correct: Any
    is_finite: Any
    predicted: Any


class Program:
    """Methods that differ only in their leaves, compiled together for one shape of table and for one bucket.

    Attributes:
        batch_size: The episodes in one call, over all devices.
        working_bytes: What a call takes on each device, besides the table and the method.
    """

    def __init__(
        self, methods: tuple[Method, ...], table: Table, bucket: Sizes, per_device: int, precision: str
    ) -> None:
        self._mesh, self._bucket = local_mesh(), bucket
        self._methods, self.batch_size = methods, self._mesh.size * per_device
        example = jax.eval_shape(lambda: Batch.of([], [], bucket, self.batch_size))
        self._compiled = evaluation_step(self._mesh, precision).lower((methods, table), example).compile()
        self.working_bytes = working_bytes(self._compiled)

    def with_methods(self, methods: tuple[Method, ...]) -> "Program":
        """Returns the same compiled program, for other values of the leaves."""
        other = copy.copy(self)
        other._methods = methods
        vars(other).pop("_methods_on_devices", None)
        return other

    def __call__(self, table: Table, episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]]) -> Scores:
        """Scores up to `batch_size` episodes whose images are rows of the table."""
        batch = spread(Batch.of(episodes, seeds, self._bucket, self.batch_size), self._mesh)
        return Scores(*(values[: len(episodes)] for values in self.run(table, batch)))

    def run(self, table: Table, batch: Batch) -> Scores:
        """Adapts to a whole batch that is on the devices, and waits for its scores."""
        return Scores(*map(np.asarray, self._compiled((self._methods_on_devices, table), batch)))

    @functools.cached_property
    def _methods_on_devices(self) -> tuple[Method, ...]:
        return replicate(self._methods, self._mesh)


@functools.cache
def evaluation_step(mesh: Mesh | AbstractMesh, precision: str = PRECISION) -> jax.stages.Wrapped:
    """Returns the function from ((methods, table), batch) to `Scores`."""
    return over_devices(_batch_scores, mesh, precision)


def _batch_scores(shared: tuple[tuple[Method, ...], Table], batch: Batch) -> Scores:
    methods, table = shared

    def of_episode(one: Batch) -> Scores:
        if len(methods) == 1:
            return _with_first_axis(_scores(methods[0], table, one))
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *methods)
        return jax.vmap(lambda method: _scores(method, table, one))(stacked)

    if len(batch.packed) == 1:  # On a CPU, an axis of length one adds about half to the inner loop's time.
        return _with_first_axis(of_episode(jax.tree.map(lambda x: x[0], batch)))
    return jax.vmap(of_episode)(batch)


def _with_first_axis(scores: Scores) -> Scores:
    return jax.tree.map(lambda x: x[None], scores)


def _fit_names(table: Table, rows: Rows, support: Support, own_logits: jax.Array) -> NameScores:
    vectors = table.name_vectors(rows)[support.members.argmax(axis=1)]
    return NameScores.fit(vectors, support.replace(features=table.embeddings(rows)), own_logits)


def _scores(method: Method, table: Table, one: Batch) -> Scores:
    episode, key = one.unpack()
    is_support, is_query = episode.support != NO_ROW, episode.query != NO_ROW
    features, views, query = (
        table.features(episode.support),
        table.views(episode.support),
        table.features(episode.query),
    )
    support = Support(features, episode.support_labels, one.bucket.num_classes, views, is_support)

    state = method.fit(support, key, unlabelled=Queries(query, is_query))
    logits = method.predict(state, query)
    if table.name_width:
        names = _fit_names(table, episode.support, support, method.predict(state, features))
        logits += names(table.embeddings(episode.query))

    is_class = support.members.any(axis=1)
    predicted = jnp.where(is_class, logits, -jnp.inf).argmax(axis=1)
    num_correct = jnp.sum(predicted == episode.query_labels, where=is_query)
    return Scores(num_correct, jnp.isfinite(logits).all(where=is_query[:, None] & is_class), predicted)


_BUSY_BYTES = 2**30  # A call that works on this much is taken to fill a device, so that a larger one gains nothing.


class Options(NamedTuple):
    """How heads are run. A `batch_size` is for one device."""

    precision: str
    batch_size: int | None
    budget: Budget


def usual_batch_size(schedule: Schedule, num_devices: int) -> int:
    """Returns a device's batch if memory allows: no more than its even share of one bucket's episodes."""
    return min(device_policy().episodes_per_batch, math.ceil(len(schedule) / num_devices / schedule.num_buckets))


def compile_groups(
    dataset: str, groups: Sequence[Group], tables: Mapping[Needs, Table], schedule: Schedule, options: Options
) -> list[Program]:
    """Returns each group's program. Every process must call this."""

    def program(group: Group, bucket: Sizes, batch_size: int) -> Program:
        return Program(group.methods, tables[group.table_needs], bucket, batch_size, options.precision)

    by_name = {group.name: group for group in groups}
    per_device = math.ceil(len(schedule) / jax.device_count())
    usual = usual_batch_size(schedule, jax.device_count())
    sizes = dict.fromkeys(by_name, min(options.batch_size or usual, per_device))
    if options.batch_size is None and usual > 1:
        trials = {name: functools.partial(program, group, schedule.largest, 1) for name, group in by_name.items()}
        allowed = min(_BUSY_BYTES, options.budget.calls // num_threads())
        for name, trial in compile_all(dataset, trials).items():
            sizes[name] = min(sizes[name], max(1, allowed // trial.working_bytes))

    # Methods that read more of an image tend to compile for longer. Begun last, they would leave other cores idle.
    widest_first = sorted(groups, key=lambda group: tables[group.table_needs].row_bytes, reverse=True)
    jobs = {f"{g.name} {g.bucket}": functools.partial(program, g, g.bucket, sizes[g.name]) for g in widest_first}
    compiled = compile_all(dataset, jobs)
    programs = [compiled[f"{g.name} {g.bucket}"].with_methods(g.methods) for g in groups]
    for group, done in zip(groups, programs, strict=True):
        options.budget.check(f"A call of {group.first_variant.name}", done.working_bytes, options.budget.calls)
    return programs


_DIGEST_LENGTH = 16

_MAX_CHECKED_WHOLE = 20_000
"""In a dataset up to this size, a file that is no image is an error whether or not it is used."""

Work = Sequence[tuple[Group, Program]]


class Scored(NamedTuple):
    """Results, and by their keys any predicted labels that are kept."""

    results: list[EpisodeResult]
    predictions: dict[tuple, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Runner:
    """One process's share of the evaluation of one dataset: the episodes with these `numbers`.

    Every process calls `check`, then `prepare`, then `run`.
    """

    dataset: str
    schedule: Schedule
    numbers: range
    supply: Supply
    methods: Mapping[Variant, Method]
    journal: Journal
    options: Options
    keeps_predictions: bool

    def check(self) -> None:
        """Refuses a file that is no image, unless embedding will find it, and an image that a result did not see."""
        digests = {number: found for number in self.numbers if (found := self._stored_digests(number))}
        is_checked = self._are_used(digests)
        if self.supply.num_images <= _MAX_CHECKED_WHOLE:
            is_checked[_own_share()] |= ~self._are_used(self.numbers)[_own_share()]
        self.supply.identify(np.flatnonzero(is_checked))
        if any(found != {self._digest(self.schedule[number])} for number, found in digests.items()):
            raise InputError(f"The workdir holds results with different images of {self.dataset}; {REMEDY}.")

    def check_every_image(self) -> None:
        """Refuses a file that is no image without waiting for embedding to find it, unless the dataset is large."""
        if self.supply.num_images <= _MAX_CHECKED_WHOLE:
            self.supply.identify(np.arange(self.supply.num_images)[_own_share()])

    def is_finished(self) -> bool:
        """Tells whether the journal holds all that any process would compute."""
        return not any(map(self._lacking, range(len(self.schedule))))

    def prepare(self) -> list[Group]:
        """Embeds the images of the results that the journal lacks, and returns the work that is left."""
        pending = {number: lacking for number in self.numbers if (lacking := self._lacking(number))}
        return plan_groups(pending, self.methods, self.schedule, self.supply, self.options.budget.host)

    def run(self, groups: Sequence[Group]) -> None:
        """Adds the groups' results to the journal."""
        all_needs = dict.fromkeys(group.table_needs for group in groups)
        tables = {needs: Table.planned(needs, self.supply, self.schedule, self.options.budget) for needs in all_needs}
        programs = compile_groups(self.dataset, groups, tables, self.schedule, self.options)

        with progress_bar(f"{self.dataset}: adapting", sum(len(g.variants) for g in groups), "episode") as bar:
            for needs, table in tables.items():
                work = [pair for pair in zip(groups, programs, strict=True) if pair[0].table_needs == needs]
                for seed, slab in self._slabs(work, table):
                    for results, predictions in self._run_slab(work, table, needs, seed, slab):
                        self.journal.add(results, predictions)
                        bar.update(len({result.episode for result in results}))

    def _slabs(self, work: Work, table: Table) -> Iterator[tuple[int, Slab]]:
        """Keeps a bucket's episodes together, so that batches are full. Views belong to one seed."""

        def seed_of(number: int) -> int:
            return self.schedule.origin(number)[0] if table.num_views else 0

        buckets = {number: group.bucket for group, _ in work for number in group.variants}
        in_order = sorted(buckets, key=lambda number: (seed_of(number), buckets[number], number))
        for seed, numbers in itertools.groupby(in_order, seed_of):
            for slab in slabs(numbers, self.schedule, self.supply.num_images, len(table.matrix)):
                yield seed, slab

    def _run_slab(self, work: Work, table: Table, needs: Needs, seed: int, slab: Slab) -> Iterator[Scored]:
        budget = self.options.budget
        budget.check(f"An episode of {self.dataset}", len(slab.images) * table.row_bytes, budget.table)
        table = table.filled(slab, needs, seed, self.supply, budget)
        calls = (
            functools.partial(self._score, group, program, table, slab, numbers)
            for group, program in work
            for numbers in chunks((n for n in slab.numbers if n in group.variants), program.batch_size)
        )
        fitting = budget.calls // max(program.working_bytes for _, program in work)
        yield from in_threads(lambda call: call(), calls, min(max(1, fitting), num_threads()))

    def _score(self, group: Group, program: Program, table: Table, slab: Slab, numbers: Sequence[int]) -> Scored:
        as_rows = [_as_rows(self.schedule.as_shown(number), slab) for number in numbers]
        scores = program(table, as_rows, list(map(self.schedule.origin, numbers)))
        scored = Scored([], {})
        for number, *own in zip(numbers, *scores, strict=True):
            episode = self.schedule[number]
            digest = self._digest(episode)
            for method, variants, num_correct, is_finite, predicted in zip(
                group.methods, group.variants[number], *own, strict=True
            ):
                if not is_finite:
                    raise InputError(
                        f"Method {variants[0].name} gave logits that are not finite on episode {number} of "
                        f"{self.dataset}; lower its learning rate or scales."
                    )
                outcome = (int(num_correct) / len(episode.query), method.path, digest)
                for variant in variants:
                    row = (self.dataset, variant.name, number, *episode.sizes, *outcome, variant.steps)
                    scored.results.append(EpisodeResult._make(row))
                    if self._keeps(variant):
                        scored.predictions[self.dataset, *variant, number] = predicted[: len(episode.query)].copy()
        return scored

    def _keeps(self, variant: Variant) -> bool:
        return self.keeps_predictions and variant.steps is None

    def _are_used(self, numbers: Iterable[int]) -> np.ndarray:
        is_used = np.zeros(self.supply.num_images, bool)
        for episode in map(self.schedule.__getitem__, numbers):
            is_used[episode.support] = is_used[episode.query] = True
        return is_used

    def _stored_digests(self, number: int) -> set[str | None]:
        stored = (self.journal.results.get((self.dataset, *variant, number)) for variant in self.methods)
        return {result.images for result in stored if result}

    def _lacking(self, number: int) -> list[Variant]:
        def is_stored(variant: Variant) -> bool:
            stored = self.journal.predictions if self._keeps(variant) else self.journal.results
            return (self.dataset, *variant, number) in stored

        return [variant for variant in self.methods if not is_stored(variant)]

    def _digest(self, episode: Episode) -> str:
        images = self.supply.hashes(np.concatenate([episode.support, episode.query]))
        labels = np.concatenate([episode.support_labels, episode.query_labels]).astype("<i4")
        return hashlib.sha256(images + labels.tobytes()).hexdigest()[:_DIGEST_LENGTH]


def _as_rows(episode: Episode, slab: Slab) -> Episode:
    """Returns the episode with rows of the table for its images."""
    return episode._replace(support=slab.rows_of(episode.support), query=slab.rows_of(episode.query))


def _own_share() -> slice:
    return slice(jax.process_index(), None, jax.process_count())
