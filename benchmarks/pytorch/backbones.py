"""Backbones in plain PyTorch, from tensors under our layers' names.

The ResNets are at PyTorch's best on a CPU: oneDNN, channels last and BatchNorm folded. TSA runs on them. The
transformers use its fused attention.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.pytorch.methods import count_classes, logits_of

_SHRINKING_BLOCKS = ("layer2.0", "layer3.0", "layer4.0")
_INIT_SCALE = 1e-4
_CPU_QUERY_BATCH = 16  # So that the maps stay in the cache. An accelerator takes all the queries at once.


class FoldedResNet:
    """From tensors with torchvision's names: of any depth, with either stem and either kind of block."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.layers = {}
        for name in (key.removesuffix(".weight") for key, tensor in weights.items() if tensor.ndim == 4):
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + 1e-5).rsqrt()
            kernel = (scale[:, None, None, None] * weights[f"{name}.weight"]).to(memory_format=torch.channels_last)
            self.layers[name] = kernel, weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"], scale
        blocks = [name.removesuffix(".conv2") for name in self.layers if name.endswith(".conv2")]
        self.block_names = sorted(blocks, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])

    def __call__(self, images: Tensor) -> Tensor:
        """Maps normalised images [N, 3, size, size] to the last maps."""
        return self.blocks(self.stem(images), {})

    def stem(self, images: Tensor) -> Tensor:
        kernel, bias, _ = self.layers["conv1"]
        if kernel.shape[-1] == 5:
            return functional.conv2d(images, kernel, bias, stride=2, padding=1).relu_()
        return functional.max_pool2d(functional.conv2d(images, kernel, bias, stride=2, padding=3).relu_(), 3, 2, 1)

    def blocks(self, x: Tensor, adapters: Mapping[str, Tensor]) -> Tensor:
        def layer(x: Tensor, name: str, stride: int = 1) -> Tensor:
            kernel, bias, scale = self.layers[name]
            y = functional.conv2d(
                x, kernel, bias, stride, padding=kernel.shape[-1] // 2, groups=x.shape[1] // kernel.shape[1]
            )
            if name in adapters:
                y += functional.conv2d(x, scale[:, None, None, None] * adapters[name], stride=stride)
            return y

        for block in self.block_names:
            stride = 2 if block in _SHRINKING_BLOCKS else 1
            skip = layer(x, f"{block}.downsample.0", stride) if f"{block}.downsample.0" in self.layers else x
            if f"{block}.conv3" in self.layers:
                hidden = layer(layer(x, f"{block}.conv1").relu_(), f"{block}.conv2", stride).relu_()
                residual = layer(hidden, f"{block}.conv3")
            else:
                residual = layer(layer(x, f"{block}.conv1", stride).relu_(), f"{block}.conv2")
            x = residual.add_(skip).relu_()
        return x


def fit_tsa(resnet: FoldedResNet, images: Tensor, labels: Tensor, num_steps: int = 40) -> Callable[[Tensor], Tensor]:
    """Adapts TSA at its default rates; returns the function from query images to logits."""
    shapes = {name: kernel.shape[:2] for name, (kernel, _, _) in resnet.layers.items() if kernel.shape[-1] == 3}
    identity = functools.partial(torch.eye, dtype=images.dtype, device=images.device)
    adapters = {
        name: (_INIT_SCALE * identity(*shape))[..., None, None].requires_grad_() for name, shape in shapes.items()
    }
    weight = identity(max(len(kernel) for kernel, _, _ in resnet.layers.values())).requires_grad_()
    stems, num_classes = resnet.stem(images), count_classes(labels)

    def embed(stems: Tensor) -> Tensor:
        return resnet.blocks(stems, adapters).mean(dim=(2, 3)) @ weight

    optimizer = torch.optim.Adadelta([{"params": list(adapters.values()), "lr": 0.5}, {"params": [weight], "lr": 1.0}])
    for _ in range(num_steps):
        optimizer.zero_grad()
        vectors = embed(stems)
        functional.cross_entropy(logits_of(vectors, vectors, labels, num_classes), labels).backward()
        optimizer.step()

    @torch.no_grad()
    def predict(queries: Tensor) -> Tensor:
        batches = queries.split(_CPU_QUERY_BATCH) if queries.is_cpu else [queries]
        vectors = torch.cat([embed(resnet.stem(batch)) for batch in batches])
        return logits_of(vectors, embed(stems), labels, num_classes)

    return predict


