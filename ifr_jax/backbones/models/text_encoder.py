"""The text tower of SigLIP and CLIP."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.backbones.models.encoder import INIT_DEVIATION, Block, BlockDesign
from ifr_jax.backbones.models.layers import layer_norm, run_block
from ifr_jax.runtime.precision import callers_precision


class TextArchitecture(NamedTuple):
    """All that tells one text tower from another, other than its weights.

    Attributes:
        length: Every text is padded to so many tokens.
        is_causal: Whether a token sees only those before it, and a text's own last token stands for it, as in CLIP.
            Otherwise the last of the padding does, as in SigLIP.
    """

    design: BlockDesign
    depth: int
    vocabulary_size: int
    length: int
    projection_width: int
    projection_bias: bool
    is_causal: bool


class TextEncoder(nnx.Module):
    """Maps token numbers to vectors in the space of the image tower's embedding."""

    def __init__(self, architecture: TextArchitecture, *, rngs: nnx.Rngs) -> None:
        design, has_bias = architecture.design, architecture.projection_bias
        self.architecture = architecture
        self.token_embed = nnx.Param(INIT_DEVIATION * rngs.params.normal((architecture.vocabulary_size, design.width)))
        self.pos_embed = nnx.Param(INIT_DEVIATION * rngs.params.normal((architecture.length, design.width)))
        self.blocks = nnx.List([Block(design, rngs) for _ in range(architecture.depth)])
        self.norm = layer_norm(design.width, design.eps, rngs)
        self.projection = nnx.Linear(design.width, architecture.projection_width, use_bias=has_bias, rngs=rngs)

    @callers_precision()
    def __call__(self, numbers: jax.Array, is_real: jax.Array) -> jax.Array:
        """Returns vectors [N, E] for token numbers [N, length], and a mask that is false for their padding."""
        is_causal, length = self.architecture.is_causal, self.architecture.length
        bias = jnp.where(jnp.tri(length, dtype=bool), 0.0, -jnp.inf)[None, None] if is_causal else None
        x = self.token_embed[numbers] + self.pos_embed[...]
        for block in self.blocks:
            x = run_block(block, x, bias=bias)
        last = is_real.sum(axis=1) - 1 if is_causal else length - 1
        return self.projection(self.norm(x[jnp.arange(len(x)), last]))
