"""The layers that ViT and Swin share, with their PyTorch names.

Tokens travel as the rows of one matrix, whichever image they belong to, so that every dense layer is one plain
matrix product.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

OnPatches = Callable[[jax.Array], jax.Array]
"""Changes the embedded patches [N, H, W, C] before the first block, as masked training does."""

_MIN_LARGE_IMAGE = 16_384  # Values.


def layer_norm(width: int, eps: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Returns PyTorch's LayerNorm. Flax's default, mean square less squared mean, cancels in float32."""
    return nnx.LayerNorm(width, epsilon=eps, use_fast_variance=False, rngs=rngs)


def to_windows(maps: jax.Array, size: int) -> jax.Array:
    """Cuts maps [N, H, W, C] into squares [N, H / size, W / size, size, size, C]."""
    n, height, width, channels = maps.shape
    return maps.reshape(n, height // size, size, width // size, size, channels).swapaxes(2, 3)


@jax.jit  # So that one trace serves every block of the same shape.
def run_block(block: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies a block to a batch. A CPU takes large images one at a time, so that activations stay in its cache."""
    if x[0].size < _MIN_LARGE_IMAGE:
        return block(x)
    return jax.lax.platform_dependent(x, cpu=lambda x: jax.lax.map(block, x[:, None])[:, 0], default=lambda x: block(x))


class PatchEmbedding(nnx.Module):
    """A convolution whose stride is its size, computed as the matrix product that it is."""

    def __init__(self, patch_size: int, width: int, rngs: nnx.Rngs) -> None:
        self.proj = nnx.Conv(3, width, (patch_size, patch_size), patch_size, padding="VALID", rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps images [N, size, size, 3] to maps [N, H, W, C]."""
        kernel = self.proj.kernel[...]
        patches = to_windows(images, len(kernel))
        rows = patches.reshape(-1, kernel[..., 0].size) @ kernel.reshape(-1, kernel.shape[-1])
        assert self.proj.bias is not None
        return (rows + self.proj.bias[...]).reshape(*patches.shape[:3], -1)


class Attention(nnx.Module):
    """Multi-head self-attention within each run of `length` rows."""

    def __init__(self, width: int, num_heads: int, rngs: nnx.Rngs) -> None:
        self.num_heads = num_heads
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array, length: int, bias: jax.Array | None = None) -> jax.Array:
        """Maps rows [runs x length, C] to the same. `bias` [runs, heads, length, length] is added to the logits."""
        head_width = x.shape[-1] // self.num_heads
        q, k, v = self.qkv(x).reshape(-1, length, 3, self.num_heads, head_width).transpose(2, 0, 3, 1, 4)
        logits = (q / math.sqrt(head_width)) @ k.mT
        if bias is not None:
            logits += bias
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        mixed = weights @ v / weights.sum(-1, keepdims=True)
        return self.proj(mixed.swapaxes(1, 2).reshape(x.shape))


class MLP(nnx.Module):
    """Two dense layers around the exact GELU."""

    def __init__(self, width: int, hidden_width: int, rngs: nnx.Rngs) -> None:
        self.fc1 = nnx.Linear(width, hidden_width, rngs=rngs)
        self.fc2 = nnx.Linear(hidden_width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.fc1(x)
        return self.fc2(x * (0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))))