_SWIN_DEPTHS = (2, 2, 6, 2)
_SWIN_EPS = 1e-6
_HEAD_WIDTH = 32
_WINDOW = 7
_MASKED = -100.0  # Added to the logits of pairs across a shifted window's seam.


class _Transformer:
    """The layers that both networks have, each found by its name."""

    def __init__(self, weights: Mapping[str, Tensor], eps: float) -> None:
        self.weights, self.eps = weights, eps

    def patches(self, images: Tensor) -> Tensor:
        """Maps images [N, 3, size, size] to embedded patches [N, H, W, C]."""
        kernel, bias = self.weights["patch_embed.proj.weight"], self.weights["patch_embed.proj.bias"]
        return functional.conv2d(images, kernel, bias, stride=kernel.shape[-1]).permute(0, 2, 3, 1)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x: Tensor, name: str) -> Tensor:
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, scale.shape, scale, shift, self.eps)

    def attention(self, tokens: Tensor, name: str, num_heads: int, bias: Tensor | None = None) -> Tensor:
        """Maps tokens [runs, length, C] to the same."""
        query, key, value = self.linear(tokens, f"{name}.qkv").unflatten(2, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        return self.linear(mixed.transpose(1, 2).flatten(2), f"{name}.proj")

    def mlp(self, x: Tensor, name: str) -> Tensor:
        return self.linear(functional.gelu(self.linear(x, f"{name}.fc1")), f"{name}.fc2")


class TorchViT(_Transformer):
    """A ViT, with layer scale if the weights have it.

    Attributes:
        grid_offset: As in `ViTArchitecture`. It matters only for images of another size than the stored positions'.
    """

    def __init__(self, weights: Mapping[str, Tensor], num_heads: int, eps: float, grid_offset: float) -> None:
        super().__init__(weights, eps)
        self.num_heads, self.grid_offset = num_heads, grid_offset
        self.blocks = [name.removesuffix(".norm1.weight") for name in weights if name.endswith(".norm1.weight")]
        self.blocks.sort(key=lambda name: int(name.removeprefix("blocks.")))

    def __call__(self, images: Tensor) -> Tensor:
        """Maps normalised images [N, 3, size, size] to the last maps [N, C, H, W]."""
        patches = self.tokens(images)[:, 1:]
        return patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))

    def tokens(self, images: Tensor) -> Tensor:
        """Returns the class token and the patches' [N, 1 + P, C], after the last norm."""
        patches = self.patches(images)
        side = patches.shape[1]
        first = (self.weights["cls_token"] + self.weights["pos_embed"][:, :1]).expand(len(images), -1, -1)
        x = torch.cat([first, patches.flatten(1, 2) + self._positions(side)], dim=1)
        for block in self.blocks:
            attended = self.attention(self.norm(x, f"{block}.norm1"), f"{block}.attn", self.num_heads)
            x = self._add_branch(x, attended, f"{block}.ls1")
            x = self._add_branch(x, self.mlp(self.norm(x, f"{block}.norm2"), f"{block}.mlp"), f"{block}.ls2")
        return self.norm(x, "norm")

    def _add_branch(self, x: Tensor, branch: Tensor, layer_scale: str) -> Tensor:
        gamma = self.weights.get(f"{layer_scale}.gamma")
        return x + branch if gamma is None else torch.addcmul(x, gamma, branch)

    def _positions(self, side: int) -> Tensor:
        """Returns the patches' position embeddings [1, side x side, C]."""
        positions = self.weights["pos_embed"][:, 1:]
        stored = math.isqrt(positions.shape[1])
        if side == stored:
            return positions
        grid = positions.mT.unflatten(2, (stored, stored))
        if self.grid_offset:
            resized = functional.interpolate(grid, scale_factor=(side + self.grid_offset) / stored, mode="bicubic")
        else:
            resized = functional.interpolate(grid, size=side, mode="bicubic")
        return resized.flatten(2).mT


