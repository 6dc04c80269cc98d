"""Swin-Tiny (version 1), as in FewTURE and iBOT."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ifr_jax.backbones.contract import Architecture, Backbone, OnPatches
from ifr_jax.backbones.models.layers import MLP, Attention, PatchEmbedding, layer_norm, run_block, stages_of, to_windows
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import register_network
from ifr_jax.core.outputs import Outputs
from ifr_jax.runtime.precision import callers_precision

_DEPTHS = (2, 2, 6, 2)
_PATCH_SIZE = 4
_WIDTH = 96  # Of the first stage. Each later one has twice the last one's.
_HEAD_WIDTH = 32
_WINDOW = 7
_EPS = 1e-6
_MASKED = -100.0  # Added to the logits of pairs across a shifted window's seam.
_SHRINKING = 2 ** (len(_DEPTHS) - 1)


@dataclasses.dataclass(frozen=True)
class SwinArchitecture(Architecture):
    """Swin-Tiny has no variants."""

    section = "swin"

    @property
    def size_step(self) -> int:
        return _PATCH_SIZE * _SHRINKING

    @property
    def channels(self) -> int:
        return _WIDTH * _SHRINKING

    def __str__(self) -> str:
        return "Swin-Tiny"


@register_network(SwinArchitecture)
class Swin(Backbone):
    """A frozen Swin-Tiny without its classifier. Layers have FewTURE's names. The last stage has the final norm."""

    def __init__(self, architecture: SwinArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        self.patch_embed = _NormalisedPatches(rngs)
        self.layers = nnx.List([_Stage(number, rngs) for number in range(len(_DEPTHS))])
        self.norm = layer_norm(architecture.channels, _EPS, rngs)

    def _outputs(self, images: jax.Array) -> Outputs:
        stages = list(stages_of(self.block_outputs(images), _DEPTHS))
        stages[-1] = jax.tree.map(self.norm, stages[-1])
        return Outputs(stages[-1].maps, stages=tuple(stages))

    @property
    def patch_width(self) -> int:
        return _WIDTH

    @callers_precision()
    def tokens(self, images: jax.Array, on_patches: OnPatches = lambda x: x) -> jax.Array:
        """Returns the mean token and then the patch tokens [N, 1 + P, C], after the final norm."""
        patches = jax.lax.collapse(self.norm(self.block_outputs(images, on_patches)[-1]), 1, 3)
        return jnp.concatenate([patches.mean(1, keepdims=True), patches], axis=1)

    @callers_precision()
    def block_outputs(self, images: jax.Array, on_patches: OnPatches = lambda x: x) -> list[jax.Array]:
        """Returns every block's maps [N, H, W, C]. Under `jit`, those left unused cost nothing."""
        x = on_patches(self.patch_embed(images))
        outputs = []
        for stage in self.layers:
            for block in stage.blocks:
                x = run_block(block, x)
                outputs.append(x)
            x = stage.downsample(x)
        return outputs


class _NormalisedPatches(PatchEmbedding):
    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__(_PATCH_SIZE, _WIDTH, rngs)
        self.norm = layer_norm(_WIDTH, _EPS, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.norm(super().__call__(images))


class _Stage(nnx.Module):
    def __init__(self, number: int, rngs: nnx.Rngs) -> None:
        width, is_last = _WIDTH * 2**number, number == len(_DEPTHS) - 1
        # At 224 px the last stage is a single window, so it was trained without a shift.
        shifts = [_WINDOW // 2 if i % 2 and not is_last else 0 for i in range(_DEPTHS[number])]
        self.blocks = nnx.List([_Block(width, shift, rngs) for shift in shifts])
        self.downsample = nnx.Sequential() if is_last else _PatchMerging(width, rngs)


class _PatchMerging(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = layer_norm(4 * width, _EPS, rngs)
        self.reduction = nnx.Linear(4 * width, 2 * width, use_bias=False, rngs=rngs)

    def __call__(self, maps: jax.Array) -> jax.Array:
        squares = to_windows(maps, 2).swapaxes(3, 4)  # The four patches are joined column by column.
        rows = self.reduction(self.norm(squares.reshape(-1, 4 * maps.shape[-1])))
        return rows.reshape(*squares.shape[:3], -1)


class _Block(nnx.Module):
    def __init__(self, width: int, shift: int, rngs: nnx.Rngs) -> None:
        self.norm1 = layer_norm(width, _EPS, rngs)
        self.attn = _WindowAttention(width, shift, rngs)
        self.norm2 = layer_norm(width, _EPS, rngs)
        self.mlp = MLP(width, 4 * width, rngs)

    def __call__(self, maps: jax.Array) -> jax.Array:
        x = (maps + self.attn.in_windows(self.norm1(maps))).reshape(-1, maps.shape[-1])
        return (x + self.mlp(self.norm2(x))).reshape(maps.shape)


class _WindowAttention(Attention):
    def __init__(self, width: int, shift: int, rngs: nnx.Rngs) -> None:
        super().__init__(width, width // _HEAD_WIDTH, rngs)
        self.shift = shift
        self.relative_position_bias_table = nnx.Param(jnp.zeros(((2 * _WINDOW - 1) ** 2, self.num_heads)))

    def in_windows(self, maps: jax.Array) -> jax.Array:
        """Attends within shifted windows of maps [N, H, W, C], which zeros pad to a whole number of windows."""
        n, height, width, channels = maps.shape
        padded = jnp.pad(maps, ((0, 0), (0, -height % _WINDOW), (0, -width % _WINDOW), (0, 0)))
        windows = to_windows(jnp.roll(padded, -self.shift, (1, 2)), _WINDOW)
        bias = jnp.tile(self._bias(padded.shape[1], padded.shape[2]), (n, 1, 1, 1))
        mixed = self(windows.reshape(-1, channels), _WINDOW**2, bias)
        joined = mixed.reshape(windows.shape).swapaxes(2, 3).reshape(padded.shape)
        return jnp.roll(joined, self.shift, (1, 2))[:, :height, :width]

    def _bias(self, height: int, width: int) -> jax.Array:
        """Returns [windows, heads, 49, 49]: a learned value for each offset, and a mask across the shift's seams."""
        row, column = np.divmod(np.arange(_WINDOW**2), _WINDOW)
        offset = (row[:, None] - row + _WINDOW - 1) * (2 * _WINDOW - 1) + column[:, None] - column + _WINDOW - 1
        learned = self.relative_position_bias_table[...][offset].transpose(2, 0, 1)
        wrapped = 2 * (np.arange(height) >= height - self.shift)[:, None] + (np.arange(width) >= width - self.shift)
        region = to_windows(jnp.asarray(wrapped)[None, :, :, None], _WINDOW).reshape(-1, 1, _WINDOW**2, 1)
        return learned + jnp.where(region == region.mT, 0.0, _MASKED)
