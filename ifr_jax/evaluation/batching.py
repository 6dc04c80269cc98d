"""Episodes padded to a few shapes, and adapted together under `jit(vmap(...))` on all local devices."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from ifr_jax.core.method import Method, fit_with_pool
from ifr_jax.core.queries import Queries
from ifr_jax.core.readouts import num_images
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sizes
from ifr_jax.runtime.blocks import at_fixed_size
from ifr_jax.runtime.devices import budget_bytes, bytes_needed, local_mesh, over_devices, spread
from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.threads import num_threads

_SUPPORT_BUCKETS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448)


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
    query_mask: Any = None

    def pad_to(self, sizes: Sizes) -> "Inputs":
        """Appends zeros, and masks them."""
        support, size = self.support, sizes.num_support
        features, labels, mask = _pad((support.features, support.labels, np.ones(len(support.labels), bool)), size)
        support = Support(features, labels, sizes.num_classes, _pad(support.views, size, axis=1), mask)
        query, query_mask = _pad((self.query, np.ones(num_images(self.query), bool)), sizes.num_query)
        return Inputs(support, query, self.seed, query_mask)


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
            fitting = budget_bytes() // num_threads() // bytes_needed(compiled(1))
            batch_size = min(max(1, fitting), device_policy().episodes_per_batch)
        num_calls = math.ceil(num_episodes / (mesh.size * batch_size))
        batch_size = math.ceil(num_episodes / (mesh.size * num_calls))
        self.batch_size, self._compiled = mesh.size * batch_size, compiled(batch_size)
        self.threads = min(max(1, budget_bytes() // bytes_needed(self._compiled)), num_threads())

    def __call__(self, episodes: Sequence[Inputs]) -> np.ndarray:
        """Returns the logits [episodes, Q, K] of up to `batch_size` padded episodes."""
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *episodes)
        return at_fixed_size(lambda batch: self.run(spread(batch, local_mesh())), stacked, self.batch_size)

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
        state = fit_with_pool(method, inputs.support, key, Queries(inputs.query, inputs.query_mask))
        return method.predict(state, inputs.query)

    if len(batch.seed) == 1:  # On a CPU, an axis of length one adds about half to the inner loop's time.
        return logits(jax.tree.map(lambda x: x[0], batch))[None]
    return jax.vmap(logits)(batch)


def _pad(tree: Any, size: int, axis: int = 0) -> Any:
    def pad(array: np.ndarray) -> np.ndarray:
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, size - array.shape[axis])
        return np.pad(array, widths)

    return jax.tree.map(pad, tree)