class TorchSwin(_Transformer):
    """Swin-Tiny. It keeps each block's attention bias from the first batch of each image size."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__(weights, _SWIN_EPS)
        self._biases: dict[tuple[str, int], Tensor] = {}

    def __call__(self, images: Tensor) -> Tensor:
        """Maps normalised images [N, 3, size, size] to the last maps [N, C, H, W]."""
        x = self.norm(self.patches(images), "patch_embed.norm")
        for stage, depth in enumerate(_SWIN_DEPTHS):
            is_last = stage == len(_SWIN_DEPTHS) - 1
            for index in range(depth):
                block = f"layers.{stage}.blocks.{index}"
                shift = _WINDOW // 2 if index % 2 and not is_last else 0
                x = x + self._attend_in_windows(self.norm(x, f"{block}.norm1"), f"{block}.attn", shift)
                x = x + self.mlp(self.norm(x, f"{block}.norm2"), f"{block}.mlp")
            if not is_last:
                x = self._merge_patches(x, f"layers.{stage}.downsample")
        return self.norm(x, "norm").permute(0, 3, 1, 2)

    def _merge_patches(self, maps: Tensor, name: str) -> Tensor:
        joined = _squares(maps, 2).transpose(3, 4).flatten(3)  # Column by column.
        return self.linear(self.norm(joined, f"{name}.norm"), f"{name}.reduction")

    def _attend_in_windows(self, maps: Tensor, name: str, shift: int) -> Tensor:
        num_images, side, _, channels = maps.shape
        if padding := -side % _WINDOW:
            maps = functional.pad(maps, (0, 0, 0, padding, 0, padding))
        if (name, side) not in self._biases:
            self._biases[name, side] = self._bias(name, side + padding, shift)
        bias = self._biases[name, side]
        if shift:
            maps, bias = maps.roll((-shift, -shift), (1, 2)), bias.repeat(num_images, 1, 1, 1)
        windows = _squares(maps, _WINDOW)
        mixed = self.attention(windows.reshape(-1, _WINDOW**2, channels), name, channels // _HEAD_WIDTH, bias)
        joined = mixed.reshape(windows.shape).transpose(2, 3).reshape(maps.shape)
        if shift:
            joined = joined.roll((shift, shift), (1, 2))
        return joined[:, :side, :side]

    def _bias(self, name: str, side: int, shift: int) -> Tensor:
        """Returns [1, heads, 49, 49], or with a shift one such bias for each window of an image."""
        table = self.weights[f"{name}.relative_position_bias_table"]
        places = torch.arange(_WINDOW**2, device=table.device)
        rows, columns = (x[:, None] - x + _WINDOW - 1 for x in (places // _WINDOW, places % _WINDOW))
        learned = table[rows * (2 * _WINDOW - 1) + columns].permute(2, 0, 1)[None].contiguous()
        if not shift:
            return learned
        wrapped = torch.arange(side, device=table.device) >= side - shift
        regions = _squares((2 * wrapped[:, None] + wrapped)[None, :, :, None], _WINDOW).reshape(-1, 1, _WINDOW**2, 1)
        return learned + _MASKED * (regions != regions.mT).to(table.dtype)


def _squares(maps: Tensor, size: int) -> Tensor:
    """Cuts maps [N, H, W, C] into squares [N, H / size, W / size, size, size, C]."""
    return maps.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
