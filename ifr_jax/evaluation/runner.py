"""Runs every method on one dataset's episodes: embeds their images, compiles a few programs, and calls them."""

import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.core.method import Method, Needs, can_specialize
from ifr_jax.core.outputs import MOMENTS, POOLED
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sizes
from ifr_jax.errors import InputError
from ifr_jax.evaluation.config import EvalConfig, Series
from ifr_jax.evaluation.features import DatasetFeatures
from ifr_jax.evaluation.results import DIVERGED, EpisodeResult
from ifr_jax.evaluation.resuming import Journal
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.scoring import Program, Slab, Table, slabs
from ifr_jax.features.cache import Column, Request, requests_for
from ifr_jax.features.embedder import STORED_TYPE
from ifr_jax.fields import arrays_of, is_leaf, setting_fields, settings_of
from ifr_jax.runtime.compilation import compile_all
from ifr_jax.runtime.devices import Budget, chunks, device_policy, in_threads, local_mesh, num_threads, replicate
from ifr_jax.runtime.progress import progress_bar
from ifr_jax.storage.arrays import to_numpy

_MAX_CHECKED_WHOLE = 20_000  # In a dataset up to this size, a file that is no image is an error even if it is not used.
_BUSY_BYTES = 2**30  # A call that works on this much is taken to fill a device, so that a larger one gains nothing.
_COPIES_OF_MOMENTS = 3  # The last slab's, and the next one's as it is read and joined.
_DIGEST_LENGTH = 16


class Group(NamedTuple):
    """The episodes that one method runs on, padded to one shape.

    Attributes:
        structure: The same for methods that differ only in their leaves, and so share their compiled programs.
        series: By episode number, the series that get this method's result. Several can come down to one method.
    """

    structure: Hashable
    method: Method
    bucket: Sizes
    series: dict[int, list[Series]]

    @property
    def name(self) -> str:
        """What to call the method in a message."""
        return next(iter(self.series.values()))[0][0]

    @property
    def is_light(self) -> bool:
        """Whether an episode takes about as long as calling a program does."""
        return self.method.needs.representation == POOLED and not getattr(self.method, "num_steps", 0)

    @property
    def table_needs(self) -> Needs:
        """What the method reads of an image. It is the same for groups that can share a table."""
        needs = self.method.needs
        return needs._replace(unlabelled=False) if needs.num_views else Needs(needs.representation)


