"""What a PyTorch user would write in place of `Classifier`: a linear model on frozen features, or fine-tuning."""

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from ifr_jax.backbones.names import PINNED_REVISIONS, SHORT_NAMES

Predict = Callable[[Sequence[str]], np.ndarray]

_SIDE, _RESNET_CHANNELS = 224, (64, 128, 256, 512)
_BATCH_SIZE = 16
_MAX_STRETCH = 4 / 3
_TIMM_NAMES = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


class Network(nn.Module):
    """A model of transformers that returns its pooled output [N, C], with its image processor."""

    def __init__(self, model: nn.Module, processor: Any) -> None:
        super().__init__()
        self.model, self.processor = model, processor

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixels.contiguous(memory_format=torch.channels_last)).pooler_output.flatten(1)

    def pixels(self, images: Sequence[Image.Image], **options: Any) -> Tensor:
        return self.processor(images=list(images), return_tensors="pt", **options).pixel_values

    @torch.no_grad()
    def embed(self, paths: Sequence[str]) -> Tensor:
        batches = (paths[start : start + _BATCH_SIZE] for start in range(0, len(paths), _BATCH_SIZE))
        return torch.cat([self(self.pixels(read(batch))) for batch in batches])


@dataclasses.dataclass(frozen=True)
class Recipe:
    """AdamW on every weight, with a warm-up and a cosine decay, on random crops and flips.

    Attributes:
        smallest_crop: As a share of the image's area.
        freezes_statistics: Whether BatchNorm keeps the means and variances of pretraining.
    """

    epochs: int = 15
    image_size: int = 168
    learning_rate: float = 3e-4
    head_learning_rate: float = 3e-3
    weight_decay: float = 0.05
    warm_up_share: float = 0.15
    smallest_crop: float = 0.5
    freezes_statistics: bool = False


def read(paths: Sequence[str]) -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path in paths]


def load_network(name: str) -> Network:
    """Returns the network behind a short name, with the preprocessing that is published with it."""
    repository = SHORT_NAMES[name]
    revision = PINNED_REVISIONS[repository]
    transformers.logging.set_verbosity_error()  # It lists each weight of SigLIP's text tower as unused.
    transformers.logging.disable_progress_bar()
    if name == "fast":
        return resnet18_from_timm(load_file(hf_hub_download(repository, "model.safetensors", revision=revision)))
    model_class, processor_class = {
        "accurate": (transformers.Dinov2Model, transformers.BitImageProcessorPil),
        "best": (transformers.SiglipVisionModel, transformers.SiglipImageProcessorPil),
    }[name]
    model = model_class.from_pretrained(repository, revision=revision)
    return Network(model, processor_class.from_pretrained(repository, revision=revision)).eval()


def resnet18_from_timm(weights: dict[str, Tensor]) -> Network:
    """Returns transformers' ResNet with timm's weights, and timm's preprocessing for `resnet18.a1_in1k`."""

    def renamed(name: str) -> str:
        for pattern, replacement in _TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=list(_RESNET_CHANNELS))
    model = transformers.ResNetModel(config)
    model.load_state_dict({renamed(name): tensor for name, tensor in weights.items() if not name.startswith("fc.")})
    return Network(model, resnet_processor(_SIDE)).to(memory_format=torch.channels_last).eval()


def resnet_processor(side: int) -> Any:
    return transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": side},
        crop_pct=0.95,
        resample=Image.Resampling.BICUBIC,
        image_mean=transformers.image_utils.IMAGENET_DEFAULT_MEAN,
        image_std=transformers.image_utils.IMAGENET_DEFAULT_STD,
    )


def fit_linear(network: Network, paths: Sequence[str], labels: Sequence[int]) -> Predict:
    """Fits scikit-learn's logistic regression, at its default penalty, to the pooled outputs."""
    regression = LogisticRegression(max_iter=1000).fit(network.embed(paths).numpy(), labels)
    return lambda queries: regression.predict(network.embed(queries).numpy())


def fine_tune(
    pretrained: Network, paths: Sequence[str], labels: Sequence[int], recipe: Recipe | None = None
) -> Predict:
    """Trains a copy of a ResNet-18 under a new linear head. The labels count from 0."""
    recipe, rng = recipe or Recipe(), np.random.default_rng(0)
    images, targets = read(paths), torch.tensor(labels)
    network = copy.deepcopy(pretrained).train(not recipe.freezes_statistics)
    network.processor = resnet_processor(recipe.image_size)
    head = nn.Linear(_RESNET_CHANNELS[-1], max(labels) + 1)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)

    num_batches = math.ceil(len(images) / _BATCH_SIZE)
    groups = [{"params": network.parameters()}, {"params": head.parameters(), "lr": recipe.head_learning_rate}]
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
    num_steps = recipe.epochs * num_batches
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, int(recipe.warm_up_share * num_steps), num_steps)
    for _ in range(recipe.epochs):
        for batch in np.array_split(rng.permutation(len(images)), num_batches):
            views = [random_view(images[index], recipe, rng) for index in batch]
            optimizer.zero_grad()
            functional.cross_entropy(head(network(network.pixels(views, do_resize=False))), targets[batch]).backward()
            optimizer.step()
            schedule.step()
    network.eval()
    return lambda queries: head(network.embed(queries)).argmax(dim=1).numpy()


def random_view(image: Image.Image, recipe: Recipe, rng: np.random.Generator) -> Image.Image:
    """Returns a crop of random area, shape and place, resized for the network and mirrored half of the time."""
    area = rng.uniform(recipe.smallest_crop, 1) * image.width * image.height
    ratio = _MAX_STRETCH ** rng.uniform(-1, 1)
    width, height = min(math.sqrt(area * ratio), image.width), min(math.sqrt(area / ratio), image.height)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    box = (left, top, left + width, top + height)
    view = image.resize((recipe.image_size,) * 2, Image.Resampling.BICUBIC, box)
    return view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else view
