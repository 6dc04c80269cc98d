"""Runs every method on the same episodes of one dataset."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.core.errors import InputError
from ifr_jax.core.method import Method, Needs, hyperparameters
from ifr_jax.core.representations import Representation
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Episode, Sampler, Sizes
from ifr_jax.evaluation.batching import Inputs, Program, bucket
from ifr_jax.evaluation.journal import REMEDY, Journal
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.variants import Variant
from ifr_jax.features.execution import chunks, in_threads, num_threads, progress_bar
from ifr_jax.features.store import FeatureStore, Request


@dataclasses.dataclass(frozen=True)
class Episodes:
    """A dataset's episodes for each seed in turn, numbered on. They are drawn whenever needed, not kept."""

    samplers: Mapping[int, Sampler]
    per_seed: int

    def origin(self, number: int) -> tuple[int, int]:
        """Returns the episode's seed, and its index among that seed's."""
        return min(self.samplers) + number // self.per_seed, number % self.per_seed

    def bucket(self, episode: Episode) -> Sizes:
        """Returns the shape that the episode is padded to."""
        return bucket(episode.sizes, self.samplers[min(self.samplers)].largest)

    def __getitem__(self, number: int) -> Episode:
        seed, index = self.origin(number)
        return self.samplers[seed](index)


class _Group(NamedTuple):
    """Work for one compiled program: by episode, the variants that come down to this method in this bucket."""

    method: Method
    bucket: Sizes
    variants: dict[int, list[Variant]]


@dataclasses.dataclass(frozen=True)
class Runner:
    """One process's share of the evaluation of one dataset: the episodes with these `numbers`."""

    dataset: str
    episodes: Episodes
    numbers: range
    store: FeatureStore
    methods: Mapping[Variant, Method]
    journal: Journal
    batch_size: int | None

    def admit_images(self) -> None:
        """Refuses an image that cannot be read, or that is not the one behind a stored result. Call this first."""
        episodes = map(self.episodes.__getitem__, self.numbers)
        self.store.admit(images for episode in episodes for images in (episode.support, episode.query))
        for number in self.numbers:
            stored = (self.journal.results.get((self.dataset, *variant, number)) for variant in self.methods)
            if (digests := {r.images for r in stored if r}) and digests != {self._digest(self.episodes[number])}:
                raise InputError(f"The workdir holds results with different images of {self.dataset}; {REMEDY}.")

    def run(self) -> None:
        """Adds the results that the journal lacks."""
        if not (pending := [number for number in self.numbers if self._lacking(number)]):
            return
        groups = self._prepare(pending)
        with progress_bar(f"{self.dataset}: compiling", len(groups), "program") as bar:
            programs = []
            for program in in_threads(self._compile, groups, num_threads()):
                programs.append(program)
                bar.update()

        with progress_bar(f"{self.dataset}: adapting", sum(len(g.variants) for g in groups), "episode") as bar:
            for group, program in zip(groups, programs, strict=True):
                batches = ((group, program, numbers) for numbers in chunks(list(group.variants), program.batch_size))
                for results in in_threads(lambda batch: list(self._score(*batch)), batches, program.threads):
                    self.journal.add(results)
                    bar.update(len({result.episode for result in results}))

    def _lacking(self, number: int) -> list[Variant]:
        return [variant for variant in self.methods if (self.dataset, *variant, number) not in self.journal.results]

    def _prepare(self, pending: Sequence[int]) -> list[_Group]:
        """Embeds what the methods need, and groups the work.

        What a method needs is known only once it has seen a support's moments. So that images pass through
        the backbone once, the first episode serves as a forecast for all; only an episode that turns out to
        need more is embedded a second time.
        """
        first = self.episodes[self.numbers[0]]
        possible = {Needs(method.needs.representation) for method in self.methods.values()}
        self.store.embed(Request(needs, 0, first.support, first.query[:0]) for needs in possible)
        support = self._moments(first)
        likely = {Needs(method.specialize(support).needs.representation) for method in self.methods.values()}
        self.store.embed(self._requests(likely, pending))

        groups: dict[tuple, _Group] = {}
        for number in pending:
            episode = self.episodes[number]
            support, shape = self._moments(episode), self.episodes.bucket(episode)
            for variant in self._lacking(number):
                special = self.methods[variant].specialize(support)
                leaves, structure = jax.tree.flatten(hyperparameters(special))
                key = (type(special), structure, *(np.asarray(leaf).tobytes() for leaf in leaves), shape)
                groups.setdefault(key, _Group(special, shape, {})).variants.setdefault(number, []).append(variant)

        wanted: dict[Needs, set[int]] = {}
        for method, _, variants in groups.values():
            if method.needs.num_views or Needs(method.needs.representation) not in likely:
                wanted.setdefault(method.needs, set()).update(variants)
        self.store.embed(request for needs, numbers in wanted.items() for request in self._requests({needs}, numbers))
        return list(groups.values())

    def _requests(self, kinds: set[Needs], numbers: Iterable[int]) -> Iterator[Request]:
        for number in numbers:
            episode, (seed, _) = self.episodes[number], self.episodes.origin(number)
            yield from (Request(needs, seed, episode.support, episode.query) for needs in kinds)

    def _moments(self, episode: Episode) -> Support:
        moments = self.store.read(episode.support, Representation.MOMENTS)
        return Support(moments, episode.support_labels, episode.sizes.num_classes)

    def _digest(self, episode: Episode) -> str:
        images = b"".join(self.store.hashes(np.concatenate([episode.support, episode.query])))
        labels = np.concatenate([episode.support_labels, episode.query_labels]).astype("<i4")
        return hashlib.sha256(images + labels.tobytes()).hexdigest()[:16]

    def _inputs(self, group: _Group, number: int) -> Inputs:
        episode, origin, needs = self.episodes[number], self.episodes.origin(number), group.method.needs
        support = Support(
            self.store.read(episode.support, needs.representation),
            episode.support_labels,
            episode.sizes.num_classes,
            self.store.read_views(episode.support, needs, seed=origin[0]),
        )
        query = self.store.read(episode.query, needs.representation)
        return Inputs(support, query, np.array(origin, np.uint32)).padded(group.bucket)

    def _compile(self, group: _Group) -> Program:
        return Program(group.method, self._inputs(group, min(group.variants)), len(group.variants), self.batch_size)

    def _score(self, group: _Group, program: Program, numbers: Sequence[int]) -> Iterator[EpisodeResult]:
        for number, padded in zip(numbers, program([self._inputs(group, n) for n in numbers]), strict=True):
            episode, variants = self.episodes[number], group.variants[number]
            logits = padded[: episode.sizes.num_query, : episode.sizes.num_classes]
            if not np.isfinite(logits).all():
                raise InputError(
                    f"Method {variants[0].name} gave logits that are not finite on episode {number} of "
                    f"{self.dataset}; lower its learning rate or scales."
                )
            accuracy = float(np.mean(logits.argmax(axis=1) == episode.query_labels))
            outcome = (accuracy, group.method.path, self._digest(episode))
            for name, steps in variants:
                yield EpisodeResult(self.dataset, name, number, *episode.sizes, *outcome, steps)
