"""Runs every method on the same episodes of one dataset."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.core.errors import InputError
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.representations import Representation
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sampler, Sizes
from ifr_jax.evaluation.batching import Inputs, Program, bucket
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.features.execution import chunks, num_threads, progress_bar, run_batches
from ifr_jax.features.store import FeatureStore


class _Group(NamedTuple):
    """Episodes that share a compiled program: one method, specialised alike, in one bucket."""

    name: str
    method: Method
    bucket: Sizes
    indices: list[int]


@dataclasses.dataclass(frozen=True)
class Runner:
    """The evaluation of one dataset. Episodes are drawn again whenever needed, not kept."""

    dataset: str
    sampler: Sampler
    store: FeatureStore
    methods: Mapping[str, Method]
    indices: range
    seed: int
    batch_size: int | None

    def admit_images(self) -> str:
        """Refuses an image that cannot be read, and returns a hash of the data in use. Call this before `run`."""
        support, query = self._images(self.indices)
        return self.store.admit(support | query)

    def run(self) -> list[EpisodeResult]:
        """Returns a result for each method and episode, in that order."""
        groups = self._prepare()
        with progress_bar(f"{self.dataset}: compiling", len(groups), "program") as bar:
            programs = run_batches(lambda one: self._compile(one[0]), chunks(groups, 1), bar, num_threads())

        results = []
        for name in self.methods:
            batches = []
            with progress_bar(f"{self.dataset}: {name}", len(self.indices), "episode") as bar:
                for group, program in zip(groups, programs, strict=True):
                    if group.name == name:
                        work = functools.partial(self._score, group, program)
                        batches += run_batches(work, chunks(group.indices, program.batch_size), bar, program.threads)
            results += sorted((result for batch in batches for result in batch), key=lambda r: r.episode)
        return results

    def _prepare(self) -> list[_Group]:
        """Embeds what the methods need, and groups the episodes.

        What a method needs is known only once it has seen a support's moments. So that images pass through
        the backbone once, the first episode serves as a forecast for all; only an episode that turns out to
        need more is embedded a second time.
        """
        first, _ = self._images(self.indices[:1])
        self.store.embed((Needs(m.needs.representation), first, set()) for m in self.methods.values())
        images = self._images(self.indices)
        self.store.embed((Needs(g.method.needs.representation), *images) for g in self._group(self.indices[:1]))
        groups = self._group(self.indices)
        self.store.embed((group.method.needs, *self._images(group.indices)) for group in groups)
        return groups

    def _images(self, indices: Sequence[int]) -> tuple[set[int], set[int]]:
        support, query = set(), set()
        for episode in map(self.sampler, indices):
            support.update(episode.support.tolist())
            query.update(episode.query.tolist())
        return support, query

    def _group(self, indices: Sequence[int]) -> list[_Group]:
        groups: dict[tuple, _Group] = {}
        for index in indices:
            episode = self.sampler(index)
            moments = self.store.read(episode.support, Representation.MOMENTS)
            support = Support(moments, episode.support_labels, episode.sizes.num_classes)
            shape = bucket(episode.sizes, self.sampler.largest)
            for name, method in self.methods.items():
                special = method.specialize(support)
                key = (name, jax.tree.structure(special), shape)
                groups.setdefault(key, _Group(name, special, shape, [])).indices.append(index)
        return list(groups.values())

    def _inputs(self, group: _Group, index: int) -> Inputs:
        episode, needs = self.sampler(index), group.method.needs
        support = Support(
            self.store.read(episode.support, needs.representation),
            episode.support_labels,
            episode.sizes.num_classes,
            self.store.read_views(episode.support, needs),
        )
        query = self.store.read(episode.query, needs.representation)
        return Inputs(support, query, np.array([self.seed, index], np.uint32)).padded(group.bucket)

    def _compile(self, group: _Group) -> Program:
        return Program(group.method, self._inputs(group, group.indices[0]), len(group.indices), self.batch_size)

    def _score(self, group: _Group, program: Program, indices: Sequence[int]) -> list[EpisodeResult]:
        results = []
        for index, padded in zip(indices, program([self._inputs(group, i) for i in indices]), strict=True):
            episode = self.sampler(index)
            logits = padded[: episode.sizes.num_query, : episode.sizes.num_classes]
            if not np.isfinite(logits).all():
                raise InputError(
                    f"Method {group.name} gave logits that are not finite on episode {index} of {self.dataset}; "
                    "lower its learning rate or scales."
                )
            accuracy = float(np.mean(logits.argmax(axis=1) == episode.query_labels))
            results.append(EpisodeResult(self.dataset, group.name, index, *episode.sizes, accuracy, group.method.path))
        return results
