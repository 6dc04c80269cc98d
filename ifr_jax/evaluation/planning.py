"""Finds what each method will run on each episode, embeds what that needs, and groups the work by program."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.core.method import Method, Needs, can_specialize, hyperparameters
from ifr_jax.core.readouts import MOMENTS
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sizes
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.slabs import slabs
from ifr_jax.evaluation.supply import Supply
from ifr_jax.evaluation.variants import Variant
from ifr_jax.features.columns import Column, Request, requests_for
from ifr_jax.features.layout import STORED_TYPE

_COPIES_OF_MOMENTS = 3  # The last slab's, and the next one's as it is read and joined.


class Group(NamedTuple):
    """Work for one compiled program: by episode, the variants that come down to this method in this bucket.

    Attributes:
        name: Tells the method from the run's others, and is the same on every host.
    """

    name: str
    method: Method
    bucket: Sizes
    variants: dict[int, list[Variant]]

    @property
    def first_variant(self) -> Variant:
        return next(iter(self.variants.values()))[0]

    @property
    def table_needs(self) -> Needs:
        """The same for groups that can share a table."""
        needs = self.method.needs
        return needs._replace(unlabelled=False) if needs.num_views else Needs(needs.representation)


def plan_groups(
    pending: Mapping[int, Sequence[Variant]],
    methods: Mapping[Variant, Method],
    schedule: Schedule,
    supply: Supply,
    host_bytes: int,
) -> list[Group]:
    """Returns the groups for the variants that each episode lacks, and leaves all that they read in the supply.

    What a method that specialises needs is known only once it has seen a support's moments. So that images pass
    through the backbone once, the first episode serves as a forecast for all; only an episode that turns out to need
    more is embedded a second time. Every process must call this, even with nothing pending.
    """
    likely = {method.needs for method in methods.values()}
    supports: Iterable[tuple[int, Support | None]] = ((number, None) for number in pending)
    if any(map(can_specialize, methods.values())):
        first = list(pending)[:1]
        possible = {MOMENTS, *(needs.representation for needs in likely)}
        supply.provide(Request(one, schedule[n].support) for n in first for one in possible)
        for _, support in _moments(first, schedule, supply, host_bytes):
            likely = {Needs(MOMENTS), *(method.specialize(support).needs for method in methods.values())}
        supports = _moments(pending, schedule, supply, host_bytes)
    supply.provide(_requests(likely, pending, schedule))

    groups = _groups(supports, pending, methods, schedule)
    unforeseen = [group for group in groups if group.method.needs not in likely]
    requests = (request for g in unforeseen for request in _requests([g.method.needs], g.variants, schedule))
    supply.provide(requests)
    return groups


def _groups(
    supports: Iterable[tuple[int, Support | None]],
    pending: Mapping[int, Sequence[Variant]],
    methods: Mapping[Variant, Method],
    schedule: Schedule,
) -> list[Group]:
    keys = {variant: _program_key(method) for variant, method in methods.items()}
    names: dict[Hashable, str] = {}
    groups: dict[tuple[Hashable, Sizes], Group] = {}
    for number, support in supports:
        for variant in pending[number]:
            method, key = methods[variant], keys[variant]
            if support is not None and can_specialize(method):
                method = method.specialize(support)
                key = _program_key(method)
            if key not in names:
                names[key] = _name(key, taken=names.values())
            bucket = schedule.bucket(schedule[number], method.needs)
            group = groups.setdefault((key, bucket), Group(names[key], method, bucket, {}))
            group.variants.setdefault(number, []).append(variant)
    return list(groups.values())


def _requests(all_needs: Iterable[Needs], numbers: Iterable[int], schedule: Schedule) -> Iterator[Request]:
    for number in numbers:
        episode, (seed, _) = schedule[number], schedule.origin(number)
        for needs in all_needs:
            yield from requests_for(needs, seed, episode.support, episode.query)


def _moments(
    numbers: Iterable[int], schedule: Schedule, supply: Supply, host_bytes: int
) -> Iterator[tuple[int, Support]]:
    """Yields each episode's number, and the moments of its support."""
    layout = supply.layout(MOMENTS)
    max_images = host_bytes // (_COPIES_OF_MOMENTS * layout.width * STORED_TYPE.itemsize)
    for slab in slabs(numbers, schedule, supply.num_images, max_images):
        images = slab.images[slab.is_support]
        rows = supply.rows(images, Column(MOMENTS))
        for number in slab.numbers:
            episode = schedule[number]
            moments = layout.unpack(rows[np.searchsorted(images, episode.support)])
            yield number, Support(moments, episode.support_labels, episode.sizes.num_classes)


def _program_key(method: Method) -> Hashable:
    """Returns a value that is the same for methods that compute the same."""
    leaves, structure = jax.tree.flatten(hyperparameters(method))
    return type(method), structure, *(np.asarray(leaf).tobytes() for leaf in leaves)


def _name(key: Hashable, taken: Iterable[str]) -> str:
    """Two of a user's classes can print alike, so a name that is taken gets a count."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    return f"{name} {sum(other.startswith(name) for other in taken)}"
