"""The layers that the networks share, with PyTorch's names and conventions.

Inside a transformer's block, all images' tokens are the rows of one matrix, so that each dense layer is a single
matrix product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.core.outputs import Stage
from ifr_jax.core.tuning import find_layers, wrap_layers
from ifr_jax.runtime.kernels import (
    GROUP_SIZE,
    WindowConv,
    apply_in_cache,
    as_products,
    gelu,
    multi_head_attention,
    rounded_attention,
)

COLOURS = 3
INIT_DEVIATION = 0.02  # Of learned tokens and position embeddings.
_QUICK_GELU_SLOPE = 1.702

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(_QUICK_GELU_SLOPE * x),
    "silu": jax.nn.silu,
}

Network = TypeVar("Network", bound=nnx.Module)


def conv(inputs: int, outputs: int, size: int, stride: int, padding: int, rngs: nnx.Rngs, groups: int = 1) -> nnx.Conv:
    """Returns PyTorch's convolution without a bias. "SAME" would pad a strided one on one side only."""
    layer = WindowConv if size == 3 and groups == 1 else nnx.Conv
    return layer(
        inputs, outputs, (size, size), stride, padding=padding, feature_group_count=groups, use_bias=False, rngs=rngs
    )


def batch_norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    """Returns PyTorch's BatchNorm, in evaluation mode."""
    return nnx.BatchNorm(channels, use_running_average=True, momentum=0.9, epsilon=1e-5, rngs=rngs)


def layer_norm(width: int, eps: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Returns PyTorch's LayerNorm. Flax's default, mean square less squared mean, cancels in float32."""
    return nnx.LayerNorm(width, epsilon=eps, use_fast_variance=False, rngs=rngs)


def with_products(network: Network) -> Network:
    """Returns a copy whose convolutions are matrix products, except those that read the image or have groups."""

    def is_quicker_as_product(layer: Any) -> bool:
        return isinstance(layer, nnx.Conv) and layer.in_features not in (1, COLOURS) and layer.feature_group_count == 1

    return wrap_layers(network, dict.fromkeys(find_layers(network, is_quicker_as_product), as_products))


def stages_of(blocks: Sequence[jax.Array], depths: Sequence[int]) -> tuple[Stage, ...]:
    """Groups all blocks' outputs into stages of these depths. A stage keeps its last and its middle block's."""
    stages, start = [], 0
    for depth in depths:
        own, start = blocks[start : start + depth], start + depth
        stages.append(Stage(own[-1], midway=own[depth // 2 - 1] if depth > 1 else None))
    return tuple(stages)


@jax.jit  # So that one trace serves every block of the same shape.
def run_block(block: Callable[..., jax.Array], x: jax.Array, **shared: Any) -> jax.Array:
    """Applies a block to a batch, in groups that fit a CPU's cache. `shared` is passed whole to every group."""
    return apply_in_cache(functools.partial(block, **shared), x, GROUP_SIZE)


def to_windows(maps: jax.Array, size: int) -> jax.Array:
    """Cuts maps [N, H, W, C] into squares [N, H / size, W / size, size, size, C]."""
    n, height, width, channels = maps.shape
    return maps.reshape(n, height // size, size, width // size, size, channels).swapaxes(2, 3)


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
    """Multi-head self-attention on tokens that are flattened to rows. Each run of `length` rows is one sequence."""

    is_rounded = False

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
            query, key = _rotate(query, angles), _rotate(key, angles)
        attend = rounded_attention if self.is_rounded else multi_head_attention
        return self.proj(attend(query[:, :num_queries], key, value, bias).reshape(-1, x.shape[-1]))


class MLP(nnx.Module):
    """Two dense layers around one of `ACTIVATIONS`. If gated, half of the first one's outputs scale the other half."""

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


class LayerScale(nnx.Module):
    """A learned scale for each channel."""

    def __init__(self, width: int) -> None:
        self.gamma = nnx.Param(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.gamma[...]


class BlockDesign(NamedTuple):
    """The sizes and switches of a block, as `ViTArchitecture` describes them."""

    width: int
    num_heads: int
    mlp_width: int
    eps: float
    activation: str
    gated: bool = False
    layer_scale: bool = False


class Block(nnx.Module):
    """A pre-norm transformer block: attention and then an MLP, each with a residual connection."""

    def __init__(self, design: BlockDesign, rngs: nnx.Rngs) -> None:
        width = design.width
        self.norm1 = layer_norm(width, design.eps, rngs)
        self.attn = Attention(width, design.num_heads, rngs)
        self.ls1 = LayerScale(width) if design.layer_scale else nnx.Sequential()
        self.norm2 = layer_norm(width, design.eps, rngs)
        self.mlp = MLP(width, design.mlp_width, rngs, design.activation, design.gated)
        self.ls2 = LayerScale(width) if design.layer_scale else nnx.Sequential()

    def __call__(self, tokens: jax.Array, bias: jax.Array | None = None, angles: jax.Array | None = None) -> jax.Array:
        return self.feed_forward(self.attend(tokens, bias, angles))

    def attend(self, tokens: jax.Array, bias: jax.Array | None = None, angles: jax.Array | None = None) -> jax.Array:
        x = tokens.reshape(-1, tokens.shape[-1])
        return (x + self.ls1(self.attn(self.norm1(x), tokens.shape[1], bias, angles))).reshape(tokens.shape)

    def feed_forward(self, tokens: jax.Array) -> jax.Array:
        x = tokens.reshape(-1, tokens.shape[-1])
        return (x + self.ls2(self.mlp(self.norm2(x)))).reshape(tokens.shape)

    def first_token(self, tokens: jax.Array, angles: Any = None) -> jax.Array:
        """Returns only the first token [N, C] of the block's output, for a quarter of the arithmetic."""
        _, length, width = tokens.shape
        rows = self.norm1(tokens.reshape(-1, width))
        x = tokens[:, 0] + self.ls1(self.attn(rows, length, angles=angles, num_queries=1))
        return self.feed_forward(x)


class AttentionPool(nnx.Module):
    """One learned query attends to all the tokens, and an MLP follows."""

    def __init__(self, design: BlockDesign, rngs: nnx.Rngs) -> None:
        self.probe = nnx.Param(INIT_DEVIATION * rngs.params.normal((1, 1, design.width)))
        self.attn = Attention(design.width, design.num_heads, rngs)
        self.norm = layer_norm(design.width, design.eps, rngs)
        self.mlp = MLP(design.width, design.mlp_width, rngs, design.activation)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps tokens [N, P, C] to vectors [N, C]. With one query, no token's key or value need be computed."""
        width, num_heads = tokens.shape[-1], self.attn.num_heads
        assert self.attn.qkv.bias is not None
        to_query, to_key, to_value = jnp.unstack(self.attn.qkv.kernel[...].reshape(width, 3, num_heads, -1), axis=1)
        query_bias, _, value_bias = self.attn.qkv.bias[...].reshape(3, num_heads, -1)  # The keys' cancels.

        query = jnp.tensordot(self.probe[0, 0], to_query, 1) + query_bias
        sought = jnp.einsum("chd,hd->ch", to_key, query) * query.shape[-1] ** -0.5
        weights = jax.nn.softmax(tokens @ sought, axis=1)
        values = jnp.einsum("nhc,chd->nhd", weights.mT @ tokens, to_value) + value_bias
        x = self.attn.proj(values.reshape(-1, width))
        return x + self.mlp(self.norm(x))


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Applies rotary positions to x [runs, tokens, heads, head_width], pairing channel i with i + head_width / 2."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles[:, None]).astype(x.dtype), jnp.sin(angles[:, None]).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
