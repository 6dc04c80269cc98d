"""ResNet-12 and Conv-4 with the tensor names that the code of few-shot papers gives them."""

import re

from ifr_jax.backbones.contract import Checkpoint, Facts
from ifr_jax.backbones.families.timm_resnet import STEM_TENSOR, read_resnet
from ifr_jax.backbones.family import Weights, register_family, unknown_architecture
from ifr_jax.backbones.models.few_shot import NUM_BLOCKS, Conv4Architecture, ResNet12Architecture
from ifr_jax.backbones.renaming import rename
from ifr_jax.storage.arrays import Tensors

_RESNET_NAMES = {rf"^layer{index + 1}(\.0)?\.": f"blocks.{index}." for index in range(NUM_BLOCKS)}
_CONV_NAMES = {r"^(\d)\.0\.": r"blocks.\1.conv1.", r"^(\d)\.1\.": r"blocks.\1.bn1."}


@register_family("ResNet-12 (MetaOptNet, RFS, FEAT, Meta-Baseline)", tensor=r"layer4(\.0)?\.conv3\.weight")
def read_resnet12(weights: Weights) -> Checkpoint:
    """A ResNet-50 has every tensor that could mark this family. Only its stem tells it apart."""
    if any(re.fullmatch(STEM_TENSOR, name) for name in weights.tensors):
        return read_resnet(weights)
    tensors = rename(weights.tensors, _RESNET_NAMES)
    architecture = ResNet12Architecture(_widths(tensors, weights))
    return Checkpoint(tensors, architecture, Facts(architecture.default_preprocessing()))


@register_family("Conv-4 (Prototypical Networks)", tensor=r"3\.1\.running_mean")
def read_conv4(weights: Weights) -> Checkpoint:
    """A convolution's bias only shifts the mean that the norm after it takes away."""
    tensors = dict(rename(weights.tensors, _CONV_NAMES))
    architecture = Conv4Architecture(_widths(tensors, weights))
    for index in range(NUM_BLOCKS):
        bias, mean = f"blocks.{index}.conv1.bias", f"blocks.{index}.bn1.running_mean"
        if bias in tensors and mean in tensors and tensors[mean].shape == tensors[bias].shape:
            tensors[mean] = tensors[mean] - tensors.pop(bias)
    return Checkpoint(tensors, architecture, Facts(architecture.default_preprocessing()))


def _widths(tensors: Tensors, weights: Weights) -> tuple[int, ...]:
    kernels = [f"blocks.{index}.conv1.weight" for index in range(NUM_BLOCKS)]
    if not all(name in tensors and tensors[name].ndim == 4 for name in kernels):
        raise unknown_architecture(weights)
    return tuple(len(tensors[name]) for name in kernels)
