"""The layers that ViT and Swin share, with their PyTorch names.

Tokens travel as the rows of one matrix, whichever image they belong to, so that every dense layer is one plain
matrix product.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.runtime.kernels import apply_in_cache, gelu, multi_head_attention


def layer_norm(width: int, eps: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Returns PyTorch's LayerNorm. Flax's default, mean square less squared mean, cancels in float32."""
    return nnx.LayerNorm(width, epsilon=eps, use_fast_variance=False, rngs=rngs)


def to_windows(maps: jax.Array, size: int) -> jax.Array:
    """Cuts maps [N, H, W, C] into squares [N, H / size, W / size, size, size, C]."""
    n, height, width, channels = maps.shape
    return maps.reshape(n, height // size, size, width // size, size, channels).swapaxes(2, 3)


@jax.jit  # So that one trace serves every block of the same shape.
def run_block(block: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies a block to a batch."""
    return apply_in_cache(block, x)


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
        query, key, value = jnp.unstack(self.qkv(x).reshape(-1, length, 3, self.num_heads, head_width), axis=2)
        return self.proj(multi_head_attention(query, key, value, bias).reshape(x.shape))


class MLP(nnx.Module):
    """Two dense layers around the exact GELU."""

    def __init__(self, width: int, hidden_width: int, rngs: nnx.Rngs) -> None:
        self.fc1 = nnx.Linear(width, hidden_width, rngs=rngs)
        self.fc2 = nnx.Linear(hidden_width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(gelu(self.fc1(x)))
