"""What runs on the devices: a batch of padded episodes is gathered from a table of features, adapted to and scored."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import MAPS, POOLED, Features
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.dataset import Numbering
from ifr_jax.data.sampler import Episode, Sizes
from ifr_jax.evaluation.features import DatasetFeatures
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.features.cache import Column
from ifr_jax.features.embedder import STORED_TYPE, Layout, views_of
from ifr_jax.runtime.devices import (
    Budget,
    aligned_zeros,
    device_policy,
    local_mesh,
    over_devices,
    replicate,
    spread,
    working_bytes,
)
from ifr_jax.runtime.precision import PRECISION

Rows: TypeAlias = Int[Array | np.ndarray, " N"]

_NO_ROW = np.iinfo(np.int32).max  # The row of padding, which reads as zeros.
_KEY_WORDS = 2
_MAX_PIECE_ROWS, _MAX_PIECE_BYTES = 2**11, 2**26
_COPIES_OF_A_PIECE = 4  # As it is read, joined, laid out and sent.


class Scores(NamedTuple):
    """For each episode: how many queries were right, whether all logits were finite, and the predicted labels."""

    num_correct: Any
    is_finite: Any
    predicted: Any


def score_episode(method: Method, table: "Table", padded: "Batch") -> Scores:
    """Fits the method to one episode's support, and labels its queries."""
    episode, key = padded.unpack()
    is_support, is_query = episode.support != _NO_ROW, episode.query != _NO_ROW
    features, views = table.features(episode.support), table.views(episode.support)
    support = Support(features, episode.support_labels, padded.bucket.num_classes, views, is_support)
    query = table.features(episode.query)

    state = method.fit(support, key, unlabelled=Queries(query, is_query))
    logits = method.predict(state, query)
    if table.name_width:
        name_vectors = table.name_vectors(episode.support)[support.members.argmax(axis=1)]
        pooled_support = support.replace(features=table.pooled(episode.support))
        name_scores = NameScores.fit(name_vectors, pooled_support, method.predict(state, features))
        logits += name_scores(table.pooled(episode.query))

    is_class = support.members.any(axis=1)
    predicted = jnp.where(is_class, logits, -jnp.inf).argmax(axis=1)
    num_correct = jnp.sum(predicted == episode.query_labels, where=is_query)
    return Scores(num_correct, jnp.isfinite(logits).all(where=is_query[:, None] & is_class), predicted)


def _batch_scores(shared: tuple[Method, "Table"], batch: "Batch") -> Scores:
    score = functools.partial(score_episode, *shared)
    # On a CPU, a `vmap` adds about half to the inner loop's time, even over one episode.
    if len(batch.packed) > 1:
        return jax.lax.map(score, batch) if device_policy().uses_cpu_kernels else jax.vmap(score)(batch)
    return jax.tree.map(lambda x: x[None], score(jax.tree.map(lambda x: x[0], batch)))


@functools.cache
def evaluation_step(mesh: Mesh | AbstractMesh, precision: str = PRECISION) -> jax.stages.Wrapped:
    """Returns the function from ((method, table), batch) to `Scores`, in which each device takes part of the batch."""
    return over_devices(_batch_scores, mesh, precision)


class Program:
    """The evaluation step, compiled for one shape of table and of episode. It serves any values of a method's leaves.

    Attributes:
        batch_size: The episodes in one call, over all local devices.
        working_bytes: What a call takes on each device, besides the table and the method.
    """

    def __init__(self, method: Method, table: "Table", bucket: Sizes, per_device: int, precision: str) -> None:
        self._mesh, self._bucket = local_mesh(), bucket
        self.batch_size = self._mesh.size * per_device
        example = jax.eval_shape(lambda: Batch.of([], [], bucket, self.batch_size))
        self._compiled = evaluation_step(self._mesh, precision).lower((method, table), example).compile()
        self.working_bytes = working_bytes(self._compiled)

    def __call__(
        self, method: Method, table: "Table", episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]]
    ) -> Scores:
        """Scores up to `batch_size` episodes whose images are rows of the table. `seeds` are the keys for `fit`."""
        batch = spread(Batch.of(episodes, seeds, self._bucket, self.batch_size), self._mesh)
        return Scores(*(values[: len(episodes)] for values in self.run(method, table, batch)))

    def run(self, method: Method, table: "Table", batch: "Batch") -> Scores:
        """Scores a whole batch and waits for the result. All three arguments are on the devices."""
        return Scores(*map(np.asarray, self._compiled((method, table), batch)))


