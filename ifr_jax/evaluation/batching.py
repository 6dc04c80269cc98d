"""Episodes padded to a few shapes, and adapted together under `jit(vmap(...))` on all local devices."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from ifr_jax.core.method import Method
from ifr_jax.core.representations import Features
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sizes
from ifr_jax.features.execution import local_mesh, num_threads, on_cpu, over_devices, spread

_SUPPORT_BUCKETS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448)
_HOST_BUDGET_BYTES = 2**30
_MAX_BATCH_SIZE = 64


def bucket(sizes: Sizes, largest: Sizes) -> Sizes:
    """Returns the shape that an episode is padded to, given the largest that its sampler can draw.

    Only the support's size makes buckets, because every step pays for it; queries are seen once. The shape
    does not depend on which other episodes run.
    """
    num_support = min(size for size in (*_SUPPORT_BUCKETS, largest.num_support) if size >= sizes.num_support)
    num_classes = min(largest.num_classes, num_support)
    return Sizes(num_classes, num_support, largest.num_query // largest.num_classes * num_classes)


class Inputs(NamedTuple):
    """What a method receives of one episode. `seed` is the two 32-bit words of `fit`'s key."""

    support: Support
    query: Features
    seed: Any

    def padded(self, sizes: Sizes) -> "Inputs":
        """Appends zeros, and masks those in the support."""
        support, size = self.support, sizes.num_support
        features, labels, mask = _pad((support.features, support.labels, np.ones(len(support.labels), bool)), size)
        support = Support(features, labels, sizes.num_classes, _pad(support.views, size, axis=1), mask)
        return Inputs(support, _pad(self.query, sizes.num_query), self.seed)


class Program:
    """One method, compiled for batches of one bucket.

    Attributes:
        batch_size: The most episodes in one call, over all devices.
        threads: How many calls fit in memory at once.
    """

    def __init__(self, method: Method, example: Inputs, num_episodes: int, batch_size: int | None = None) -> None:
        """Compiles for padded inputs shaped like the example. Memory decides a device's `batch_size` by default."""
        self._method, mesh = method, local_mesh()

        @functools.cache
        def compiled(size: int) -> jax.stages.Compiled:
            batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((mesh.size * size, *x.shape), x.dtype), example)
            return evaluation_step(mesh).lower(method, batch).compile()

        if batch_size is None:
            # A CPU is quickest with one episode to a thread, whose optimiser state then stays in the cache.
            fitting = _budget_bytes() // num_threads() // _bytes_needed(compiled(1))
            batch_size = 1 if on_cpu() else min(max(1, fitting), _MAX_BATCH_SIZE)
        num_calls = math.ceil(num_episodes / (mesh.size * batch_size))
        batch_size = math.ceil(num_episodes / (mesh.size * num_calls))
        self.batch_size, self._compiled = mesh.size * batch_size, compiled(batch_size)
        self.threads = min(max(1, _budget_bytes() // _bytes_needed(self._compiled)), num_threads())

    def __call__(self, episodes: Sequence[Inputs]) -> np.ndarray:
        """Returns the logits [episodes, Q, K] of up to `batch_size` padded episodes."""
        filled = [*episodes, *[episodes[0]] * (self.batch_size - len(episodes))]
        return self.run(spread(jax.tree.map(lambda *leaves: np.stack(leaves), *filled), local_mesh()))[: len(episodes)]

    def run(self, batch: Inputs) -> np.ndarray:
        """Adapts to a whole batch that is on the devices, and waits for its logits."""
        return np.asarray(self._compiled(self._method, batch))


@functools.cache
def evaluation_step(mesh: Mesh | AbstractMesh) -> jax.stages.Wrapped:
    """Returns the function from a method and stacked episodes to their queries' logits."""
    return over_devices(_batch_logits, mesh)


def _batch_logits(method: Method, batch: Inputs) -> jax.Array:
    def logits(inputs: Inputs) -> jax.Array:
        key = jax.random.wrap_key_data(inputs.seed, impl="threefry2x32")
        return method.predict(method.fit(inputs.support, key), inputs.query)

    if len(batch.seed) == 1:  # On a CPU, an axis of length one adds about half to the inner loop's time.
        return logits(jax.tree.map(lambda x: x[0], batch))[None]
    return jax.vmap(logits)(batch)


def _pad(tree: Any, size: int, axis: int = 0) -> Any:
    return jax.tree.map(lambda x: np.pad(x, [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)]), tree)


def _budget_bytes() -> int:
    """Returns the memory that a device's episodes in flight may take together: half of an accelerator's."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics["bytes_limit"] // 2 if "bytes_limit" in statistics else _HOST_BUDGET_BYTES


def _bytes_needed(compiled: jax.stages.Compiled) -> int:
    usage = compiled.memory_analysis()
    if usage is None:  # The backend does not say, so run one episode at a time.
        return _budget_bytes()
    return usage.argument_size_in_bytes + usage.temp_size_in_bytes + usage.output_size_in_bytes
