"""The architectures that load, and what a checkpoint must say of itself to become a backbone."""

from typing import Any, NamedTuple

from flax import nnx

from ifr_jax.backbones.preprocessing import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, Preprocessing
from ifr_jax.backbones.resnet import ResNet18, ResNetArchitecture
from ifr_jax.backbones.swin import Swin, SwinArchitecture
from ifr_jax.backbones.tensors import fill
from ifr_jax.backbones.vit import ViT, ViTArchitecture
from ifr_jax.core.errors import InputError
from ifr_jax.storage.arrays import Tensors

Architecture = ResNetArchitecture | ViTArchitecture | SwinArchitecture
Pretrained = ResNet18 | ViT | Swin

MODULES: dict[type[Architecture], Any] = {ResNetArchitecture: ResNet18, ViTArchitecture: ViT, SwinArchitecture: Swin}

SUPPORTED = (
    "Supported: ResNet-18 (URL, timm, torchvision); ViT tiny, small and base (FewTURE, DINO, iBOT, timm); "
    "Hugging Face's ViT and DINOv2; Swin-Tiny (FewTURE, iBOT)."
)


class Checkpoint(NamedTuple):
    """A backbone's tensors, under its module's names, and what is known of them."""

    tensors: Tensors
    architecture: Architecture
    preprocessing: Preprocessing
    saw_imagenet: bool
    temperature: float | None = None


def build(checkpoint: Checkpoint, source: str) -> Pretrained:
    """Returns the checkpoint's module, or refuses tensors or an image size that do not fit it."""
    architecture, preprocessing = checkpoint.architecture, checkpoint.preprocessing
    check_image_size(architecture, preprocessing.image_size)
    backbone = nnx.eval_shape(lambda: MODULES[type(architecture)](architecture, preprocessing, rngs=nnx.Rngs(0)))
    try:
        fill(backbone, checkpoint.tensors)
    except InputError as error:
        raise InputError(f"The weights in {source} do not fit a {architecture}. Tensors {error}. {SUPPORTED}") from None
    backbone.saw_imagenet, backbone.temperature = checkpoint.saw_imagenet, checkpoint.temperature
    return backbone


def check_image_size(architecture: Architecture, size: int) -> None:
    """Refuses a side that the architecture cannot take."""
    step = architecture.size_step
    if size % step:
        sizes = [n for n in range(MIN_IMAGE_SIZE, MAX_IMAGE_SIZE + 1) if n % step == 0]
        nearest = " or ".join(str(n) for n in sizes if abs(n - size) < step)
        raise InputError(
            f"A {architecture} cannot take image_size {size}; "
            f"use a multiple of {step} from {sizes[0]} to {sizes[-1]}, such as {nearest}."
        )
