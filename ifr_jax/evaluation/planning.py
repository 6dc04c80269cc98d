"""Finds what each method will run on each episode, embeds what that needs, and groups the work by program.

A dataset's features on the device, as one matrix with a row for each image.
"""

import collections
import functools
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from ifr_jax.core.method import Method, Needs, can_specialize
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, Features
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sizes
from ifr_jax.evaluation.config import Variant
from ifr_jax.evaluation.features import Supply
from ifr_jax.evaluation.schedule import Schedule, Slab, slabs
from ifr_jax.features.cache import Column, Request, requests_for
from ifr_jax.features.embedder import STORED_TYPE, Layout, views_of
from ifr_jax.fields import is_leaf, setting_fields, settings_of
from ifr_jax.runtime.devices import Budget, aligned_zeros, chunks, device_policy, local_mesh, replicate

NO_ROW = np.iinfo(np.int32).max
"""The index of padding, which reads as zeros."""

Rows: TypeAlias = Int[Array | np.ndarray, " N"]

_MAX_PIECE_ROWS, _MAX_PIECE_BYTES = 2**11, 2**26
_COPIES_OF_A_PIECE = 4  # As it is read, joined, laid out and sent.


class Table(struct.PyTreeNode):
    """Each row holds an image's packed features, then the maps of its views, and then its `Supply.name_rows`.

    Attributes:
        matrix: In a table from `planned`, only its shape.
    """

    matrix: Any
    layout: Layout = struct.field(pytree_node=False)
    view_layout: Layout = struct.field(pytree_node=False)
    num_views: int = struct.field(pytree_node=False)
    name_width: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def planned(cls, needs: Needs, supply: Supply, schedule: Schedule, budget: Budget) -> "Table":
        """Chooses the number of rows, in a way that does not depend on which episodes remain."""
        layout, view_layout = supply.layout(needs.representation), supply.layout(MAPS)
        width = layout.width + needs.num_views * view_layout.width + 2 * supply.name_width
        in_one_episode = schedule.largest.num_support + schedule.largest.num_query
        in_use, choices = min(supply.num_images, len(schedule) * in_one_episode), device_policy().table_rows
        wanted = min((size for size in choices if size >= in_use), default=max(choices))
        allowed = budget.table // (width * STORED_TYPE.itemsize)
        num_rows = max(min(wanted, allowed), min(in_one_episode, allowed) if budget.is_strict else in_one_episode)
        shape = jax.ShapeDtypeStruct((max(1, num_rows), width), jnp.float32)
        return cls(shape, layout, view_layout, needs.num_views, supply.name_width)

    @property
    def row_bytes(self) -> int:
        return self.matrix.shape[1] * STORED_TYPE.itemsize

    def filled(self, slab: Slab, needs: Needs, seed: int, supply: Supply, budget: Budget) -> "Table":
        """Returns the table with a slab's images, on every local device. The host reads one piece at a time."""
        mesh, (num_rows, width) = local_mesh(), self.matrix.shape
        piece_bytes = min(_MAX_PIECE_BYTES, budget.host // _COPIES_OF_A_PIECE, budget.calls)
        size = min(max(1, piece_bytes // self.row_bytes), _MAX_PIECE_ROWS, num_rows)
        starts = range(0, len(slab.images), size)

        def write_piece(piece: np.ndarray, start: int) -> np.ndarray:
            images, is_support = slab.images[start : start + size], slab.is_support[start : start + size]
            plain, viewed, named = np.split(piece[: len(images)], [self.layout.width, self._names_start], axis=1)
            plain[:], named[:] = supply.rows(images, Column(needs.representation)), supply.name_rows(images)
            for number, view in enumerate(views_of(needs, seed)):
                columns = slice(number * self.view_layout.width, (number + 1) * self.view_layout.width)
                viewed[is_support, columns] = supply.rows(images[is_support], Column(MAPS, view))
            return piece

        if mesh.size == 1 and device_policy().shares_host_memory:
            on_host = aligned_zeros(num_rows, width)
            for start in starts:
                write_piece(on_host[start:], start)
            return self.replace(matrix=replicate(on_host, mesh))

        matrix = _zeros(num_rows, width, NamedSharding(mesh, PartitionSpec()))()
        for start in starts:
            piece = write_piece(np.zeros((size, width), np.float32), start)
            matrix = _with_rows(matrix.block_until_ready(), *replicate((piece, np.int32(start)), mesh))
        return self.replace(matrix=matrix)

    def features(self, rows: Rows) -> Features:
        return self.layout.unpack(self._gather(rows, 0, self.layout.width))

    def views(self, rows: Rows) -> Float[Array, "V N H W C"] | None:
        if self.num_views == 0:
            return None
        packed = self._gather(rows, self.layout.width, self._names_start)
        return self.view_layout.unpack(packed.reshape(len(rows), self.num_views, -1)).swapaxes(0, 1)

    def embeddings(self, rows: Rows) -> Float[Array, "N E"]:
        return self._gather(rows, self._names_start, self._names_start + self.name_width)

    def name_vectors(self, rows: Rows) -> Float[Array, "N E"]:
        """These give away the images' classes, so they are for a support alone."""
        return self._gather(rows, self._names_start + self.name_width, self.matrix.shape[1])

    @property
    def _names_start(self) -> int:
        return self.matrix.shape[1] - 2 * self.name_width

    def _gather(self, rows: Rows, start: int, stop: int) -> Float[Array, "N D"]:
        return self.matrix.at[rows].get(mode="fill", fill_value=0)[:, start:stop]


@functools.cache
def _zeros(num_rows: int, width: int, sharding: NamedSharding) -> jax.stages.Wrapped:
    return jax.jit(lambda: jnp.zeros((num_rows, width), jnp.float32), out_shardings=sharding)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(matrix: Float[Array, "R D"], piece: Float[Array, "N D"], start: Int[Array, ""]) -> Float[Array, "R D"]:
    rows = start + jnp.arange(len(piece))
    return matrix.at[rows].set(piece, mode="drop", indices_are_sorted=True, unique_indices=True)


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
        settings = settings_of(method)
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
