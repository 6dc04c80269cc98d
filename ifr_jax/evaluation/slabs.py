"""Runs of episodes whose images fit in memory together."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ifr_jax.evaluation.schedule import Schedule


class Slab(NamedTuple):
    """Episodes, their distinct images in order, and whether each of those is in a support."""

    numbers: list[int]
    images: np.ndarray
    is_support: np.ndarray

    def rows_of(self, images: np.ndarray) -> np.ndarray:
        """Returns the places of some of the images."""
        return np.searchsorted(self.images, images)


def slabs(numbers: Iterable[int], schedule: Schedule, num_images: int, max_images: int) -> Iterator[Slab]:
    """Divides the episodes, in their order. Only a slab of one episode can have more than `max_images`."""
    is_used, is_support = np.zeros((2, num_images), bool)
    members, count = list[int](), 0

    def finished() -> Slab:
        images = np.flatnonzero(is_used)
        return Slab(members, images, is_support[images])

    for number in numbers:
        episode = schedule[number]
        images = np.concatenate([episode.support, episode.query])
        count += int(np.count_nonzero(~is_used[images]))
        if members and count > max_images:
            yield finished()
            is_used[:] = is_support[:] = False
            members, count = [], len(images)
        members.append(number)
        is_used[images] = is_support[episode.support] = True
    if members:
        yield finished()