class Runner:
    """The evaluation of one dataset. Every process calls its public methods in order, for its share of episodes.

    Attributes:
        missing: By episode number, the series whose results the journal lacked at the start, for all processes.
    """

    def __init__(
        self,
        name: str,
        config: EvalConfig,
        budget: Budget,
        schedule: Schedule,
        features: DatasetFeatures,
        journal: Journal,
        table_rows: int = 0,
    ) -> None:
        self.name, self.schedule, self.features, self.methods = name, schedule, features, config.series_on(name)
        self._config, self._budget, self._journal = config, budget, journal
        self._table_rows = table_rows
        self._share = slice(jax.process_index(), None, jax.process_count())
        self._numbers = range(len(schedule))[self._share]
        self.missing = journal.missing(name, self.methods)

    def check_images(self, even_those_to_embed: bool = False) -> None:
        """Refuses a file that is no image, and images that differ from those that gave the stored results.

        The images that will be embedded are left out by default, since they would be read twice.
        """
        stored = self._journal.stored_digests(self.name, self.methods, self._numbers)
        is_checked = self._are_used(stored)
        if len(is_checked) <= _MAX_CHECKED_WHOLE:
            is_checked[self._share] |= even_those_to_embed | ~self._are_used(self._numbers)[self._share]
        self.features.identify(np.flatnonzero(is_checked))
        if any(digests != {self._digest(number)} for number, digests in stored.items()):
            raise self._journal.refusal(f"with different images of {self.name}")

    def check_code(self) -> None:
        """Runs some stored episodes again for each method whose code could not be compared, and refuses a change."""
        if doubtful := self._journal.doubtful(self.name, self.methods):
            for results, _ in self._results(self.embed(doubtful)):
                self._journal.check_same_results(results)

    def embed(self, wanted: Mapping[int, Sequence[Series]]) -> list[Group]:
        """Embeds all that the wanted results need, and returns that work in groups.

        A method that specialises knows its needs only once it has seen a support's moments. So that an image passes
        through the backbone once, the first episode's needs are assumed for all. Only an episode that turns out to
        need more is embedded a second time.
        """
        numbers, methods = [number for number in self._numbers if number in wanted], self.methods.values()
        assumed = {method.needs for method in methods}
        supports: Iterable[tuple[int, Support | None]] = ((number, None) for number in numbers)
        if any(map(can_specialize, methods)):
            readouts = {MOMENTS, *(needs.representation for needs in assumed)}
            self.features.provide(Request(one, self.schedule[n].support) for n in numbers[:1] for one in readouts)
            for _, first in self._support_moments(numbers[:1]):
                assumed = {Needs(MOMENTS), *(method.specialize(first).needs for method in methods)}
            supports = self._support_moments(numbers)
        self.features.provide(self._requests(itertools.product(numbers, assumed)))

        groups = self._group(wanted, supports)
        unforeseen = ((n, g.method.needs) for g in groups if g.method.needs not in assumed for n in g.series)
        self.features.provide(self._requests(unforeseen))
        return groups

    def run(self, groups: Sequence[Group]) -> None:
        """Adds the groups' results to the journal."""
        for results, predictions in self._results(groups):
            self._journal.add(results, predictions)

    def _results(self, groups: Sequence[Group]) -> Iterator[tuple[list[EpisodeResult], dict]]:
        """Yields what `_score` returns for each batch. One table of features is on the devices at a time."""
        all_needs = dict.fromkeys(group.table_needs for group in groups)
        tables = {
            needs: Table.planned(needs, self.features, self.schedule, self._budget, self._table_rows)
            for needs in all_needs
        }
        programs = self._compile(groups, tables)
        with progress_bar(f"{self.name}: adapting", sum(len(group.series) for group in groups), "episode") as bar:
            for needs, table in tables.items():
                work = [(g, program) for g, program in zip(groups, programs, strict=True) if g.table_needs == needs]
                for seed, slab in self._slabs([group for group, _ in work], table):
                    for results, predictions in self._run_slab(work, table, seed, slab):
                        yield results, predictions
                        bar.update(len({result.episode for result in results}))

    def _requests(self, wanted: Iterable[tuple[int, Needs]]) -> Iterator[Request]:
        """Yields the features that methods with these needs read in the episodes of these numbers."""
        for number, needs in wanted:
            episode, (seed, _) = self.schedule[number], self.schedule.origin(number)
            yield from requests_for(needs, seed, episode.support, episode.query)

    def _support_moments(self, numbers: Iterable[int]) -> Iterator[tuple[int, Support]]:
        """Yields each episode's number, and its support with the images' moments as features."""
        layout = self.features.layout(MOMENTS)
        max_images = self._budget.host // (_COPIES_OF_MOMENTS * layout.width * STORED_TYPE.itemsize)
        for slab in slabs(numbers, self.schedule, self.features.dataset.num_images, max_images):
            images = slab.images[slab.is_support]
            rows = self.features.rows(images, Column(MOMENTS))
            for number in slab.numbers:
                episode = self.schedule[number]
                moments = layout.unpack(rows[np.searchsorted(images, episode.support)])
                yield number, Support(moments, episode.support_labels, episode.sizes.num_classes)

    def _group(
        self, wanted: Mapping[int, Sequence[Series]], supports: Iterable[tuple[int, Support | None]]
    ) -> list[Group]:
        """Sorts the wanted results by the method that computes them, once it is specialised, and by their bucket."""
        identities = {series: _identity(method) for series, method in self.methods.items()}
        groups: dict[Hashable, Group] = {}
        for number, support in supports:
            for series in wanted[number]:
                method, (structure, leaves) = self.methods[series], identities[series]
                if support is not None and can_specialize(method):
                    method = method.specialize(support)
                    structure, leaves = _identity(method)
                bucket = self.schedule.bucket(self.schedule[number], method.needs)
                group = groups.setdefault((structure, leaves, bucket), Group(structure, method, bucket, {}))
                group.series.setdefault(number, []).append(series)
        return list(groups.values())

    def _compile(self, groups: Sequence[Group], tables: Mapping[Needs, Table]) -> list[Program]:
        """Returns each group's program. Its shapes do not depend on which episodes remain, so resuming reuses it."""

        def program(group: Group, bucket: Sizes, batch_size: int) -> Program:
            return Program(group.method, tables[group.table_needs], bucket, batch_size, self._config.head_precision)

        chosen, usual = self._config.batch_size, usual_batch_size(self.schedule, jax.device_count())
        per_device = math.ceil(len(self.schedule) / jax.device_count())
        sizes = {group.structure: min(chosen or usual, per_device) for group in groups}
        if chosen is None and usual == 1:  # A CPU takes them in turn, so more in a call need no more memory.
            light = usual_batch_size(self.schedule, jax.device_count(), is_light=True)
            sizes |= {group.structure: light for group in groups if group.is_light and device_policy().uses_cpu_kernels}
        if chosen is None and usual > 1:  # A trial with one of the largest episodes tells how many fit in memory.
            trials = {g.structure: functools.partial(program, g, self.schedule.largest, 1) for g in groups}
            allowed = min(_BUSY_BYTES, self._budget.calls // num_threads())
            for structure, trial in compile_all(self.name, trials).items():
                sizes[structure] = min(sizes[structure], max(1, allowed // trial.working_bytes))

        # Methods that read more of an image tend to compile for longer. Begun last, they would leave other cores idle.
        widest_first = sorted(groups, key=lambda group: tables[group.table_needs].row_bytes, reverse=True)
        jobs = {
            (g.structure, g.bucket): functools.partial(program, g, g.bucket, sizes[g.structure]) for g in widest_first
        }
        compiled = compile_all(self.name, jobs)
        programs = [compiled[group.structure, group.bucket] for group in groups]
        for group, own in zip(groups, programs, strict=True):
            self._budget.check(f"A call of {group.name}", own.working_bytes, self._budget.calls)
        return programs

    def _slabs(self, groups: Sequence[Group], table: Table) -> Iterator[tuple[int, Slab]]:
        """Yields the groups' episodes in slabs that fit the table, each with the seed of its augmented views."""

        def seed_of(number: int) -> int:
            return self.schedule.origin(number)[0] if table.num_views else 0

        # A bucket's episodes stay together, so that batches are full.
        buckets = {number: group.bucket for group in groups for number in group.series}
        in_order = sorted(buckets, key=lambda number: (seed_of(number), buckets[number], number))
        for seed, numbers in itertools.groupby(in_order, seed_of):
            for slab in slabs(numbers, self.schedule, self.features.dataset.num_images, len(table.matrix)):
                yield seed, slab

    def _run_slab(
        self, work: Sequence[tuple[Group, Program]], table: Table, seed: int, slab: Slab
    ) -> Iterator[tuple[list[EpisodeResult], dict]]:
        """Fills the table, and yields what `_score` returns for each batch of the slab. Calls overlap, on threads."""
        self._budget.check(f"An episode of {self.name}", len(slab.images) * table.row_bytes, self._budget.table)
        table = table.filled(slab, work[0][0].table_needs, seed, self.features, self._budget)

        def calls() -> Iterator[functools.partial]:
            for group, program in work:
                on_devices = replicate(group.method, local_mesh())
                for numbers in chunks((n for n in slab.numbers if n in group.series), program.batch_size):
                    yield functools.partial(self._score, group, on_devices, program, table, slab, numbers)

        fitting = self._budget.calls // max(program.working_bytes for _, program in work)
        yield from in_threads(lambda call: call(), calls(), min(max(1, fitting), num_threads()))

    def _score(
        self, group: Group, on_devices: Method, program: Program, table: Table, slab: Slab, numbers: Sequence[int]
    ) -> tuple[list[EpisodeResult], dict[tuple, np.ndarray]]:
        """Runs one batch, given the devices' copy of the method. Returns its results, and predicted labels by key."""
        episodes = [slab.as_rows(self.schedule.as_shown(number)) for number in numbers]
        scores = program(on_devices, table, episodes, list(map(self.schedule.origin, numbers)))
        results, predictions = [], {}
        for number, episode, num_correct, is_finite, predicted in zip(numbers, episodes, *scores, strict=True):
            if not (is_finite or self._config.is_search):
                raise InputError(
                    f"Method {group.series[number][0][0]} gave logits that are not finite on episode {number} of "
                    f"{self.name}; lower its learning rate or scales."
                )
            accuracy, path, digest = int(num_correct) / len(episode.query), group.method.path, self._digest(number)
            if not is_finite:
                accuracy, path = 0.0, DIVERGED
            for name, steps in group.series[number]:
                results.append(EpisodeResult(self.name, name, number, *episode.sizes, accuracy, path, digest, steps))
                predictions[results[-1].key] = predicted[: len(episode.query)]
        return results, predictions

    def _are_used(self, numbers: Iterable[int]) -> np.ndarray:
        """Tells for each image of the dataset whether it is in one of these episodes."""
        is_used = np.zeros(self.features.dataset.num_images, bool)
        for episode in map(self.schedule.__getitem__, numbers):
            is_used[episode.support] = is_used[episode.query] = True
        return is_used

    def _digest(self, number: int) -> str:
        """Returns a hash of an episode's images and labels."""
        episode = self.schedule[number]
        images = self.features.joined_hashes(np.concatenate([episode.support, episode.query]))
        labels = np.concatenate([episode.support_labels, episode.query_labels]).astype("<i4")
        return hashlib.sha256(images + labels.tobytes()).hexdigest()[:_DIGEST_LENGTH]


def usual_batch_size(schedule: Schedule, num_devices: int, is_light: bool = False) -> int:
    """Returns a device's batch if memory allows: no more than its even share of one bucket's episodes."""
    most = device_policy().light_episodes_per_batch if is_light else device_policy().episodes_per_batch
    return min(most, math.ceil(len(schedule) / num_devices / schedule.num_buckets))


def _identity(method: Method) -> tuple[Hashable, Hashable]:
    """Returns what decides a method's compiled program, and the values of its settings."""
    settings = settings_of(method) | arrays_of(method)
    static = tuple(settings[field.name] for field in setting_fields(method) if not is_leaf(field))
    leaves, form = jax.tree.flatten(settings)
    types = repr([jax.typeof(leaf) for leaf in jax.tree.leaves(method)])
    return (type(method), form, static, types), hashlib.sha256(
        b"".join(to_numpy(leaf).tobytes() for leaf in leaves)
    ).digest()
