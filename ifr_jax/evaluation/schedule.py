"""The episodes of one dataset in a run."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ifr_jax.data.sampler import Episode, Sampler, Sizes
from ifr_jax.evaluation.batching import bucket

_QUERY_ORDER = 1  # Names a random stream of its own, so that the sampler's draws stay as they are.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each seed's episodes in turn, numbered on. They are drawn whenever needed, not kept."""

    samplers: Mapping[int, Sampler]
    per_seed: int

    def origin(self, number: int) -> tuple[int, int]:
        """Returns the episode's seed, and its index among that seed's."""
        return min(self.samplers) + number // self.per_seed, number % self.per_seed

    def bucket(self, episode: Episode) -> Sizes:
        """Returns the shape that the episode is padded to."""
        return bucket(episode.sizes, self.samplers[min(self.samplers)].largest)

    def __getitem__(self, number: int) -> Episode:
        """Returns the episode as it was drawn, with its queries grouped by class."""
        seed, index = self.origin(number)
        return self.samplers[seed](index)

    def query_order(self, number: int, num_queries: int) -> np.ndarray:
        """Returns the order in which a method sees the episode's queries, which says nothing of their labels."""
        stream = np.random.SeedSequence(self.origin(number), spawn_key=(_QUERY_ORDER,))
        return np.random.default_rng(stream).permutation(num_queries)
