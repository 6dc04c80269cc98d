"""The block that a ViT and a text tower repeat, and the layer that pools a SigLIP's tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.backbones.models.layers import MLP, Attention, layer_norm

INIT_DEVIATION = 0.02  # Of learned tokens and position embeddings.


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
    """Attention and then an MLP, each after a norm and beside a shortcut."""

    def __init__(self, design: BlockDesign, rngs: nnx.Rngs) -> None:
        width = design.width
        self.norm1 = layer_norm(width, design.eps, rngs)
        self.attn = Attention(width, design.num_heads, rngs)
        self.ls1 = LayerScale(width) if design.layer_scale else nnx.Sequential()
        self.norm2 = layer_norm(width, design.eps, rngs)
        self.mlp = MLP(width, design.mlp_width, rngs, design.activation, design.gated)
        self.ls2 = LayerScale(width) if design.layer_scale else nnx.Sequential()

    def __call__(self, tokens: jax.Array, bias: jax.Array | None = None, angles: jax.Array | None = None) -> jax.Array:
        _, length, width = tokens.shape
        x = tokens.reshape(-1, width)
        x += self.ls1(self.attn(self.norm1(x), length, bias, angles))
        x += self.ls2(self.mlp(self.norm2(x)))
        return x.reshape(tokens.shape)

    def first_token(self, tokens: jax.Array, angles: Any = None) -> jax.Array:
        """Returns only the first token [N, C] of the same, for a quarter of the arithmetic."""
        _, length, width = tokens.shape
        rows = self.norm1(tokens.reshape(-1, width))
        x = tokens[:, 0] + self.ls1(self.attn(rows, length, angles=angles, num_queries=1))
        return x + self.ls2(self.mlp(self.norm2(x)))


class LayerScale(nnx.Module):
    """A learned scale for each channel."""

    def __init__(self, width: int) -> None:
        self.gamma = nnx.Param(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.gamma[...]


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
