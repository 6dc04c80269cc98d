"""The Vision Transformer, as in FewTURE, DINO, iBOT, timm, Hugging Face's ViT and DINOv2."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ifr_jax.backbones.contract import Architecture, Backbone, OnPatches
from ifr_jax.backbones.models.layers import MLP, Attention, PatchEmbedding, layer_norm, run_block
from ifr_jax.backbones.networks import register_network
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.errors import InputError
from ifr_jax.fields import setting
from ifr_jax.runtime.precision import callers_precision

_INIT_DEVIATION = 0.02  # Of the class token and the position embeddings.
_BICUBIC_A = -0.75


@dataclasses.dataclass(frozen=True)
class ViTArchitecture(Architecture):
    """All that tells one ViT from another, other than its weights. The default is DINO's ViT-S/16.

    Attributes:
        grid_size: The side of the stored position embeddings, in patches.
        layer_scale: Whether each residual branch ends in a learned scale for each channel, as in DINOv2.
        eps: Of every LayerNorm.
        grid_offset: Position embeddings are resized to a side g by a factor of (g + grid_offset) / grid_size.
            DINO and its descendants use 0.1, and Hugging Face's models 0.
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eps > 0:
            raise InputError(f"A ViT's eps must be above 0, not {self.eps}.")
        if self.width % self.num_heads:
            raise InputError(f"A ViT's width, {self.width}, must be a multiple of its num_heads, {self.num_heads}.")

    @property
    def channels(self) -> int:
        return self.width

    @property
    def size_step(self) -> int:
        return self.patch_size

    def __str__(self) -> str:
        return f"ViT/{self.patch_size} of width {self.width}"


@register_network(ViTArchitecture)
class ViT(Backbone):
    """A frozen ViT without its classifier. Layers have timm's names.

    Each block is a stage, seen through the final norm. The embedding is the class token.
    """

    architecture: ViTArchitecture

    def __init__(self, architecture: ViTArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        width = architecture.width
        self.patch_embed = PatchEmbedding(architecture.patch_size, width, rngs)
        self.cls_token = nnx.Param(_INIT_DEVIATION * rngs.params.normal((1, 1, width)))
        self.pos_embed = nnx.Param(_INIT_DEVIATION * rngs.params.normal((1, 1 + architecture.grid_size**2, width)))
        self.blocks = nnx.List([_Block(architecture, rngs) for _ in range(architecture.depth)])
        self.norm = layer_norm(width, architecture.eps, rngs)

    def _outputs(self, images: jax.Array) -> Outputs:
        side = images.shape[1] // self.architecture.patch_size
        stages = []
        for tokens in map(self.norm, self.block_outputs(images)):
            maps = tokens[:, 1:].reshape(len(images), side, -1, self.architecture.channels)
            stages.append(Stage(maps, summary=tokens[:, 0]))
        return Outputs(stages[-1].maps, stages[-1].summary, tuple(stages))

    @property
    def patch_width(self) -> int:
        return self.architecture.width

    @callers_precision()
    def tokens(self, images: jax.Array, on_patches: OnPatches = lambda x: x) -> jax.Array:
        """Returns the class token and then the patch tokens [N, 1 + P, C], after the final norm."""
        return self.norm(self.block_outputs(images, on_patches)[-1])

    @callers_precision()
    def block_outputs(self, images: jax.Array, on_patches: OnPatches = lambda x: x) -> list[jax.Array]:
        """Returns every block's tokens [N, 1 + P, C]. Under `jit`, those left unused cost nothing."""
        x = self._add_positions(on_patches(self.patch_embed(images)))
        outputs = []
        for block in self.blocks:
            x = run_block(block, x)
            outputs.append(x)
        return outputs

    def _add_positions(self, patches: jax.Array) -> jax.Array:
        n, height, width, channels = patches.shape
        stored, offset = self.architecture.grid_size, self.architecture.grid_offset
        positions = self.pos_embed[0, 1:].reshape(stored, stored, channels)
        if (height, width) != (stored, stored):
            rows, columns = (_bicubic(stored, side, offset).astype(patches.dtype) for side in (height, width))
            positions = jnp.einsum("hi,wj,ijc->hwc", rows, columns, positions)
        first = jnp.broadcast_to(self.cls_token[...].astype(patches.dtype) + self.pos_embed[:, :1], (n, 1, channels))
        return jnp.concatenate([first, (patches + positions).reshape(n, -1, channels)], axis=1)


class _Block(nnx.Module):
    def __init__(self, architecture: ViTArchitecture, rngs: nnx.Rngs) -> None:
        width = architecture.width
        self.norm1 = layer_norm(width, architecture.eps, rngs)
        self.attn = Attention(width, architecture.num_heads, rngs)
        self.ls1 = _LayerScale(width) if architecture.layer_scale else nnx.Sequential()
        self.norm2 = layer_norm(width, architecture.eps, rngs)
        self.mlp = MLP(width, architecture.mlp_width, rngs)
        self.ls2 = _LayerScale(width) if architecture.layer_scale else nnx.Sequential()

    def __call__(self, tokens: jax.Array) -> jax.Array:
        _, length, width = tokens.shape
        x = tokens.reshape(-1, width)
        x += self.ls1(self.attn(self.norm1(x), length))
        x += self.ls2(self.mlp(self.norm2(x)))
        return x.reshape(tokens.shape)


class _LayerScale(nnx.Module):
    def __init__(self, width: int) -> None:
        self.gamma = nnx.Param(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.gamma[...]


def _bicubic(old: int, new: int, offset: float) -> np.ndarray:
    """Returns PyTorch's bicubic resizing of one axis as a matrix [new, old].

    Its kernel has a = -0.75 and its edges are clamped; `jax.image.resize` differs in both.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / (new + offset) - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centres), _BICUBIC_A
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])
