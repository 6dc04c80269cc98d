"""Finds what each method will run on each episode, embeds what that needs, and groups the work by program."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ifr_jax.core.method import Method, Needs, can_specialize, hyperparameters
from ifr_jax.core.readouts import MOMENTS
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Episode, Sizes
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.variants import Variant
from ifr_jax.features.store import FeatureStore, Request, requests_for


class Group(NamedTuple):
    """Work for one compiled program: by episode, the variants that come down to this method in this bucket."""

    method: Method
    bucket: Sizes
    variants: dict[int, list[Variant]]


def plan_groups(
    pending: Mapping[int, Sequence[Variant]], methods: Mapping[Variant, Method], schedule: Schedule, store: FeatureStore
) -> list[Group]:
    """Returns the groups for the variants that each episode lacks, and leaves all that they read in the store.

    What a method that specialises needs is known only once it has seen a support's moments. So that images pass
    through the backbone once, the first episode serves as a forecast for all; only an episode that turns out to need
    more is embedded a second time.
    """
    any_specialises = any(map(can_specialize, methods.values()))
    likely = _plain_needs(methods.values())
    if any_specialises:
        first = schedule[min(pending)]
        possible = likely | {Needs(MOMENTS)}
        store.embed(Request(needs.representation, first.support) for needs in possible)
        support = _moments(first, store)
        likely = _plain_needs(method.specialize(support) for method in methods.values()) | {Needs(MOMENTS)}
    store.embed(_requests(likely, pending, schedule))

    keys = {variant: _program_key(method) for variant, method in methods.items()}
    groups: dict[tuple[Hashable, Sizes], Group] = {}
    for number, variants in pending.items():
        episode = schedule[number]
        bucket = schedule.bucket(episode)
        if any_specialises:
            support = _moments(episode, store)
        for variant in variants:
            method, key = methods[variant], keys[variant]
            if can_specialize(method):
                method = method.specialize(support)
                key = _program_key(method)
            group = groups.setdefault((key, bucket), Group(method, bucket, {}))
            group.variants.setdefault(number, []).append(variant)

    unforeseen = [g for g in groups.values() if g.method.needs.num_views or not _plain_needs([g.method]) <= likely]
    store.embed(request for g in unforeseen for request in _requests([g.method.needs], g.variants, schedule))
    return list(groups.values())


def _plain_needs(methods: Iterable[Method]) -> set[Needs]:
    """Returns what the methods read of images that are not augmented."""
    return {Needs(method.needs.representation) for method in methods}


def _requests(all_needs: Iterable[Needs], numbers: Iterable[int], schedule: Schedule) -> Iterator[Request]:
    for number in numbers:
        episode, (seed, _) = schedule[number], schedule.origin(number)
        for needs in all_needs:
            yield from requests_for(needs, seed, episode.support, episode.query)


def _moments(episode: Episode, store: FeatureStore) -> Support:
    return store.read_support(episode.support, episode.support_labels, Needs(MOMENTS))


def _program_key(method: Method) -> Hashable:
    """Returns a value that is the same for methods that compute the same."""
    leaves, structure = jax.tree.flatten(hyperparameters(method))
    return type(method), structure, *(np.asarray(leaf).tobytes() for leaf in leaves)
