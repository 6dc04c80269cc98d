"""Episodes as rows of a table: gathered, adapted and scored under `jit(vmap(...))` on all local devices."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import PRNGKeyArray

from ifr_jax.core.method import Method, fit_with_pool
from ifr_jax.core.name_scores import NameScores
from ifr_jax.core.queries import Queries
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Episode, Sizes
from ifr_jax.evaluation.table import NO_ROW, Rows, Table
from ifr_jax.runtime.devices import local_mesh, over_devices, replicate, spread
from ifr_jax.runtime.memory import working_bytes
from ifr_jax.runtime.precision import PRECISION

_KEY_WORDS = 2


class Batch(struct.PyTreeNode):
    """Padded episodes, or under `vmap` one of them. They are one array, because each costs the host a transfer.

    Attributes:
        packed: For each episode, the fields of an `Episode` and then the two words of `fit`'s key, end to end. An
            image is a row of the table. Padding has `NO_ROW`, and the label 0.
    """

    packed: Any
    bucket: Sizes = struct.field(pytree_node=False)

    @classmethod
    def of(cls, episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]], bucket: Sizes, size: int) -> "Batch":
        """Pads episodes. A short batch is filled with repeats."""
        lengths = _lengths(bucket)
        starts = [0, *itertools.accumulate(lengths[:-1])]
        blank = np.repeat(np.array([NO_ROW, 0, NO_ROW, 0, 0], np.uint32), lengths)
        packed = np.tile(blank, (size, 1))
        for row, (episode, seed) in zip(packed, itertools.cycle(zip(episodes, seeds, strict=True)), strict=False):
            for start, values in zip(starts, [*episode, np.array(seed)], strict=True):
                row[start : start + len(values)] = values
        return cls(packed, bucket)

    def unpack(self) -> tuple[Episode, PRNGKeyArray]:
        """Returns the one episode, and its key."""
        *fields, seed = jnp.split(self.packed, np.cumsum(_lengths(self.bucket)[:-1]))
        episode = Episode._make(field.astype(jnp.int32) for field in fields)
        return episode, jax.random.wrap_key_data(seed, impl="threefry2x32")


def _lengths(bucket: Sizes) -> list[int]:
    return [bucket.num_support, bucket.num_support, bucket.num_query, bucket.num_query, _KEY_WORDS]


class Scores(NamedTuple):
    """For each episode and method: the queries that were right, whether all logits were finite, and the labels."""

    num_correct: Any
    is_finite: Any
    predicted: Any


class Program:
    """Methods that differ only in their leaves, compiled together for one shape of table and for one bucket.

    Attributes:
        batch_size: The episodes in one call, over all devices.
        working_bytes: What a call takes on each device, besides the table and the method.
    """

    def __init__(
        self, methods: tuple[Method, ...], table: Table, bucket: Sizes, per_device: int, precision: str
    ) -> None:
        self._mesh, self._bucket = local_mesh(), bucket
        self._methods, self.batch_size = methods, self._mesh.size * per_device
        example = jax.eval_shape(lambda: Batch.of([], [], bucket, self.batch_size))
        self._compiled = evaluation_step(self._mesh, precision).lower((methods, table), example).compile()
        self.working_bytes = working_bytes(self._compiled)

    def with_methods(self, methods: tuple[Method, ...]) -> "Program":
        """Returns the same compiled program, for other values of the leaves."""
        other = copy.copy(self)
        other._methods = methods
        vars(other).pop("_methods_on_devices", None)
        return other

    def __call__(self, table: Table, episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]]) -> Scores:
        """Scores up to `batch_size` episodes whose images are rows of the table."""
        batch = spread(Batch.of(episodes, seeds, self._bucket, self.batch_size), self._mesh)
        return Scores(*(values[: len(episodes)] for values in self.run(table, batch)))

    def run(self, table: Table, batch: Batch) -> Scores:
        """Adapts to a whole batch that is on the devices, and waits for its scores."""
        return Scores(*map(np.asarray, self._compiled((self._methods_on_devices, table), batch)))

    @functools.cached_property
    def _methods_on_devices(self) -> tuple[Method, ...]:
        return replicate(self._methods, self._mesh)


@functools.cache
def evaluation_step(mesh: Mesh | AbstractMesh, precision: str = PRECISION) -> jax.stages.Wrapped:
    """Returns the function from ((methods, table), batch) to `Scores`."""
    return over_devices(_batch_scores, mesh, precision)


def _batch_scores(shared: tuple[tuple[Method, ...], Table], batch: Batch) -> Scores:
    methods, table = shared

    def of_episode(one: Batch) -> Scores:
        if len(methods) == 1:
            return _with_first_axis(_scores(methods[0], table, one))
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *methods)
        return jax.vmap(lambda method: _scores(method, table, one))(stacked)

    if len(batch.packed) == 1:  # On a CPU, an axis of length one adds about half to the inner loop's time.
        return _with_first_axis(of_episode(jax.tree.map(lambda x: x[0], batch)))
    return jax.vmap(of_episode)(batch)


def _with_first_axis(scores: Scores) -> Scores:
    return jax.tree.map(lambda x: x[None], scores)


def _fit_names(table: Table, rows: Rows, support: Support, own_logits: jax.Array) -> NameScores:
    vectors = table.name_vectors(rows)[support.members.argmax(axis=1)]
    return NameScores.fit(vectors, support.replace(features=table.embeddings(rows)), own_logits)


def _scores(method: Method, table: Table, one: Batch) -> Scores:
    episode, key = one.unpack()
    is_support, is_query = episode.support != NO_ROW, episode.query != NO_ROW
    features, views, query = (
        table.features(episode.support),
        table.views(episode.support),
        table.features(episode.query),
    )
    support = Support(features, episode.support_labels, one.bucket.num_classes, views, is_support)

    state = fit_with_pool(method, support, key, Queries(query, is_query))
    logits = method.predict(state, query)
    if table.name_width:
        names = _fit_names(table, episode.support, support, method.predict(state, features))
        logits += names(table.embeddings(episode.query))

    is_class = support.members.any(axis=1)
    predicted = jnp.where(is_class, logits, -jnp.inf).argmax(axis=1)
    num_correct = jnp.sum(predicted == episode.query_labels, where=is_query)
    return Scores(num_correct, jnp.isfinite(logits).all(where=is_query[:, None] & is_class), predicted)
