"""Draws episodes: Meta-Dataset's (Triantafillou et al., ICLR 2020), and flat ones of a fixed size.

| `protocol` | Classes | Support images | Queries of each class |
|---|---|---|---|
| `standard` | 5 to 50 | Uneven shots, up to 500 in all | Up to 10, and half the smallest class |
| `5shot` | 5 to 50 | 5 of each class | Up to 10 |
| `1shot` | 5 | 1 of each class | Up to 10, and half the smallest class |
| `5way5shot`, `20way1shot`, ... | As named, ignoring groups | As named | Up to 15 |
| `allway5shot`, ... | All of the dataset's | As named | Up to 15 |

The first three are Meta-Dataset's protocol as URL and IFR use it, and need five classes in every group. Every class
needs one more image than the fixed shots, or two images where shots vary. The original sampler reads each class through
a shuffle buffer of 1,000 images, whereas this draws uniformly from the whole class.

An episode depends only on the seed, its index and the dataset's files in name order. So comparisons are paired, and a
longer run begins with the episodes of a shorter one. A method sees the queries shuffled.

Real unlabelled images are seldom balanced, and some transductive methods rely on their being so. `queries` changes an
episode's queries, and leaves its classes and its support as they are.

- With `balanced`, each class has the same number.
- With `dirichlet`, the same total is shared by a Dirichlet distribution with concentration 2. What a class has too few
  images for goes to the others.
- With `half`, half of the classes, rounded down, have none.
- With `few`, five classes have them all, drawn from their images without regard to class. With many ways, as in
  `20way5shot`, that is PADDLE's protocol (Martin et al., NeurIPS 2022).
"""

import dataclasses
import math
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ifr_jax.data.dataset import Dataset
from ifr_jax.errors import InputError, check_choice

BALANCED = "balanced"
QUERY_MIXES = (BALANCED, "dirichlet", "half", "few")

