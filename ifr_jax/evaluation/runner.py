"""Runs every method on the same episodes of one dataset."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.core.method import Method, Needs
from ifr_jax.data.sampler import Episode
from ifr_jax.errors import InputError
from ifr_jax.evaluation.batching import Program
from ifr_jax.evaluation.compiling import Options, compile_groups
from ifr_jax.evaluation.journal import REMEDY, Journal
from ifr_jax.evaluation.planning import Group, plan_groups
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.slabs import Slab, slabs
from ifr_jax.evaluation.supply import Supply
from ifr_jax.evaluation.table import Table
from ifr_jax.evaluation.variants import Variant
from ifr_jax.runtime.progress import progress_bar
from ifr_jax.runtime.threads import chunks, in_threads, num_threads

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
