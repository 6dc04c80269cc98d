"""Finds what each method will run on each episode, embeds what that needs, and groups the work by program."""

import collections
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.core.method import Method, Needs, can_specialize, hyperparameters
from ifr_jax.core.readouts import IMAGES, MAPS, MOMENTS
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sizes
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.slabs import slabs
from ifr_jax.evaluation.supply import Supply
from ifr_jax.evaluation.variants import Variant
from ifr_jax.features.columns import Column, Request, requests_for
from ifr_jax.features.layout import STORED_TYPE
from ifr_jax.fields import is_leaf, setting_fields
from ifr_jax.runtime.threads import chunks

_COPIES_OF_MOMENTS = 3  # The last slab's, and the next one's as it is read and joined.
_MAX_STACKED = 16  # Of methods that read neither maps nor images. One of those fills a device alone.


class Group(NamedTuple):
    """Work for one compiled program: by episode, the variants that come down to each of these methods in this bucket.

    Attributes:
        name: The same for groups whose methods compile to the same program, and on every host.
        methods: They differ only in their leaves, and run together under `vmap`.
    """

    name: str
    methods: tuple[Method, ...]
    bucket: Sizes
    variants: dict[int, list[list[Variant]]]

    @property
    def first_variant(self) -> Variant:
        return next(iter(self.variants.values()))[0][0]

    @property
    def needs(self) -> Needs:
        return self.methods[0].needs

    @property
    def table_needs(self) -> Needs:
        """The same for groups that can share a table."""
        needs = self.needs
        return needs._replace(unlabelled=False) if needs.num_views else Needs(needs.representation)


class _Key(NamedTuple):
    """What decides a method's compiled program, and its settings. Both are equal for methods that compute the same."""

    structure: Hashable
    settings: tuple[bytes, ...]

    @classmethod
    def of(cls, method: Method) -> "_Key":
        settings = hyperparameters(method)
        static = [settings[field.name] for field in setting_fields(method) if not is_leaf(field)]
        leaves, form = jax.tree.flatten(settings)
        types = repr([jax.typeof(leaf) for leaf in jax.tree.leaves(method)])
        return cls((type(method), form, tuple(static), types), tuple(np.asarray(leaf).tobytes() for leaf in leaves))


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
    unforeseen = [group for group in groups if group.needs not in likely]
    requests = (request for g in unforeseen for request in _requests([g.needs], g.variants, schedule))
    supply.provide(requests)
    return groups


def _groups(
    supports: Iterable[tuple[int, Support | None]],
    pending: Mapping[int, Sequence[Variant]],
    methods: Mapping[Variant, Method],
    schedule: Schedule,
) -> list[Group]:
    keys = {variant: _Key.of(method) for variant, method in methods.items()}
    names: dict[Hashable, str] = {}
    groups: dict[tuple[tuple[_Key, ...], Sizes], Group] = {}
    for number, support in supports:
        distinct: dict[_Key, Method] = {}
        variants = collections.defaultdict(list)
        for variant in pending[number]:
            method, key = methods[variant], keys[variant]
            if support is not None and can_specialize(method):
                method = method.specialize(support)
                key = _Key.of(method)
            distinct[key] = method
            variants[key].append(variant)
        for stack in _stacks(distinct):
            if (program := (stack[0].structure, len(stack))) not in names:
                names[program] = _name(program, taken=names.values())
            own = tuple(distinct[key] for key in stack)
            bucket = schedule.bucket(schedule[number], own[0].needs)
            group = groups.setdefault((stack, bucket), Group(names[program], own, bucket, {}))
            group.variants[number] = [variants[key] for key in stack]
    return list(groups.values())


def _stacks(methods: Mapping[_Key, Method]) -> Iterator[tuple[_Key, ...]]:
    """Yields the keys of the methods that run together."""
    alike = collections.defaultdict(list)
    for key in methods:
        alike[key.structure].append(key)
    for keys in alike.values():
        is_costly = methods[keys[0]].needs.representation in (MAPS, IMAGES)
        yield from map(tuple, chunks(keys, 1 if is_costly else _MAX_STACKED))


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


def _name(key: Hashable, taken: Iterable[str]) -> str:
    """Two of a user's classes can print alike, so a name that is taken gets a count."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    return f"{name} {sum(other.startswith(name) for other in taken)}"
