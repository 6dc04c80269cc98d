"""The layers that the transformers share, with their PyTorch names.

Tokens travel as the rows of one matrix, whichever image they belong to, so that every dense layer is one plain
matrix product.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.backbones.models.positions import rotate
from ifr_jax.runtime.kernels import GROUP_SIZE, apply_in_cache, gelu, multi_head_attention

_QUICK_GELU_SLOPE = 1.702

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(_QUICK_GELU_SLOPE * x),
    "silu": jax.nn.silu,
}


def layer_norm(width: int, eps: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Returns PyTorch's LayerNorm. Flax's default, mean square less squared mean, cancels in float32."""
    return nnx.LayerNorm(width, epsilon=eps, use_fast_variance=False, rngs=rngs)


def to_windows(maps: jax.Array, size: int) -> jax.Array:
    """Cuts maps [N, H, W, C] into squares [N, H / size, W / size, size, size, C]."""
    n, height, width, channels = maps.shape
    return maps.reshape(n, height // size, size, width // size, size, channels).swapaxes(2, 3)


@jax.jit  # So that one trace serves every block of the same shape.
def run_block(block: Callable[..., jax.Array], x: jax.Array, **shared: Any) -> jax.Array:
    """Applies a block to a batch, with any arguments that are the same for all its members."""
    return apply_in_cache(functools.partial(block, **shared), x, GROUP_SIZE)


class PatchEmbedding(nnx.Module):
    """A convolution whose stride is its size, computed as the matrix product that it is."""

    def __init__(self, patch_size: int, width: int, rngs: nnx.Rngs, inputs: int = 3) -> None:
        self.proj = nnx.Conv(inputs, width, (patch_size, patch_size), patch_size, padding="VALID", rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps images or maps to smaller maps [N, H, W, C]. Positions beyond the last whole patch are left out."""
        kernel = self.proj.kernel[...]
        height, width = (side - side % len(kernel) for side in images.shape[1:3])
        patches = to_windows(images[:, :height, :width], len(kernel))
        rows = patches.reshape(-1, kernel[..., 0].size) @ kernel.reshape(-1, kernel.shape[-1])
        assert self.proj.bias is not None
        return (rows + self.proj.bias[...]).reshape(*patches.shape[:3], -1)


class Attention(nnx.Module):
    """Multi-head self-attention within each run of `length` rows."""

    def __init__(self, width: int, num_heads: int, rngs: nnx.Rngs) -> None:
        self.num_heads = num_heads
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        length: int,
        bias: jax.Array | None = None,
        angles: jax.Array | None = None,
        num_queries: int | None = None,
    ) -> jax.Array:
        """Maps rows [runs x length, C] to the same, or to only the first `num_queries` of each run.

        `bias` [runs, heads, length, length] is added to the logits. `angles` turn the queries and keys.
        """
        head_width = x.shape[-1] // self.num_heads
        query, key, value = jnp.unstack(self.qkv(x).reshape(-1, length, 3, self.num_heads, head_width), axis=2)
        if angles is not None:
            query, key = rotate(query, angles), rotate(key, angles)
        return self.proj(multi_head_attention(query[:, :num_queries], key, value, bias).reshape(-1, x.shape[-1]))


class MLP(nnx.Module):
    """Two dense layers around one of `ACTIVATIONS`. If gated, half of the first one's outputs scale the other half."""

    activation, gated = "gelu", False  # For pickles from the first release.

    def __init__(
        self, width: int, hidden_width: int, rngs: nnx.Rngs, activation: str = "gelu", gated: bool = False
    ) -> None:
        self.activation, self.gated = activation, gated
        self.fc1 = nnx.Linear(width, 2 * hidden_width if gated else hidden_width, rngs=rngs)
        self.fc2 = nnx.Linear(hidden_width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        if not self.gated:
            return self.fc2(activate(self.fc1(x)))
        gate, value = jnp.split(self.fc1(x), 2, axis=-1)
        return self.fc2(activate(gate) * value)
