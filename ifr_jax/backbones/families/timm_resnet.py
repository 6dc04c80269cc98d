"""ResNet-18 with the tensor names of timm, torchvision and URL."""

from ifr_jax.backbones.contract import Checkpoint, Facts
from ifr_jax.backbones.family import Weights, register_family
from ifr_jax.backbones.models.resnet import STEMS, ResNetArchitecture
from ifr_jax.backbones.recognition import apply_timm_config


@register_family("ResNet-18 (URL, timm, torchvision)", config={"architecture": "resnet18"}, tensor=r"layer1\..*")
def read_resnet(weights: Weights) -> Checkpoint:
    """The first kernel's size tells URL's network, which was trained on a benchmark's classes, from ImageNet's."""
    first_kernel = weights.tensors.get("conv1.weight")
    is_urls = first_kernel is not None and first_kernel.shape[-1:] == (STEMS["url"].kernel_size,)
    architecture = ResNetArchitecture("url" if is_urls else "imagenet")
    facts = Facts(architecture.default_preprocessing(), saw_imagenet=not is_urls)
    return Checkpoint(weights.tensors, architecture, apply_timm_config(facts, weights, with_resizing=False))
