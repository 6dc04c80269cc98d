"""ResNet-18, with URL's stem or that of timm and torchvision."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from ifr_jax.backbones.contract import Architecture, Backbone
from ifr_jax.backbones.networks import register_network
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.fields import setting
from ifr_jax.runtime import convolutions
from ifr_jax.runtime.kernels import apply_in_cache
from ifr_jax.runtime.precision import callers_precision

_USUAL_WIDTH = 64


class Stem(NamedTuple):
    """The layers before the residual blocks, and the input that weights with this stem usually expect."""

    kernel_size: int
    padding: int
    max_pool: bool
    preprocessing: Preprocessing


# Both give 6 x 6 maps at their default size. URL trains its multi-domain network with padding 2, but its
# evaluation and IFR's build it with 1, so 1 gives the published figures.
STEMS = {
    "url": Stem(5, 1, False, Preprocessing(84, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "aligned")),
    "imagenet": Stem(7, 3, True, Preprocessing(168)),
}


@dataclasses.dataclass(frozen=True)
class ResNetArchitecture(Architecture):
    """A ResNet-18 with one of `STEMS`, and `width` channels in its first stage."""

    section = "resnet"

    stem: str = setting("url", choices=STEMS)
    width: int = setting(_USUAL_WIDTH, minimum=1)

    @property
    def channels(self) -> int:
        return 8 * self.width

    def default_preprocessing(self) -> Preprocessing:
        return STEMS[self.stem].preprocessing

    def __str__(self) -> str:
        usual = f"ResNet-18 with the {self.stem} stem"
        return usual if self.width == _USUAL_WIDTH else f"{usual} and width {self.width}"


@register_network(ResNetArchitecture)
class ResNet18(Backbone):
    """A frozen ResNet-18 without its classifier. Layers have their PyTorch names."""

    architecture: ResNetArchitecture
    _is_for_device = False

    def __init__(self, architecture: ResNetArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        stem, width = STEMS[architecture.stem], architecture.width
        self.conv1 = _conv(3, width, stem.kernel_size, 2, stem.padding, rngs)
        self.bn1 = _norm(width, rngs)
        self.layer1 = _stage(width, width, 1, rngs)
        self.layer2 = _stage(width, 2 * width, 2, rngs)
        self.layer3 = _stage(2 * width, 4 * width, 2, rngs)
        self.layer4 = _stage(4 * width, architecture.channels, 2, rngs)

    def _outputs(self, images: jax.Array) -> Outputs:
        blocks = self.block_outputs(images)
        stages = tuple(Stage(second, midway=first) for first, second in zip(blocks[::2], blocks[1::2], strict=True))
        return Outputs(blocks[-1], stages=stages)

    @callers_precision()
    def block_outputs(self, images: jax.Array) -> list[jax.Array]:
        """Returns the maps of each of the eight blocks. Under `jit`, those left unused cost nothing."""
        early = apply_in_cache(self._large_maps, images) if self._is_for_device else self._large_maps(images)
        return early + _run_blocks([*self.layer3, *self.layer4], early[-1])

    def for_device(self, image_size: int) -> "ResNet18":
        if not (convolutions.are_quicker(image_size) and self.bn1.use_running_average):
            return self
        quick = nnx.clone(self)
        quick._is_for_device = True
        for block in (*quick.layer1, *quick.layer2, *quick.layer3, *quick.layer4):
            block.conv1, block.conv2 = convolutions.as_products(block.conv1), convolutions.as_products(block.conv2)
        return quick

    def _large_maps(self, images: jax.Array) -> list[jax.Array]:
        """Returns the outputs of the first two stages' blocks."""
        x = nnx.relu(self.bn1(self.conv1(images)))
        if STEMS[self.architecture.stem].max_pool:
            x = convolutions.max_pool(x)
        return _run_blocks([*self.layer1, *self.layer2], x)


class _Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1: Any = _conv(inputs, outputs, 3, stride, 1, rngs)
        self.bn1 = _norm(outputs, rngs)
        self.conv2: Any = _conv(outputs, outputs, 3, 1, 1, rngs)
        self.bn2 = _norm(outputs, rngs)
        shrinks = stride > 1
        self.downsample = nnx.List(
            [_conv(inputs, outputs, 1, stride, 0, rngs), _norm(outputs, rngs)] if shrinks else []
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nnx.relu(self.bn1(self.conv1(x)))
        residual = self.bn2(self.conv2(hidden))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + residual)


def _run_blocks(blocks: Sequence[_Block], x: jax.Array) -> list[jax.Array]:
    outputs = []
    for block in blocks:
        x = block(x)
        outputs.append(x)
    return outputs


def _stage(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.List:
    return nnx.List([_Block(inputs, outputs, stride, rngs), _Block(outputs, outputs, 1, rngs)])


def _conv(inputs: int, outputs: int, size: int, stride: int, padding: int, rngs: nnx.Rngs) -> nnx.Conv:
    # "SAME" would pad a strided convolution on one side only, unlike PyTorch.
    layer = convolutions.WindowConv if size == 3 else nnx.Conv
    return layer(inputs, outputs, (size, size), stride, padding=padding, use_bias=False, rngs=rngs)


def _norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, use_running_average=True, momentum=0.9, epsilon=1e-5, rngs=rngs)
