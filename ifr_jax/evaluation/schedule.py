"""Numbers a run's episodes over its seeds, and chooses the few shapes that they are padded to.

The episodes themselves are drawn in `data/sampler.py`. `ifr_jax.episodes` gives them to other programs, as paths.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import IMAGES, MAPS
from ifr_jax.data.dataset import Dataset, Numbering
from ifr_jax.data.episode_lists import EpisodeList, count_episodes, open_sampler
from ifr_jax.data.sampler import BALANCED, Episode, Sampler, Sizes
from ifr_jax.data.sources import locate, name_sources, open_dataset
from ifr_jax.data.sources.feature_files import is_feature_file, open_feature_file
from ifr_jax.evaluation.config import check_counts
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.devices import device_policy
from ifr_jax.storage.files import Location

_QUERY_ORDER = 1  # Names a random stream of its own, so that the sampler's draws stay as they are.
_EPISODES_KEPT = 4096  # Each takes up to 16 kB.
_SHORT_RUN = 300  # Episodes. With fewer, a quick method's padding costs less than the programs that would spare it.


class Schedule:
    """The episodes of one dataset by number: all of the first seed's, then all of the next one's.

    Attributes:
        largest: The largest shape that an episode is padded to.
        num_buckets: How many such shapes there can be.
    """

    def __init__(self, samplers: Mapping[int, Sampler | EpisodeList], per_seed: int) -> None:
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

    def most_images(self, dataset: Dataset) -> int:
        """Returns a bound on the number of the dataset's images that the episodes use."""
        return min(dataset.num_images, len(self) * (self.largest.num_support + self.largest.num_query))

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


@dataclasses.dataclass(frozen=True)
class NamedEpisode:
    """One episode, as a method is shown it. `episodes` returns a list of these.

    Attributes:
        classes: The classes' names. A label is a place in this list.
        support: The labelled images' paths. For records and TFDS, they are their places in words; for a file of
            features, the numbers of their rows.
        support_labels: Their labels.
        query: The queries' paths, in an order that says nothing of their labels.
        query_labels: Their labels.
        read: A function from any of those paths to the image's encoded bytes, or to those of its float32 features.
    """

    classes: list[str]
    support: list[Any]
    support_labels: list[int]
    query: list[Any]
    query_labels: list[int]
    read: Callable[[Any], bytes] = dataclasses.field(repr=False, compare=False)


def episodes(
    dataset: Location,
    protocol: str = "standard",
    *,
    queries: str = BALANCED,
    split: str = "test",
    num_episodes: int = 600,
    seed: int = 0,
) -> list[NamedEpisode]:
    """Returns the episodes that `evaluate` runs with the same arguments, in the same order, as paths and labels.

    Use it to test another program on the same tasks. No backbone is loaded.

    Args:
        dataset: One dataset, as for `evaluate`.
        protocol: "standard", "5shot", "1shot", a name such as "5way5shot" or "allway5shot", or a CSV file.
        queries: "balanced", "dirichlet", "half" or "few".
        split: "test", "valid" or "train", for a dataset that has splits.
        num_episodes: How many to return.
        seed: Decides the episodes.

    Examples:
        >>> import ifr_jax
        >>> first, second = ifr_jax.episodes("photos", "5way1shot", num_episodes=2)
        >>> len(first.classes), first.support_labels
        (5, [0, 1, 2, 3, 4])
    """
    check_counts(num_episodes, seed)
    count = count_episodes(protocol := str(protocol), queries, num_episodes)
    ((name, location),) = name_sources([locate(dataset)]).items()
    file = open_feature_file(location) if is_feature_file(location) else None
    opened = file.dataset if file else open_dataset(location, split, cache_folder())
    schedule = Schedule({seed: open_sampler(name, opened, protocol, queries, seed)}, count)
    return name_episodes(opened, schedule, file.rows.item if file else None)


def open_source(location: str, split: str, cache_dir: Location | None) -> Dataset:
    """Opens images, or a file of features."""
    if is_feature_file(location):
        return open_feature_file(location).dataset
    return open_dataset(location, split, cache_folder(cache_dir))


def name_episodes(
    dataset: Dataset, schedule: Schedule, row_of: Callable[[int], int] | None = None
) -> list[NamedEpisode]:
    """Returns every episode of a schedule, with the classes' names, and with paths or rows for image numbers."""
    names, numbering = list(dataset.class_sizes), Numbering(dataset.class_sizes.values())
    images: dict[Any, int] = {}

    @functools.cache
    def path_of(image: int) -> Any:
        path = (row_of or dataset.locate)(image)
        images[path] = image
        return path

    def name(number: int) -> NamedEpisode:
        support, support_labels, query, query_labels = (part.tolist() for part in schedule.as_shown(number))
        classes = [names[numbering(image)[0]] for image in dict(zip(support_labels, support, strict=True)).values()]
        support, query = list(map(path_of, support)), list(map(path_of, query))
        return NamedEpisode(classes, support, support_labels, query, query_labels, lambda x: dataset.read(images[x]))

    return list(map(name, range(len(schedule))))
