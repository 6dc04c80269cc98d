"""Episodes as rows of a table: gathered, adapted and scored under `jit(vmap(...))` on all local devices."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import AbstractMesh, Mesh

from ifr_jax.core.method import Method, fit_with_pool
from ifr_jax.core.queries import Queries
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Episode, Sizes
from ifr_jax.evaluation.table import NO_ROW, Table
from ifr_jax.runtime.devices import local_mesh, over_devices, replicate, spread
from ifr_jax.runtime.memory import working_bytes
from ifr_jax.runtime.precision import PRECISION


class Batch(struct.PyTreeNode):
    """Padded episodes, or under `vmap` one of them.

    Attributes:
        support, query: The rows [E, N] and [E, Q] of their images, and `NO_ROW` for padding.
        support_labels, query_labels: Likewise, and 0 for padding.
        seed: The two 32-bit words [E, 2] of `fit`'s key.
    """

    support: Any
    support_labels: Any
    query: Any
    query_labels: Any
    seed: Any
    num_classes: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]], bucket: Sizes, size: int) -> "Batch":
        """Pads episodes whose images are rows. A short batch is filled with repeats."""

        def padded(arrays: Sequence[np.ndarray], length: int, fill: int) -> np.ndarray:
            result = np.full((len(arrays), length), fill, np.int32)
            for row, array in zip(result, arrays, strict=True):
                row[: len(array)] = array
            return np.resize(result, (size, length))

        return cls(
            support=padded([episode.support for episode in episodes], bucket.num_support, NO_ROW),
            support_labels=padded([episode.support_labels for episode in episodes], bucket.num_support, 0),
            query=padded([episode.query for episode in episodes], bucket.num_query, NO_ROW),
            query_labels=padded([episode.query_labels for episode in episodes], bucket.num_query, 0),
            seed=np.resize(np.array(seeds, np.uint32), (size, 2)),
            num_classes=bucket.num_classes,
        )


class Scores(NamedTuple):
    """For each episode, the queries that were right, and whether all its logits were finite."""

    num_correct: Any
    is_finite: Any


class Program:
    """One method, compiled for one shape of table and for batches of one bucket.

    Attributes:
        batch_size: The episodes in one call, over all devices.
        working_bytes: What a call takes on each device, besides the table and the method.
    """

    def __init__(self, method: Method, table: Table, bucket: Sizes, per_device: int, precision: str) -> None:
        self._mesh, self._bucket = local_mesh(), bucket
        self._method, self.batch_size = method, self._mesh.size * per_device
        example = jax.eval_shape(lambda: Batch.of([], [], bucket, self.batch_size))
        self._compiled = evaluation_step(self._mesh, precision).lower((method, table), example).compile()
        self.working_bytes = working_bytes(self._compiled)

    def __call__(self, table: Table, episodes: Sequence[Episode], seeds: Sequence[tuple[int, int]]) -> Scores:
        """Scores up to `batch_size` episodes whose images are rows of the table."""
        batch = spread(Batch.of(episodes, seeds, self._bucket, self.batch_size), self._mesh)
        return Scores(*(values[: len(episodes)] for values in self.run(table, batch)))

    def run(self, table: Table, batch: Batch) -> Scores:
        """Adapts to a whole batch that is on the devices, and waits for its scores."""
        return Scores(*map(np.asarray, self._compiled((self._method_on_devices, table), batch)))

    @functools.cached_property
    def _method_on_devices(self) -> Method:
        return replicate(self._method, self._mesh)


@functools.cache
def evaluation_step(mesh: Mesh | AbstractMesh, precision: str = PRECISION) -> jax.stages.Wrapped:
    """Returns the function from ((method, table), batch) to `Scores`."""
    return over_devices(_batch_scores, mesh, precision)


def _batch_scores(shared: tuple[Method, Table], batch: Batch) -> Scores:
    scores = functools.partial(_scores, *shared)
    if len(batch.seed) == 1:  # On a CPU, an axis of length one adds about half to the inner loop's time.
        return jax.tree.map(lambda x: x[None], scores(jax.tree.map(lambda x: x[0], batch)))
    return jax.vmap(scores)(batch)


def _scores(method: Method, table: Table, episode: Batch) -> Scores:
    is_support, is_query = episode.support != NO_ROW, episode.query != NO_ROW
    features, views, query = (
        table.features(episode.support),
        table.views(episode.support),
        table.features(episode.query),
    )
    support = Support(features, episode.support_labels, episode.num_classes, views, is_support)

    key = jax.random.wrap_key_data(episode.seed, impl="threefry2x32")
    state = fit_with_pool(method, support, key, Queries(query, is_query))
    logits = method.predict(state, query)

    is_class = support.members.any(axis=1)
    predicted = jnp.where(is_class, logits, -jnp.inf).argmax(axis=1)
    num_correct = jnp.sum(predicted == episode.query_labels, where=is_query)
    return Scores(num_correct, jnp.isfinite(logits).all(where=is_query[:, None] & is_class))
