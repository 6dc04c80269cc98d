"""Runs every method on the same episodes of one dataset."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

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

    def all_keys(self) -> Iterator[tuple]:
        """Yields the key of each result of the dataset, whichever process computes it."""
        return ((self.dataset, *variant, number) for variant in self.methods for number in range(len(self.schedule)))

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
                    for results in self._run_slab(work, table, needs, seed, slab):
                        self.journal.add(results)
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

    def _run_slab(self, work: Work, table: Table, needs: Needs, seed: int, slab: Slab) -> Iterator[list[EpisodeResult]]:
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

    def _score(
        self, group: Group, program: Program, table: Table, slab: Slab, numbers: Sequence[int]
    ) -> list[EpisodeResult]:
        episodes = [self.schedule[number] for number in numbers]
        as_rows = [self._as_rows(number, episode, slab) for number, episode in zip(numbers, episodes, strict=True)]
        scores = program(table, as_rows, list(map(self.schedule.origin, numbers)))
        results = []
        for number, episode, num_correct, is_finite in zip(numbers, episodes, *scores, strict=True):
            variants = group.variants[number]
            if not is_finite:
                raise InputError(
                    f"Method {variants[0].name} gave logits that are not finite on episode {number} of "
                    f"{self.dataset}; lower its learning rate or scales."
                )
            outcome = (int(num_correct) / len(episode.query), group.method.path, self._digest(episode))
            for name, steps in variants:
                results.append(EpisodeResult._make((self.dataset, name, number, *episode.sizes, *outcome, steps)))
        return results

    def _as_rows(self, number: int, episode: Episode, slab: Slab) -> Episode:
        """Returns the episode as its method sees it: with rows of the table for images, and its queries shuffled."""
        order = self.schedule.query_order(number, len(episode.query))
        support, query = slab.rows_of(episode.support), slab.rows_of(episode.query)
        return Episode(support, episode.support_labels, query[order], episode.query_labels[order])

    def _are_used(self, numbers: Iterable[int]) -> np.ndarray:
        is_used = np.zeros(self.supply.num_images, bool)
        for episode in map(self.schedule.__getitem__, numbers):
            is_used[episode.support] = is_used[episode.query] = True
        return is_used

    def _stored_digests(self, number: int) -> set[str | None]:
        stored = (self.journal.results.get((self.dataset, *variant, number)) for variant in self.methods)
        return {result.images for result in stored if result}

    def _lacking(self, number: int) -> list[Variant]:
        return [variant for variant in self.methods if (self.dataset, *variant, number) not in self.journal.results]

    def _digest(self, episode: Episode) -> str:
        images = self.supply.hashes(np.concatenate([episode.support, episode.query]))
        labels = np.concatenate([episode.support_labels, episode.query_labels]).astype("<i4")
        return hashlib.sha256(images + labels.tobytes()).hexdigest()[:_DIGEST_LENGTH]


def _own_share() -> slice:
    return slice(jax.process_index(), None, jax.process_count())
