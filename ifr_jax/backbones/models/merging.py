"""Merges a ViT's patch tokens that are alike, so that its later blocks have fewer to work on.

The patches are clustered once, by k-means from seeds that are far apart and that the class token attends to. A cluster
counts in attention as often as it has patches, as in Token Merging (Bolya et al., 2023).

The result is continuous in the image, so that rounding, another batch or another runtime changes it only a little. It
needs no sorting and no indexing, so an export can hold it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from ifr_jax.backbones.models.layers import Block
from ifr_jax.core.prototypes import unit

_BASE_ATTENTION = 0.1  # As a share of the mean. It is added to every patch's, so that the background keeps some seeds.
_TEMPERATURE = 0.02  # Of cosines.
_NUM_STEPS = 2
_FADING = 0.04  # A seed fades out as its score falls within this share of the best one that is left out.
_MAX_HANDICAP = 2.5  # More than cosines can differ by, so that a seed which has faded out gets no patch.
_FAR = 30.0  # A logit so far below the largest counts for nothing, and its exponential is not yet subnormal.
_TINY = 1e-6
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def run_merging(
    blocks: list[Block], tokens: Float[Array, "N T C"], norm: nnx.LayerNorm, num_leading: int, count: int
) -> tuple[list[Array], Float[Array, "N P M"]]:
    """Runs blocks, and merges the patches to `count` after the first one's attention.

    The patches skip the last block's MLP, which cannot affect the class token, and which Pyramid does as well without.

    Returns:
        Each block's leading and merged tokens, and the share of each patch in each merged token.
    """
    first, *middle, last = blocks
    attention = _class_attention(first, tokens, num_leading)
    leading, patches = jnp.split(first.attend(tokens), [num_leading], axis=1)
    shares = cluster(norm(patches), jnp.sqrt(attention + _BASE_ATTENTION), count)
    sizes = shares.sum(axis=1)
    merged = shares.mT @ patches / sizes[..., None]
    bias = jnp.concatenate([jnp.zeros_like(leading[..., 0]), jnp.log(sizes)], axis=1)[:, None, None]

    outputs = [first.feed_forward(jnp.concatenate([leading, merged], axis=1))]
    for block in middle:
        outputs.append(_run(block, outputs[-1], bias))
    leading, merged = jnp.split(last.attend(outputs[-1], bias), [num_leading], axis=1)
    return [*outputs, jnp.concatenate([last.feed_forward(leading), merged], axis=1)], shares


_run = jax.jit(lambda block, tokens, bias: block(tokens, bias))  # So that one trace serves every block.


def _class_attention(block: Block, tokens: Float[Array, "N T C"], num_leading: int) -> Float[Array, "N P"]:
    """Returns the class token's attention to each patch over all heads, with a mean of 1. It computes no key."""
    x, num_heads = block.norm1(tokens), block.attn.num_heads
    query = block.attn.qkv(x[:, 0]).reshape(len(x), 3, num_heads, -1)[:, 0]
    to_key = block.attn.qkv.kernel[...].reshape(x.shape[-1], 3, num_heads, -1)[:, 1]
    sought = jnp.einsum("chd,nhd->nhc", to_key, query) * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(sought @ x[:, num_leading:].mT)
    return weights.shape[-1] * weights.mean(axis=1)


def cluster(patches: Float[Array, "N P C"], weights: Float[Array, "N P"], count: int) -> Float[Array, "N P M"]:
    """Returns each patch's shares in `count` clusters, by soft k-means on cosines."""
    points = unit(patches - patches.mean(axis=1, keepdims=True))
    members, strengths = _seeds(points, weights, count)
    handicaps = _MAX_HANDICAP * (1 - strengths) ** 4
    for _ in range(_NUM_STEPS):
        centres = unit(members @ points)
        logits = (points @ centres.mT - handicaps[:, None]) / _TEMPERATURE
        odds = jnp.exp(jnp.maximum(logits - logits.max(axis=2, keepdims=True), -_FAR))
        shares = odds / odds.sum(axis=2, keepdims=True)
        members = (shares * weights[..., None]).mT
    return shares


def _seeds(
    points: Float[Array, "N P C"], weights: Float[Array, "N P"], count: int
) -> tuple[Float[Array, "N M P"], Float[Array, "N M"]]:
    """Returns the best points as one-hot rows, and each one's strength from 0 to 1.

    The points take turns in a fixed order that scatters over the image. A point's score is its weight times its
    distance from the nearest that came before it.
    """
    turns = np.arange(points.shape[1]) * _GOLDEN_RATIO % 1
    is_before = (turns < turns[:, None]).astype(points.dtype)
    distances = 2 - is_before * (1 + points @ points.mT)
    scores = (weights[..., None] * distances).min(axis=2)

    leads = jnp.sign(scores[:, None] - scores[..., None])
    ranks = (leads + is_before / 2 > 0).astype(points.dtype).sum(axis=2)  # Of two equal scores the earlier wins.
    ranked = (ranks[:, None] == np.arange(count + 1, dtype=np.float32)[:, None]).astype(points.dtype)
    chosen, left_out = jnp.split((ranked * scores[:, None]).sum(axis=2), [count], axis=1)
    return ranked[:, :count], jnp.minimum((chosen - left_out) / (_FADING * jnp.abs(left_out) + _TINY), 1)
