"""ResNets as the `transformers` library saves them."""

from collections.abc import Mapping
from typing import Any

from ifr_jax.backbones.contract import Checkpoint
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.image_processor import CLASS_DEFAULTS
from ifr_jax.backbones.models.resnet import NUM_STAGES, ResNetArchitecture
from ifr_jax.backbones.pretrained import following_config, pretrained_facts
from ifr_jax.backbones.renaming import rename
from ifr_jax.errors import InputError

_MAX_CONVOLUTIONS_PER_BLOCK = 3

_TORCHVISION_NAMES = {
    r"^resnet\.": "",
    r"^embedder\.embedder": "layer.0",
    **{rf"^encoder\.stages\.{index}\.layers": f"layer{index + 1}" for index in range(NUM_STAGES)},
    **{rf"layer\.{index}\.convolution": f"conv{index + 1}" for index in range(_MAX_CONVOLUTIONS_PER_BLOCK)},
    **{rf"layer\.{index}\.normalization": f"bn{index + 1}" for index in range(_MAX_CONVOLUTIONS_PER_BLOCK)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


@register_family("ResNet (transformers)", config={"model_type": "resnet"}, tensor=r"(resnet\.)?embedder\.embedder\..*")
def read_transformers_resnet(weights: Weights) -> Checkpoint:
    """These models use ConvNeXt's image processor."""
    with following_config(weights) as config:
        tensors = rename(weights.tensors, _TORCHVISION_NAMES)
        return Checkpoint(tensors, _architecture(config), pretrained_facts(weights, CLASS_DEFAULTS["ConvNext"]))


def _architecture(config: Mapping[str, Any]) -> ResNetArchitecture:
    if config.get("hidden_act", "relu") != "relu":
        raise InputError(f"its hidden_act is {config['hidden_act']!r}, and only 'relu' is supported")
    if config.get("downsample_in_first_stage"):
        raise InputError("it sets downsample_in_first_stage, which is not supported")
    architecture = ResNetArchitecture(
        stem="imagenet",
        width=config["embedding_size"],
        block=config["layer_type"],
        depths=tuple(config["depths"]),
        strides_early=config["layer_type"] == "bottleneck" and bool(config.get("downsample_in_bottleneck")),
    )
    if tuple(config["hidden_sizes"]) != architecture.widths:
        raise InputError(f"its hidden_sizes are {config['hidden_sizes']}, and only {architecture.widths} are supported")
    return architecture
