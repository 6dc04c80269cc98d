"""ResNets at PyTorch's best on a CPU (oneDNN, channels last, BatchNorm folded), and TSA on them."""

import functools
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import count_classes, logits_of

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
