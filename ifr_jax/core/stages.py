"""Summaries of an image from several depths of a backbone, and the ways of pooling that make them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class Stages(struct.PyTreeNode):
    """Groups of features, each [N, D] with its own D. Those from the last stage come first.

    Attributes:
        family: Says which groups these are. Saved classifiers rely on that, so other groups need a new name.
    """

    groups: tuple[jax.Array, ...]
    family: str = struct.field(pytree_node=False)

    @classmethod
    def of_output(cls, output: jax.Array) -> "Stages":
        """Summarises the maps [N, H, W, C] or vectors [N, C] of a backbone whose blocks are not known."""
        maps = output[:, None, None] if output.ndim == 2 else output
        return cls((centre(maps), mean(maps), grid(maps, 3)), "output")

    @classmethod
    def of_blocks(cls, blocks: list[jax.Array]) -> "Stages":
        """Summarises the maps of a network with four stages, given two blocks of each."""
        _, b2, _, b4, b5, b6, b7, b8 = blocks
        deviation = jnp.sqrt(b6.var(axis=(1, 2)) + 1e-12)
        pooled = (*map(centre, (b8, b7, b6, b5)), *map(mean, (b8, b7, b6, b2)), deviation)
        return cls((*pooled, grid(b7, 2), grid(b6, 4), grid(b4, 4)), "four stages")

    @classmethod
    def of_tokens(cls, quarters: list[jax.Array]) -> "Stages":
        """Summarises a ViT's normalised tokens [N, 1 + P, C] after each quarter of its blocks."""
        count, length, channels = quarters[0].shape
        q1, q2, q3, q4 = (x[:, 1:].reshape(count, round((length - 1) ** 0.5), -1, channels) for x in quarters)
        pooled = (quarters[3][:, 0], centre(q4), quarters[2][:, 0], centre(q3), centre(q2), mean(q2), mean(q1))
        return cls((*pooled, grid(q3, 3), grid(q2, 4), grid(q1, 3)), "tokens")


def mean(maps: jax.Array) -> jax.Array:
    """Averages over positions."""
    return maps.mean(axis=(1, 2))


def centre(maps: jax.Array) -> jax.Array:
    """Averages under a window that falls to zero at the edges, since the subject is seldom there."""
    rows, columns = (np.sin(np.pi * (np.arange(n) + 0.5) / n)[None] for n in maps.shape[1:3])
    return _pooled(maps, rows, columns)


def grid(maps: jax.Array, side: int) -> jax.Array:
    """Averages around each cell of a grid. The windows overlap, so a small shift changes little."""

    def triangles(n: int) -> np.ndarray:
        distances = np.arange(n) + 0.5 - (np.arange(side)[:, None] + 0.5) * n / side
        return np.maximum(0, 1 - np.abs(distances) / max(1, n / side))

    return _pooled(maps, *map(triangles, maps.shape[1:3]))


def _pooled(maps: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
    windows = np.kron(rows, columns)
    windows /= windows.sum(axis=1, keepdims=True)
    return jax.lax.collapse(jnp.asarray(windows, maps.dtype) @ jax.lax.collapse(maps, 1, 3), 1, 3)
