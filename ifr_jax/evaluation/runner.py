"""Runs every method on the same episodes of one dataset."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from ifr_jax.core.method import Method
from ifr_jax.data.sampler import Episode
from ifr_jax.errors import InputError
from ifr_jax.evaluation.batching import Inputs, Program
from ifr_jax.evaluation.journal import REMEDY, Journal
from ifr_jax.evaluation.planning import Group, plan_groups
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.variants import Variant
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.progress import progress_bar
from ifr_jax.runtime.threads import chunks, in_threads, num_threads

_DIGEST_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Runner:
    """One process's share of the evaluation of one dataset: the episodes with these `numbers`."""

    dataset: str
    schedule: Schedule
    numbers: range
    store: FeatureStore
    methods: Mapping[Variant, Method]
    journal: Journal
    batch_size: int | None

    def admit_images(self) -> None:
        """Refuses an image that cannot be read, or that is not the one behind a stored result. Call this first."""
        episodes = (self.schedule[number] for number in self.numbers)
        self.store.admit((images for episode in episodes for images in (episode.support, episode.query)), decodes=True)
        for number in self.numbers:
            stored = (self.journal.results.get((self.dataset, *variant, number)) for variant in self.methods)
            digests = {result.images for result in stored if result}
            if digests and digests != {self._digest(self.schedule[number])}:
                raise InputError(f"The workdir holds results with different images of {self.dataset}; {REMEDY}.")

    def run(self) -> None:
        """Adds the results that the journal lacks."""
        pending = {number: lacking for number in self.numbers if (lacking := self._lacking(number))}
        if not pending:
            return
        groups = plan_groups(pending, self.methods, self.schedule, self.store)
        compiling = in_threads(self._compile, groups, num_threads())
        with progress_bar(f"{self.dataset}: compiling", len(groups), "program", iterable=compiling) as bar:
            programs = list(bar)

        with progress_bar(f"{self.dataset}: adapting", sum(len(g.variants) for g in groups), "episode") as bar:
            for group, program in zip(groups, programs, strict=True):
                score = functools.partial(self._score, group, program)
                for results in in_threads(score, chunks(group.variants, program.batch_size), program.threads):
                    self.journal.add(results)
                    bar.update(len({result.episode for result in results}))

    def _lacking(self, number: int) -> list[Variant]:
        return [variant for variant in self.methods if (self.dataset, *variant, number) not in self.journal.results]

    def _digest(self, episode: Episode) -> str:
        images = b"".join(self.store.hashes(np.concatenate([episode.support, episode.query])))
        labels = np.concatenate([episode.support_labels, episode.query_labels]).astype("<i4")
        return hashlib.sha256(images + labels.tobytes()).hexdigest()[:_DIGEST_LENGTH]

    def _prepare(self, group: Group, number: int) -> tuple[Episode, Inputs, np.ndarray]:
        """Returns an episode, what the method receives of it, and the labels of the queries in that order."""
        episode, (seed, index), needs = self.schedule[number], self.schedule.origin(number), group.method.needs
        order = self.schedule.query_order(number, len(episode.query))
        support = self.store.read_support(episode.support, episode.support_labels, needs, seed)
        query = self.store.read(episode.query[order], needs.representation)
        inputs = Inputs(support, query, np.array([seed, index], np.uint32))
        return episode, inputs.pad_to(group.bucket), episode.query_labels[order]

    def _compile(self, group: Group) -> Program:
        _, example, _ = self._prepare(group, min(group.variants))
        return Program(group.method, example, len(group.variants), self.batch_size)

    def _score(self, group: Group, program: Program, numbers: Sequence[int]) -> list[EpisodeResult]:
        episodes, inputs, labels = zip(*(self._prepare(group, number) for number in numbers), strict=True)
        results = []
        for number, episode, answers, padded in zip(numbers, episodes, labels, program(inputs), strict=True):
            variants = group.variants[number]
            logits = padded[: episode.sizes.num_query, : episode.sizes.num_classes]
            if not np.isfinite(logits).all():
                raise InputError(
                    f"Method {variants[0].name} gave logits that are not finite on episode {number} of "
                    f"{self.dataset}; lower its learning rate or scales."
                )
            accuracy = float(np.mean(logits.argmax(axis=1) == answers))
            outcome = (accuracy, group.method.path, self._digest(episode))
            for name, steps in variants:
                results.append(EpisodeResult._make((self.dataset, name, number, *episode.sizes, *outcome, steps)))
        return results