_MAX_SUPPORT = 500
_MAX_NODE_LEAVES = 392
_FLAT_QUERIES = 15
_CONCENTRATION = 2.0  # As in Veilleux et al. (NeurIPS 2021).
_FEW_CLASSES = 5
_QUERY_MIX_STREAM = 2  # The key of a separate random stream, so that the mix changes no other draw.


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The rules that size an episode. The defaults are Meta-Dataset's.

    Attributes:
        shots: Support images of each class; None draws them by `variable_sizes`.
        max_queries: For each class.
        max_contribution: The most that one class adds to the support budget.
        within_groups: Whether an episode's classes come from one group or graph node, in a dataset that has them.
        takes_all: Whether an episode has every class, whatever `max_ways`.
        queries: One of `QUERY_MIXES`. All give the same classes and support.
    """

    name: str
    min_ways: int = 5
    max_ways: int = 50
    shots: int | None = None
    max_queries: int = 10
    max_contribution: int = 100
    within_groups: bool = True
    takes_all: bool = False
    queries: str = BALANCED

    @classmethod
    def named(cls, name: str, queries: str = BALANCED) -> "Protocol":
        """Returns `standard`, `5shot`, `1shot`, or a flat protocol such as `5way5shot` or `allway5shot`."""
        check_choice("queries", queries, QUERY_MIXES)
        if name == "standard":
            return cls(name, queries=queries)
        if name == "5shot":
            return cls(name, shots=5, queries=queries)
        if name == "1shot":
            return cls(name, max_ways=5, max_contribution=1, queries=queries)
        if match := re.fullmatch(r"([0-9]{1,9}|all)way([0-9]{1,9})shot", str(name)):
            takes_all = match[1] == "all"
            ways, shots = 2 if takes_all else int(match[1]), int(match[2])
            if ways >= 2 and shots >= 1:
                flat = cls(name, ways, ways, shots, _FLAT_QUERIES, within_groups=False, takes_all=takes_all)
                return dataclasses.replace(flat, queries=queries)
        raise InputError(
            f"Unknown protocol {name!r}. Choose standard, 5shot, 1shot, or a name such as 5way5shot or "
            "allway5shot with at least 2 ways and 1 shot, or a .csv file of episodes."
        )

    @property
    def largest(self) -> "Sizes":
        """Sizes that no episode of any dataset exceeds."""
        ways = self.max_ways
        support = min(_MAX_SUPPORT, ways * self.max_contribution) if self.shots is None else ways * self.shots
        return Sizes(ways, support, ways * self.max_queries)


class Sizes(NamedTuple):
    """How many classes, support images and queries an episode has."""

    num_classes: int
    num_support: int
    num_query: int


class Episode(NamedTuple):
    """Image numbers and their labels, grouped by class. Labels count the classes in the order drawn."""

    support: np.ndarray
    support_labels: np.ndarray
    query: np.ndarray
    query_labels: np.ndarray

    @property
    def sizes(self) -> Sizes:
        return Sizes(int(self.support_labels[-1]) + 1, len(self.support), len(self.query))


class Sampler:
    """Draws episodes. Each is a pure function of the seed, the dataset's structure and its own index."""

    def __init__(self, name: str, dataset: Dataset, protocol: Protocol, seed: int) -> None:
        if protocol.takes_all:
            ways = max(protocol.min_ways, len(dataset.class_sizes))
            protocol = dataclasses.replace(protocol, min_ways=ways, max_ways=ways)
        self.protocol = protocol
        self._sizes = np.array(list(dataset.class_sizes.values()), np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        # The checksum keeps datasets of different shapes from sharing their draws.
        self._entropy = (seed, zlib.crc32(self._sizes.astype("<i8").tobytes()))

        self._from_graph = bool(dataset.nodes) and protocol.within_groups
        pools = (_eligible_nodes if self._from_graph else _groups)(name, dataset, protocol)
        self._pools = [np.asarray(pool) for pool in pools]

        needed = (protocol.shots or 1) + 1
        if small := [label for label, size in dataset.class_sizes.items() if size < needed]:
            count = f" ({len(small)} classes are too small)" if len(small) > 1 else ""
            size = dataset.class_sizes[small[0]]
            raise InputError(
                f"Class {small[0]} of dataset {name} has {size} image{'s' * (size != 1)}, and protocol "
                f"{protocol.name} needs {needed} in each{count}; add images, or remove the class."
            )

    @property
    def largest(self) -> Sizes:
        """Sizes that no episode exceeds."""
        protocol, largest_class = self.protocol, int(self._sizes.max())
        ways = min(protocol.max_ways, max(map(len, self._pools)))
        if protocol.shots is None:
            support = min(_MAX_SUPPORT, ways * min(protocol.max_contribution, largest_class))
            return Sizes(ways, support, ways * min(protocol.max_queries, largest_class // 2))
        return Sizes(ways, ways * protocol.shots, ways * min(protocol.max_queries, largest_class - protocol.shots))

    def __call__(self, index: int) -> Episode:
        """Draws the episode with this index. Any change to the draws, or to their order, changes every episode."""
        protocol, rng = self.protocol, np.random.default_rng([*self._entropy, index])
        pool = self._pools[int(rng.integers(len(self._pools)))]
        most = min(protocol.max_ways, len(pool))
        ways = most if self._from_graph else int(rng.integers(protocol.min_ways, most, endpoint=True))
        classes = pool[rng.choice(len(pool), ways, replace=False)]
        sizes = self._sizes[classes]

        if protocol.shots is None:
            beta, log_weights = rng.random(), rng.uniform(math.log(0.5), math.log(2), ways)
            queries, _, shots = variable_sizes(sizes, beta, log_weights, protocol)
        else:
            queries = min(protocol.max_queries, int(sizes.min()) - protocol.shots)
            shots = np.full(ways, protocol.shots)

        drawn = [
            start + rng.choice(size, count + queries, replace=False)
            for start, size, count in np.stack([self._starts[classes], sizes, shots], axis=1).tolist()
        ]
        query = [images[-queries:] for images in drawn]
        if protocol.queries != BALANCED:
            seed = np.random.SeedSequence([*self._entropy, index], spawn_key=(_QUERY_MIX_STREAM,))
            mix_rng = np.random.default_rng(seed)
            counts = query_counts(protocol.queries, queries, sizes - shots, mix_rng)
            for label, (start, size, count) in enumerate(zip(self._starts[classes], sizes, counts, strict=True)):
                spare = np.setdiff1d(start + np.arange(size), drawn[label], assume_unique=True)
                more = mix_rng.choice(spare, max(0, count - queries), replace=False)
                query[label] = np.concatenate([query[label][:count], more])
        return Episode(
            support=np.concatenate([images[:-queries] for images in drawn]),
            support_labels=np.repeat(np.arange(ways), shots),
            query=np.concatenate(query),
            query_labels=np.repeat(np.arange(ways), list(map(len, query))),
        )


def variable_sizes(
    class_sizes: np.ndarray, beta: float, log_weights: np.ndarray, protocol: Protocol
) -> tuple[int, int, np.ndarray]:
    """Returns a standard episode's queries a class, its support budget, and each class's shots.

    Args:
        class_sizes: The number of images in each chosen class.
        beta: The share of the classes' images that the budget allows, from 0 to 1.
        log_weights: How far each class's share of the budget departs from its share of the images.
        protocol: The limits.
    """
    queries = min(protocol.max_queries, int(class_sizes.min()) // 2)
    remaining = class_sizes - queries
    contributions = np.floor(beta * np.minimum(protocol.max_contribution, remaining)) + 1
    budget = min(_MAX_SUPPORT, int(contributions.sum()))
    weights = class_sizes * np.exp(log_weights)
    shares = np.floor(weights / weights.sum() * (budget - len(class_sizes))).astype(int)
    return queries, budget, np.minimum(shares + 1, remaining)


def query_counts(mix: str, per_class: int, available: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns each class's queries in an uneven mix, given the balanced number and the images that it has to spare."""
    ways = len(available)
    if mix == "dirichlet":
        return _apportion(ways * per_class, rng.dirichlet(np.full(ways, _CONCENTRATION)), available)
    if mix == "half":
        return np.where(rng.permutation(ways) < ways // 2, 0, per_class)
    is_present = rng.permutation(ways) < _FEW_CLASSES
    return rng.multivariate_hypergeometric(available * is_present, per_class * is_present.sum())


def _apportion(total: int, shares: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Splits `total` into whole numbers in proportion to `shares`, none above `most`, by the largest remainders."""
    is_full = np.zeros(len(shares), bool)
    quotas = total * shares
    while (quotas > most).any():
        is_full |= quotas > most
        left = total - most[is_full].sum()
        quotas = np.where(is_full, most, left * shares / (shares[~is_full].sum() or 1))
    counts = np.floor(quotas).astype(int)
    counts[np.argsort(counts - quotas, kind="stable")[: total - counts.sum()]] += 1
    return counts


def _groups(name: str, dataset: Dataset, protocol: Protocol) -> list[Sequence[int]]:
    """Returns the sets of classes that an episode is drawn from: each group, or else the whole dataset."""
    pools = {f"Dataset {name}": range(len(dataset.class_sizes))}
    if dataset.groups and protocol.within_groups:
        pools = {f"Group {group} of dataset {name}": span for group, span in dataset.groups.items()}
    for pool, span in pools.items():
        if len(span) < protocol.min_ways:
            raise InputError(
                f"{pool} has {len(span)} classes, and protocol {protocol.name} needs {protocol.min_ways}; "
                "add classes, or choose a flat protocol with fewer ways, such as 2way1shot."
            )
    return list(pools.values())


def _eligible_nodes(name: str, dataset: Dataset, protocol: Protocol) -> list[Sequence[int]]:
    """Returns the sets of classes that an episode is drawn from: the leaves of each graph node of a usable size."""
    pools = [leaves for leaves in dataset.nodes.values() if protocol.min_ways <= len(leaves) <= _MAX_NODE_LEAVES]
    if not pools:
        raise InputError(
            f"No node of dataset {name} has from {protocol.min_ways} to {_MAX_NODE_LEAVES} classes under it, as "
            f"protocol {protocol.name} needs; choose a flat protocol, such as 2way1shot."
        )
    return pools
