"""ResNet-18, with URL's stem or that of timm and torchvision."""

import dataclasses
from typing import NamedTuple

import jax
from flax import nnx

from ifr_jax.backbones.preprocessing import Preprocessing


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
class ResNetArchitecture:
    """A ResNet-18 with one of `STEMS`."""

    stem: str
    size_step = 1

    def __str__(self) -> str:
        return f"ResNet-18 with the {self.stem} stem"


class ResNet18(nnx.Module):
    """A frozen ResNet-18 without its classifier. Layers have their PyTorch names."""

    saw_imagenet: bool = False
    temperature: float | None = None

    def __init__(self, architecture: ResNetArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.preprocessing = preprocessing
        stem = STEMS[architecture.stem]
        self.conv1 = _conv(3, 64, stem.kernel_size, 2, stem.padding, rngs)
        self.bn1 = _norm(64, rngs)
        self.layer1 = _stage(64, 64, 1, rngs)
        self.layer2 = _stage(64, 128, 2, rngs)
        self.layer3 = _stage(128, 256, 2, rngs)
        self.layer4 = _stage(256, 512, 2, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps normalised images [N, size, size, 3] to the last block's maps [N, H, W, 512]."""
        x = nnx.relu(self.bn1(self.conv1(images)))
        if STEMS[self.architecture.stem].max_pool:
            x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return x


class _Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1 = _conv(inputs, outputs, 3, stride, 1, rngs)
        self.bn1 = _norm(outputs, rngs)
        self.conv2 = _conv(outputs, outputs, 3, 1, 1, rngs)
        self.bn2 = _norm(outputs, rngs)
        shrinks = stride > 1
        self.downsample = nnx.List(
            [_conv(inputs, outputs, 1, stride, 0, rngs), _norm(outputs, rngs)] if shrinks else []
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + residual)


def _stage(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.List:
    return nnx.List([_Block(inputs, outputs, stride, rngs), _Block(outputs, outputs, 1, rngs)])


def _conv(inputs: int, outputs: int, size: int, stride: int, padding: int, rngs: nnx.Rngs) -> nnx.Conv:
    # "SAME" would pad a strided convolution on one side only, unlike PyTorch.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=padding, use_bias=False, rngs=rngs)


def _norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, use_running_average=True, epsilon=1e-5, rngs=rngs)
