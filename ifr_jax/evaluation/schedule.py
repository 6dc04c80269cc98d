"""The episodes of one dataset in a run, and the few shapes that they are padded to."""

import functools
from collections.abc import Mapping

import numpy as np

from ifr_jax.core.method import Needs
from ifr_jax.core.readouts import IMAGES, MAPS
from ifr_jax.data.sampler import Episode, Sampler, Sizes
from ifr_jax.runtime.policy import device_policy

_QUERY_ORDER = 1  # Names a random stream of its own, so that the sampler's draws stay as they are.
_EPISODES_KEPT = 4096  # Each takes up to 16 kB.
_SHORT_RUN = 300  # Episodes. With fewer, a quick method's padding costs less than the programs that would spare it.


def bucket(sizes: Sizes, largest: Sizes, is_coarse: bool = False) -> Sizes:
    """Returns the shape that an episode is padded to, given the largest that can be drawn.

    Only the support's size makes buckets, because every step pays for it; queries are seen once. The shape
    does not depend on which other episodes run.
    """
    policy = device_policy()
    choices = (*(policy.coarse_buckets if is_coarse else policy.support_buckets), largest.num_support)
    num_support = min(size for size in choices if size >= sizes.num_support)
    num_classes = min(largest.num_classes, num_support)
    return Sizes(num_classes, num_support, largest.num_query // largest.num_classes * num_classes)


class Schedule:
    """Each seed's episodes in turn, numbered on. Those of a very long run are drawn again when needed.

    Attributes:
        largest: The largest bucket.
        num_buckets: The most that its episodes can fall into.
    """

    def __init__(self, samplers: Mapping[int, Sampler], per_seed: int) -> None:
        self._samplers, self._per_seed, self._first_seed = samplers, per_seed, min(samplers)
        self._drawn = functools.lru_cache(_EPISODES_KEPT)(self._draw)
        sampler = samplers[self._first_seed]
        self.largest = sampler.largest if device_policy().fits_shapes_to_data else sampler.protocol.largest
        smaller = [size for size in device_policy().support_buckets if size < self.largest.num_support]
        has_one_size = sampler.protocol.shots is not None and sampler.protocol.min_ways == sampler.protocol.max_ways
        self.num_buckets = 1 if has_one_size else 1 + len(smaller)

    def __len__(self) -> int:
        return len(self._samplers) * self._per_seed

    def __getitem__(self, number: int) -> Episode:
        """Returns the episode as it was drawn, with its queries grouped by class."""
        return self._drawn(number)

    def origin(self, number: int) -> tuple[int, int]:
        """Returns the episode's seed, and its index among that seed's."""
        return self._first_seed + number // self._per_seed, number % self._per_seed

    def bucket(self, episode: Episode, needs: Needs) -> Sizes:
        """Returns the shape that the episode is padded to, for a method with these needs."""
        is_quick = needs.representation not in (MAPS, IMAGES)
        return bucket(episode.sizes, self.largest, is_coarse=is_quick and len(self) < _SHORT_RUN)

    def as_shown(self, number: int) -> Episode:
        """Returns the episode with its queries in the order that a method sees, which says nothing of their labels."""
        episode, stream = self[number], np.random.SeedSequence(self.origin(number), spawn_key=(_QUERY_ORDER,))
        order = np.random.default_rng(stream).permutation(len(episode.query))
        return episode._replace(query=episode.query[order], query_labels=episode.query_labels[order])

    def _draw(self, number: int) -> Episode:
        seed, index = self.origin(number)
        return self._samplers[seed](index)
