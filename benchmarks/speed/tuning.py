"""One step of fine-tuning every parameter, on clean and distorted images."""

import inspect
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import baseline
from benchmarks.speed.episode import Episode, torch_weights
from benchmarks.timing import Row, medians
from benchmarks.transformer_baseline import TorchViT
from ifr_jax import Support, load_backbone
from ifr_jax.backbones.contract import Backbone
from ifr_jax.methods import Finetune
from ifr_jax.runtime.devices import working_bytes

_NUM_STEPS = 3

Network = Callable[[dict[str, Tensor], Tensor], Tensor]


def compare(name: str, backbone: Backbone, network: Network, labels: np.ndarray) -> Row:
    """PyTorch has channels last and its fused Adam, and is spared the distortion."""
    size, num_classes = backbone.preprocessing.image_size, int(labels.max()) + 1
    images = np.random.default_rng(0).normal(size=(len(labels), size, size, 3)).astype(np.float32)
    both, targets = torch.tensor(np.concatenate([images, images[:, :, ::-1]])).permute(0, 3, 1, 2), torch.tensor(labels)
    weights = {
        key: (tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor)
        for key, tensor in torch_weights(backbone).items()
    }
    optimizer = torch.optim.Adam([w.requires_grad_() for key, w in weights.items() if "running" not in key], fused=True)

    def theirs() -> None:
        for _ in range(_NUM_STEPS):
            optimizer.zero_grad()
            clean, distorted = network(weights, both).chunk(2)
            functional.cross_entropy(baseline.logits_of(distorted, clean, targets, num_classes), targets).backward()
            optimizer.step()

    support = jax.device_put(Support(images, labels, num_classes))
    method, idle = (Finetune(num_steps=steps).for_backbone(backbone) for steps in (_NUM_STEPS, 0))
    program, last_pass = (jax.jit(Finetune.fit).lower(one, support).compile() for one in (method, idle))
    times = medians(theirs, lambda: program(method, support), lambda: last_pass(idle, support), repeats=3)
    note = f"Takes {working_bytes(program) / 1e9:.1f} GB"
    work = f"A `finetune` step of {name}, {len(labels)} images"
    return Row(work, times[0] / _NUM_STEPS, (times[1] - times[2]) / _NUM_STEPS, note)


def rows(episode: Episode) -> Iterator[Row]:
    resnet = inspect.unwrap(baseline.resnet18)  # It is decorated to keep no gradients.
    yield compare("ResNet-18", episode.backbone, lambda w, x: resnet(w, x).mean((2, 3)), episode.labels)
    vit = load_backbone("accurate")
    design = [getattr(vit.architecture, name) for name in ("num_heads", "eps", "grid_offset")]
    yield compare("DINOv2-small", vit, lambda w, x: TorchViT(w, *design).tokens(x)[:, 0], episode.labels)
