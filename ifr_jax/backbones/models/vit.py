"""The Vision Transformer, as in FewTURE, DINO, iBOT, timm, DINOv2, DINOv3, CLIP and SigLIP."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from ifr_jax.backbones.contract import Architecture, Backbone, OnPatches
from ifr_jax.backbones.models.layers import (
    ACTIVATIONS,
    INIT_DEVIATION,
    AttentionPool,
    Block,
    BlockDesign,
    PatchEmbedding,
    layer_norm,
    run_block,
)
from ifr_jax.backbones.models.merging import run_merging
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import register_network
from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.errors import InputError
from ifr_jax.fields import setting
from ifr_jax.runtime.precision import callers_precision, with_rounded_products

_BICUBIC_A = -0.75
_ROTARY_STEP = 4  # A head turns pairs of channels, as many by the row as by the column.


@dataclasses.dataclass(frozen=True)
class ViTArchitecture(Architecture):
    """All that tells one ViT from another, other than its weights. The default is DINO's ViT-S/16.

    Attributes:
        grid_size: The side of the stored position embeddings, in patches.
        layer_scale: Whether each residual branch ends in a learned scale for each channel, as in DINOv2.
        eps: Of every LayerNorm.
        grid_offset: Position embeddings are resized to a side g by a factor of (g + grid_offset) / grid_size.
            DINO and its descendants use 0.1, and Hugging Face's models 0.
        positions: Stored ones that are resized by the "bicubic" or the "antialiased" filter; or "rotary" ones.
        rotary_base: The slowest rotation is about this many times as slow as the quickest.
        num_registers: Learned tokens that follow the class token, and that nothing reads.
        activation, gated: Of the MLPs. SwiGLU is "silu", gated.
        pre_norm: Whether a norm comes before the first block, as in CLIP.
        class_token: Whether there is one. Otherwise attention pools the last tokens, as in SigLIP.
        projection_width: Of a last linear map to the embedding; 0 for none.
        margin: The pixels beyond the last whole patch in the images that it was trained on.
        merging_block, kept_share: A shortcut. In this block, from 0, the patches are merged to this share of them.
        rounds_products: Another. The blocks' matrix products take their inputs in bfloat16.
    """

    section = "vit"

    width: int = setting(384, minimum=1)
    depth: int = setting(12, minimum=1)
    num_heads: int = setting(6, minimum=1)
    mlp_width: int = setting(1536, minimum=1)
    patch_size: int = setting(16, minimum=1)
    grid_size: int = setting(14, minimum=1)
    layer_scale: bool = False
    eps: float = 1e-6
    grid_offset: float = 0.1
    positions: str = setting("bicubic", choices=("bicubic", "antialiased", "rotary"))
    rotary_base: float = 100.0
    num_registers: int = setting(0)
    activation: str = setting("gelu", choices=ACTIVATIONS)
    gated: bool = setting(False)
    pre_norm: bool = setting(False)
    class_token: bool = setting(True)
    projection_width: int = setting(0)
    margin: int = setting(0)
    merging_block: int = setting(0)
    kept_share: float = setting(1.0)
    rounds_products: bool = setting(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eps > 0:
            raise InputError(f"A ViT's eps must be above 0, not {self.eps}.")
        if self.width % self.num_heads:
            raise InputError(f"A ViT's width, {self.width}, must be a multiple of its num_heads, {self.num_heads}.")
        if self.positions == "rotary" and (self.width % (_ROTARY_STEP * self.num_heads) or not self.rotary_base > 0):
            raise InputError(
                f"Rotary positions need a rotary_base above 0, and heads a multiple of {_ROTARY_STEP} wide."
            )
        can_merge = self.class_token and self.positions != "rotary" and 0 < self.merging_block < self.depth - 1
        if not (self.kept_share == 1 or (can_merge and 0 < self.kept_share < 1)):
            raise InputError(
                "A kept_share below 1 must be above 0, and needs a class token, stored positions, and a "
                f"merging_block from 1 to {self.depth - 2}."
            )

    def exact(self) -> Self:
        return dataclasses.replace(self, merging_block=0, kept_share=1.0, rounds_products=False)

    @property
    def size_step(self) -> int:
        return self.patch_size

    @property
    def num_leading(self) -> int:
        """The number of tokens before the patches': the class token and the registers."""
        return self.class_token + self.num_registers

    @property
    def block_design(self) -> BlockDesign:
        return BlockDesign(*(getattr(self, name) for name in BlockDesign._fields))

    def angles(self, height: int, width: int) -> np.ndarray | None:
        """Returns the rotary angles for a grid of patches, or None if the positions are not rotary."""
        if self.positions != "rotary":
            return None
        return _rotary_angles(height, width, self.width // self.num_heads, self.rotary_base, self.num_leading)

    def check_image_size(self, size: int) -> None:
        if size != self.grid_size * self.patch_size + self.margin:
            super().check_image_size(size)

    def __str__(self) -> str:
        return f"ViT/{self.patch_size} of width {self.width}"


@register_network(ViTArchitecture)
class ViT(Backbone):
    """A frozen ViT without its classifier. Layers have timm's names.

    Each block is a stage, seen through the final norm. Its summary is the class token; without one, only the last stage
    has a summary, which is pooled by attention. The embedding is the last summary, after any projection.
    """

    architecture: ViTArchitecture
    _is_for_tuning = False

    def __init__(self, architecture: ViTArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        width, design = architecture.width, architecture.block_design

        def learned(count: int) -> nnx.Param:
            return nnx.Param(INIT_DEVIATION * rngs.params.normal((1, count, width)))

        self.patch_embed = PatchEmbedding(architecture.patch_size, width, rngs)
        if architecture.class_token:
            self.cls_token = learned(1)
        if architecture.positions != "rotary":
            self.pos_embed = learned(architecture.class_token + architecture.grid_size**2)
        if architecture.num_registers:
            self.reg_token = learned(architecture.num_registers)
        if architecture.pre_norm:
            self.norm_pre = layer_norm(width, architecture.eps, rngs)
        self.blocks = nnx.List([Block(design, rngs) for _ in range(architecture.depth)])
        self.norm = layer_norm(width, architecture.eps, rngs)
        if not architecture.class_token:
            self.attn_pool = AttentionPool(design, rngs)
        if architecture.projection_width:
            self.projection = nnx.Linear(width, architecture.projection_width, use_bias=False, rngs=rngs)

    def _outputs(self, images: jax.Array) -> Outputs:
        architecture, network = self.architecture, self.for_device(images.shape[1])
        height, width = (side // architecture.patch_size for side in images.shape[1:3])
        count = math.ceil(architecture.kept_share * height * width)
        first = architecture.merging_block if count < height * width else architecture.depth
        tokens, shares = self._first_tokens(self.patch_embed(images)), None
        block_outputs = _run_blocks(network.blocks[:first], tokens, architecture.angles(height, width))
        if later := network.blocks[first:]:
            merged, shares = run_merging(later, block_outputs[-1], self.norm, architecture.num_leading, count)
            block_outputs += merged
        outputs = self._outputs_of(block_outputs, height, shares)
        if not self._is_for_tuning:
            return outputs
        class_token = self.blocks[-1].first_token(block_outputs[-2], architecture.angles(height, width))
        return outputs.replace(embedding=self._project(self.norm(class_token)))

    def for_device(self, image_size: int) -> Self:
        if not self.architecture.rounds_products:
            return self
        quick = nnx.clone(self)
        quick.blocks = with_rounded_products(self.blocks)
        for block in quick.blocks:
            block.attn.is_rounded = True
        return quick

    def for_tuning(self, image_size: int) -> Self:
        """Returns a copy whose last block computes the class token apart, so that `jit` can drop its other tokens."""
        quick = nnx.clone(super().for_tuning(image_size))
        quick._is_for_tuning = self.architecture.class_token and self.architecture.depth > 1
        return quick

    @property
    def blocks_in_order(self) -> tuple[tuple[str, int], ...]:
        return tuple(("blocks", number) for number in range(self.architecture.depth))

    def hidden_before(self, images: jax.Array, number: int) -> jax.Array:
        """Returns the tokens that a block takes. The images must be square."""
        if images.shape[1] != images.shape[2]:
            raise InputError(f"A ViT is tuned on square images, not on shape {images.shape}.")
        return self.block_outputs(images)[number - 1] if number else self._first_tokens(self.patch_embed(images))

    def outputs_from(self, tokens: jax.Array, number: int) -> Outputs:
        side = math.isqrt(tokens.shape[1] - self.architecture.num_leading)
        return self._outputs_of(_run_blocks(self.blocks[number:], tokens, self.architecture.angles(side, side)), side)

    def _outputs_of(self, block_outputs: list[jax.Array], side: int, shares: jax.Array | None = None) -> Outputs:
        """In the maps, a patch that was merged has its `shares` of the merged tokens."""

        def maps_of(tokens: jax.Array) -> jax.Array:
            patches = self._patches(tokens)
            if shares is not None and patches.shape[1] == shares.shape[2]:
                patches = shares @ patches
            return patches.reshape(len(tokens), side, -1, architecture.width)

        architecture = self.architecture
        normalised = [self.norm(tokens) for tokens in block_outputs]
        summaries = [tokens[:, 0] if architecture.class_token else None for tokens in normalised[:-1]]
        last = self._summarise(normalised[-1])
        stages = tuple(map(Stage, map(maps_of, normalised), [*summaries, last]))
        return Outputs(stages[-1].maps, self._project(last), stages)

    def _project(self, summary: jax.Array) -> jax.Array:
        return self.projection(summary) if self.architecture.projection_width else summary

    @property
    def patch_width(self) -> int:
        return self.architecture.width

    @callers_precision()
    def tokens(self, images: jax.Array, on_patches: OnPatches = lambda x: x) -> jax.Array:
        """Returns the summary and then the patch tokens [N, 1 + P, C], after the final norm."""
        tokens = self.norm(self.block_outputs(images, on_patches)[-1])
        return jnp.concatenate([self._summarise(tokens)[:, None], self._patches(tokens)], axis=1)

    @callers_precision()
    def block_outputs(self, images: jax.Array, on_patches: OnPatches = lambda x: x) -> list[jax.Array]:
        """Returns every block's class token, registers and patch tokens. Under `jit`, those unused cost nothing."""
        patches = on_patches(self.patch_embed(images))
        return _run_blocks(self.blocks, self._first_tokens(patches), self.architecture.angles(*patches.shape[1:3]))

    def _summarise(self, tokens: jax.Array) -> jax.Array:
        return tokens[:, 0] if self.architecture.class_token else self.attn_pool(tokens)

    def _patches(self, tokens: jax.Array) -> jax.Array:
        return tokens[:, self.architecture.num_leading :]

    def _first_tokens(self, patches: jax.Array) -> jax.Array:
        """Puts the class token and the registers before the patches, and adds any stored positions."""
        architecture, (n, height, width, channels) = self.architecture, patches.shape
        has_positions, leading = architecture.positions != "rotary", []
        if has_positions:
            patches += self._positions(height, width, patches.dtype)
        if architecture.class_token:
            token = self.cls_token[...].astype(patches.dtype)
            leading.append(token + self.pos_embed[:, :1] if has_positions else token)
        if architecture.num_registers:
            leading.append(self.reg_token[...])
        repeated = [jnp.broadcast_to(tokens, (n, *tokens.shape[1:])) for tokens in leading]
        x = jnp.concatenate([*repeated, patches.reshape(n, -1, channels)], axis=1)
        return self.norm_pre(x) if architecture.pre_norm else x

    def _positions(self, height: int, width: int, dtype: DTypeLike) -> jax.Array:
        """Returns the patches' position embeddings [height, width, C]."""
        stored, channels = self.architecture.grid_size, self.architecture.width
        positions = self.pos_embed[0, -(stored**2) :].reshape(stored, stored, channels).astype(dtype)
        if (height, width) == (stored, stored):
            return positions
        if self.architecture.positions == "antialiased":
            return jax.image.resize(positions, (height, width, channels), "cubic")
        return _resize_bicubic(positions, height, width, self.architecture.grid_offset)


def _run_blocks(blocks: Iterable[Block], x: jax.Array, angles: np.ndarray | None) -> list[jax.Array]:
    outputs = []
    for block in blocks:
        x = run_block(block, x, angles=angles)
        outputs.append(x)
    return outputs


def _resize_bicubic(positions: jax.Array, height: int, width: int, offset: float) -> jax.Array:
    """Resizes embeddings [side, side, C] as PyTorch does without antialiasing."""
    rows, columns = (_bicubic_matrix(len(positions), side, offset).astype(positions.dtype) for side in (height, width))
    return jnp.einsum("hi,wj,ijc->hwc", rows, columns, positions)


def _bicubic_matrix(old: int, new: int, offset: float) -> np.ndarray:
    """Returns PyTorch's bicubic resizing of one axis as a matrix [new, old].

    Its kernel has a = -0.75 and its edges are clamped; `jax.image.resize` differs in both.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / (new + offset) - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centres), _BICUBIC_A
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])


def _rotary_angles(height: int, width: int, head_width: int, base: float, num_leading: int) -> np.ndarray:
    """Returns DINOv3's angles [tokens, head_width / 2]: zero for leading tokens, then by each patch's position."""
    rows, columns = ((2 * np.arange(side) + 1) / side - 1 for side in (height, width))
    places = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1)
    frequencies = base ** -np.linspace(0, 1, head_width // 4, endpoint=False)
    angles = 2 * np.pi * places[..., None] * frequencies
    return np.pad(angles.reshape(height * width, -1), ((num_leading, 0), (0, 0)))