class Batch(struct.PyTreeNode):
    """Padded episodes, or under `vmap` one of them. They are one array, because each array costs a transfer.

    Attributes:
        packed: For each episode, the fields of an `Episode` and then the two words of `fit`'s key, end to end.
        bucket: The sizes that they are padded to.
    """

    packed: Any
    bucket: Sizes = struct.field(pytree_node=False)

    @classmethod
    def of(cls, episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]], bucket: Sizes, size: int) -> "Batch":
        """Pads episodes. A short batch is filled with repeats."""
        lengths = _field_lengths(bucket)
        starts = [0, *itertools.accumulate(lengths[:-1])]
        blank = np.repeat(np.array([_NO_ROW, 0, _NO_ROW, 0, 0], np.uint32), lengths)
        packed = np.tile(blank, (size, 1))
        for row, (episode, seed) in zip(packed, itertools.cycle(zip(episodes, seeds, strict=True)), strict=False):
            for start, values in zip(starts, [*episode, np.array(seed)], strict=True):
                row[start : start + len(values)] = values
        return cls(packed, bucket)

    def unpack(self) -> tuple[Episode, PRNGKeyArray]:
        """Returns the one episode, and its key."""
        *fields, seed = jnp.split(self.packed, np.cumsum(_field_lengths(self.bucket)[:-1]))
        episode = Episode._make(field.astype(jnp.int32) for field in fields)
        return episode, jax.random.wrap_key_data(seed, impl="threefry2x32")


def _field_lengths(bucket: Sizes) -> list[int]:
    return [bucket.num_support, bucket.num_support, bucket.num_query, bucket.num_query, _KEY_WORDS]


class Slab(NamedTuple):
    """Episodes whose images fit in one table: their numbers, those images in order, and which are in a support."""

    numbers: list[int]
    images: np.ndarray
    is_support: np.ndarray

    def as_rows(self, episode: Episode) -> Episode:
        """Returns one of the episodes with each image's place in the slab, which is its row in the table."""
        support, query = (np.searchsorted(self.images, images) for images in (episode.support, episode.query))
        return episode._replace(support=support, query=query)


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


class Table(struct.PyTreeNode):
    """A slab's features on the device, as one matrix with a row for each image.

    A row holds the image's packed features, and then the maps of any augmented views. In a run that reads the classes'
    names, it ends with the image's pooled vector and the text vector of its class, each `name_width` long.
    """

    matrix: Any
    layout: Layout = struct.field(pytree_node=False)
    view_layout: Layout = struct.field(pytree_node=False)
    num_views: int = struct.field(pytree_node=False)
    name_width: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def planned(
        cls, needs: Needs, features: DatasetFeatures, schedule: Schedule, budget: Budget, at_least: int = 0
    ) -> "Table":
        """Returns a table with only the shape of its matrix, which does not depend on which episodes remain.

        If memory allows, it has room for the dataset's images, and for `at_least` so many.
        """
        layout, view_layout = features.layout(needs.representation), features.layout(MAPS)
        name_width = 0 if features.name_vectors is None else features.name_vectors.shape[1]
        width = layout.width + needs.num_views * view_layout.width + 2 * name_width
        in_use, choices = max(at_least, schedule.most_images(features.dataset)), device_policy().table_rows
        in_one_episode = min(schedule.largest.num_support + schedule.largest.num_query, in_use)
        wanted = min((size for size in choices if size >= in_use), default=max(choices))
        allowed = budget.table // (width * STORED_TYPE.itemsize)
        num_rows = max(min(wanted, allowed), min(in_one_episode, allowed) if budget.is_strict else in_one_episode)
        shape = jax.ShapeDtypeStruct((max(1, num_rows), width), jnp.float32)
        return cls(shape, layout, view_layout, needs.num_views, name_width)

    @property
    def row_bytes(self) -> int:
        return self.matrix.shape[1] * STORED_TYPE.itemsize

    def filled(self, slab: Slab, needs: Needs, seed: int, features: DatasetFeatures, budget: Budget) -> "Table":
        """Returns the table with a slab's images, on every local device. The host reads one piece at a time."""
        mesh, (num_rows, width) = local_mesh(), self.matrix.shape
        piece_bytes = min(_MAX_PIECE_BYTES, budget.host // _COPIES_OF_A_PIECE, budget.calls)
        size = min(max(1, piece_bytes // self.row_bytes), _MAX_PIECE_ROWS, num_rows)
        starts = range(0, len(slab.images), size)

        def write_piece(piece: np.ndarray, start: int) -> np.ndarray:
            images, is_support = slab.images[start : start + size], slab.is_support[start : start + size]
            plain, viewed, named = np.split(piece[: len(images)], [self.layout.width, self._names_start], axis=1)
            plain[:] = features.rows(images, Column(needs.representation))
            for number, view in enumerate(views_of(needs, seed)):
                columns = slice(number * self.view_layout.width, (number + 1) * self.view_layout.width)
                viewed[is_support, columns] = features.rows(images[is_support], Column(MAPS, view))
            if features.name_vectors is not None:
                classes = [number for number, _ in map(Numbering(features.dataset.class_sizes.values()), images)]
                named[:] = np.hstack([features.rows(images, Column(POOLED)), features.name_vectors[classes]])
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

    def pooled(self, rows: Rows) -> Float[Array, "N E"]:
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
