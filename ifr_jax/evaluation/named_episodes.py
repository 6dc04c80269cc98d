"""`ifr_jax.episodes`: an evaluation's episodes as paths and labels, for other programs to run."""

import dataclasses
from collections.abc import Callable

from ifr_jax.data.dataset import Dataset, Numbering
from ifr_jax.data.query_mix import BALANCED
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import locate, name_sources, open_dataset
from ifr_jax.data.sources.feature_files import is_feature_file, open_feature_file
from ifr_jax.evaluation.checks import check_counts
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.runtime.caches import cache_folder
from ifr_jax.storage.paths import Location


@dataclasses.dataclass(frozen=True)
class NamedEpisode:
    """One episode, as a method is shown it. `episodes` returns a list of these.

    Attributes:
        classes: The classes' names. A label is a place in this list.
        support: The labelled images' paths. For records, TFDS and files of features, they are their places in words.
        support_labels: Their labels.
        query: The queries' paths, in an order that says nothing of their labels.
        query_labels: Their labels.
        read: A function from any of those paths to the image's encoded bytes, or to those of its float32 features.
    """

    classes: list[str]
    support: list[str]
    support_labels: list[int]
    query: list[str]
    query_labels: list[int]
    read: Callable[[str], bytes] = dataclasses.field(repr=False, compare=False)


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
        protocol: "standard", "5shot", "1shot", or a name such as "5way5shot" or "allway5shot".
        queries: "balanced", "dirichlet" or "half".
        split: "test", "valid" or "train", for a dataset that has splits.
        num_episodes: How many to return.
        seed: Decides the episodes.

    Examples:
        >>> import ifr_jax
        >>> first, second = ifr_jax.episodes("photos", "5way1shot", num_episodes=2)
        >>> len(first.classes), first.support_labels
        (5, [0, 1, 2, 3, 4])
    """
    check_counts(num_episodes, seed, num_seeds=1, batch_size=None)
    rules = Protocol.named(protocol, queries)
    ((name, location),) = name_sources([locate(dataset)]).items()
    opened = open_source(location, split, None)
    return name_episodes(opened, Schedule({seed: Sampler(name, opened, rules, seed)}, num_episodes))


def open_source(location: str, split: str, cache_dir: Location | None) -> Dataset:
    """Opens images, or a file of features."""
    if is_feature_file(location):
        return open_feature_file(location).dataset
    return open_dataset(location, split, cache_folder(cache_dir))


def name_episodes(dataset: Dataset, schedule: Schedule) -> list[NamedEpisode]:
    """Returns all of a schedule's."""
    names, numbering = list(dataset.class_sizes), Numbering(dataset.class_sizes.values())
    images: dict[str, int] = {}
    paths: dict[int, str] = {}

    def path_of(image: int) -> str:
        if image not in paths:
            paths[image] = dataset.locate(image)
            images[paths[image]] = image
        return paths[image]

    def name(number: int) -> NamedEpisode:
        support, support_labels, query, query_labels = (part.tolist() for part in schedule.as_shown(number))
        classes = [names[numbering(image)[0]] for image in dict(zip(support_labels, support, strict=True)).values()]
        support, query = list(map(path_of, support)), list(map(path_of, query))
        return NamedEpisode(classes, support, support_labels, query, query_labels, lambda x: dataset.read(images[x]))

    return list(map(name, range(len(schedule))))
