"""Fixed episodes, as some benchmarks publish them. The `protocol` is then the path of a CSV file.

Its columns are `episode`, any name that an episode's rows share; `role`, which is `support` or `query`; and `image`.
That is a path, or as much of its end as tells the image from the dataset's others; for a file of features, it is the
number of a row. An image's class is the one that the dataset gives it.

The episodes run in the order of their first rows, up to `num_episodes`. `queries` and `num_seeds` do not apply.
"""

import collections
import csv
import io
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from ifr_jax.data.dataset import Dataset, Numbering, compose_accents
from ifr_jax.data.sampler import BALANCED, Episode, Protocol, Sampler
from ifr_jax.data.sources.csv_files import read_text
from ifr_jax.errors import InputError
from ifr_jax.storage.files import as_path

_COLUMNS, _ROLES = ("episode", "role", "image"), ("support", "query")
_ROW_OF_FEATURES = re.compile(r"row ([0-9]+) of .*", re.DOTALL)

Listed = Mapping[str, list[str]]
"""The images of one episode, by role."""


def is_episode_list(protocol: object) -> bool:
    """Tells a file of episodes from a protocol's name."""
    return str(protocol).lower().endswith(".csv")


def read_episodes(path: str) -> dict[str, Listed]:
    """Returns each episode's images, by its name."""
    table = csv.DictReader(io.StringIO(read_text(str(as_path(path)))), restval="", skipinitialspace=True)
    episodes: dict[str, Listed] = collections.defaultdict(lambda: {role: [] for role in _ROLES})
    for row in table if set(_COLUMNS) <= set(table.fieldnames or ()) else ():
        if row["role"] not in _ROLES:
            raise InputError(f"Line {table.line_num} of {path} has the role {row['role']!r}; write support or query.")
        episodes[row["episode"]][row["role"]].append(row["image"])
    if not episodes:
        raise InputError(f"{path} lists no episodes; give it rows under the headings {', '.join(_COLUMNS)}.")
    return episodes


def count_episodes(protocol: str, queries: str, num_episodes: int, num_seeds: int = 1) -> int:
    """Returns how many episodes a seed has, and refuses the settings that do not apply to a list."""
    if not is_episode_list(protocol):
        return num_episodes
    if queries != BALANCED or num_seeds > 1:
        raise InputError(f"{protocol} fixes the episodes; leave out queries and num_seeds.")
    return min(num_episodes, len(read_episodes(protocol)))


def open_sampler(name: str, dataset: Dataset, protocol: str, queries: str, seed: int) -> "Sampler | EpisodeList":
    """Returns what gives a dataset's episodes by index, for a protocol's name or a file."""
    if is_episode_list(protocol):
        return EpisodeList(name, dataset, protocol)
    return Sampler(name, dataset, Protocol.named(protocol, queries), seed)


class EpisodeList:
    """A file's episodes of one dataset, with the attributes of a `Sampler`."""

    def __init__(self, name: str, dataset: Dataset, path: str) -> None:
        find, numbering = _finder(name, dataset, path), Numbering(dataset.class_sizes.values())

        def episode(title: str, listed: Listed) -> Episode:
            support, query = (np.array(sorted(map(find, listed[role])), int) for role in _ROLES)
            support_classes, query_classes = ([numbering(image)[0] for image in part] for part in (support, query))
            classes, place = np.unique(support_classes), f"Episode {title} of {path}"
            if len(classes) < 2 or not len(query) or not np.isin(query_classes, classes).all():
                raise InputError(f"{place} needs two classes, a query, and a support image of each query's class.")
            if len({*support, *query}) < len(support) + len(query):
                raise InputError(f"{place} lists an image twice; list it once.")
            return Episode(support, classes.searchsorted(support_classes), query, classes.searchsorted(query_classes))

        self._episodes = [episode(*item) for item in read_episodes(path).items()]
        ways, support, query = np.transpose([episode.sizes for episode in self._episodes])
        most, shots, queries = int(ways.max()), math.ceil(support.max() / ways.max()), math.ceil(max(query / ways))
        self.protocol = Protocol(path, int(ways.min()), most, shots, queries)
        self.largest = self.protocol.largest

    def __call__(self, index: int) -> Episode:
        return self._episodes[index]


def _finder(name: str, dataset: Dataset, path: str) -> Callable[[str], int]:
    """Returns the function from a cell of the column `image` to an image's number."""

    def parts_of(place: str) -> list[str]:
        row = _ROW_OF_FEATURES.fullmatch(place)
        return [row[1]] if row else re.split(r"[/\\]", compose_accents(place).removeprefix("./"))

    by_last_part = collections.defaultdict(list)
    for image in range(dataset.num_images):
        parts = parts_of(dataset.locate(image))
        by_last_part[parts[-1]].append((image, parts))

    def find(cell: str) -> int:
        end = parts_of(cell)
        found = [image for image, parts in by_last_part[end[-1]] if parts[-len(end) :] == end]
        if len(found) != 1:
            raise InputError(f"{path} lists {cell!r}, which names {len(found)} images of {name}; make it name one.")
        return found[0]

    return find
