"""A dataset's features on the device, as one matrix with a row for each image."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from ifr_jax.core.method import Needs
from ifr_jax.core.readouts import MAPS
from ifr_jax.core.shapes import Features
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.evaluation.slabs import Slab
from ifr_jax.evaluation.supply import Supply
from ifr_jax.features.columns import Column
from ifr_jax.features.layout import STORED_TYPE, Layout
from ifr_jax.features.views import views_of
from ifr_jax.runtime.devices import aligned_zeros, local_mesh, replicate
from ifr_jax.runtime.memory import Budget
from ifr_jax.runtime.policy import device_policy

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
