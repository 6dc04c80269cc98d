"""ResNet-18, with URL's stem or that of timm and torchvision."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ifr_jax.backbones.convolutions import Strided, Winograd, tiles
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.core.errors import InputError, check_choice, check_integer
from ifr_jax.core.linear import project
from ifr_jax.core.stages import Stages

_MIN_TUNED_SIZE = 80  # Below this the last maps are smaller than Winograd's tiles.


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
    """A ResNet-18 with one of `STEMS`, and `width` channels in its first stage."""

    stem: str
    width: int = 64
    size_step = 1

    def __post_init__(self) -> None:
        check_choice("stem", self.stem, STEMS)
        check_integer("width", self.width, minimum=1)

    @property
    def channels(self) -> int:
        return 8 * self.width

    def __str__(self) -> str:
        return f"ResNet-18 with the {self.stem} stem" + ("" if self.width == 64 else f" and width {self.width}")


class ResNet18(nnx.Module):
    """A frozen ResNet-18 without its classifier. Layers have their PyTorch names."""

    saw_imagenet: bool = False
    temperature: float | None = None
    _one_at_a_time: bool = False

    def __init__(self, architecture: ResNetArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.preprocessing = preprocessing
        stem, width = STEMS[architecture.stem], architecture.width
        self.conv1 = _conv(3, width, stem.kernel_size, 2, stem.padding, rngs)
        self.bn1 = _norm(width, rngs)
        self.layer1 = _stage(width, width, 1, rngs)
        self.layer2 = _stage(width, 2 * width, 2, rngs)
        self.layer3 = _stage(2 * width, 4 * width, 2, rngs)
        self.layer4 = _stage(4 * width, 8 * width, 2, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps normalised images [N, size, size, 3] to the last block's maps [N, H, W, C]."""
        return self.block_outputs(images)[-1]

    def block_outputs(self, images: jax.Array) -> list[jax.Array]:
        """Returns the maps of each of the eight blocks. Under `jit`, those left unused cost nothing."""
        early = self._early(lambda x: _outputs(self._blocks()[:4], self.stem(x)), images)
        return early + _outputs(self._blocks()[4:], early[-1])

    def stages(self, images: jax.Array) -> Stages:
        """Returns what Pyramid reads."""
        return Stages.of_blocks(self.block_outputs(images))

    def stem(self, images: jax.Array) -> jax.Array:
        """Applies the layers before the blocks."""
        if images.ndim != 4 or images.shape[-1] != 3:
            raise InputError(f"A ResNet takes normalised images [N, size, size, 3], not shape {images.shape}.")
        x = nnx.relu(self.bn1(self.conv1(images)))
        if not STEMS[self.architecture.stem].max_pool:
            return x
        # On a CPU this is several times as fast as `nnx.max_pool`. After a ReLU, padding by zeros changes nothing.
        return functools.reduce(jnp.maximum, jax.tree.leaves(tiles(x, 3, 2)))

    def adapter_shapes(self) -> list[tuple[int, int]]:
        """Returns the input and output channels of the blocks' sixteen 3 x 3 convolutions."""
        return [(conv.in_features, conv.out_features) for b in self._blocks() for conv in (b.conv1, b.conv2)]

    def adapted(self, x: jax.Array, adapters: Sequence[jax.Array]) -> jax.Array:
        """Applies the blocks to the stem's output, with a 1 x 1 convolution beside each of those."""
        triples = zip(self._blocks(), adapters[::2], adapters[1::2], strict=True)
        blocks = [functools.partial(block, first=first, second=second) for block, first, second in triples]
        return _outputs(blocks[4:], self._early(lambda x: _outputs(blocks[:4], x)[-1], x))[-1]

    def tuned_for_device(self, image_size: int) -> "ResNet18":
        """Returns a network with the same outputs. On a CPU it is quicker, and takes some seconds to compile."""
        if jax.default_backend() != "cpu" or image_size < _MIN_TUNED_SIZE or not self.bn1.use_running_average:
            return self
        tuned = nnx.clone(self)
        tuned._one_at_a_time = True
        for block in tuned._blocks():
            block.conv1, block.conv2 = (Strided if block.downsample else Winograd)(block.conv1), Winograd(block.conv2)
        return tuned

    def _early(self, layers: Callable[[jax.Array], Any], x: jax.Array) -> Any:
        """Applies layers whose maps are so large that only one image's stay in a CPU's cache."""
        return jax.tree.map(lambda y: y[:, 0], jax.lax.map(layers, x[:, None])) if self._one_at_a_time else layers(x)

    def _blocks(self) -> list["_Block"]:
        return [*self.layer1, *self.layer2, *self.layer3, *self.layer4]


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

    def __call__(self, x: jax.Array, first: jax.Array | None = None, second: jax.Array | None = None) -> jax.Array:
        residual = self.bn2(_beside(self.conv2, second, nnx.relu(self.bn1(_beside(self.conv1, first, x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + residual)


def _outputs(blocks: Sequence[Callable[[jax.Array], jax.Array]], x: jax.Array) -> list[jax.Array]:
    return list(itertools.accumulate(blocks, lambda x, block: block(x), initial=x))[1:]


def _beside(conv: nnx.Conv, adapter: jax.Array | None, x: jax.Array) -> jax.Array:
    """Adds to a convolution's output that of a 1 x 1 convolution of the same stride, if there is one."""
    y = conv(x)
    if adapter is None:
        return y
    rows = x[:, :: conv.strides, :: conv.strides].reshape(-1, x.shape[-1])
    return y + project(rows, adapter).reshape(y.shape)


def _stage(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.List:
    return nnx.List([_Block(inputs, outputs, stride, rngs), _Block(outputs, outputs, 1, rngs)])


def _conv(inputs: int, outputs: int, size: int, stride: int, padding: int, rngs: nnx.Rngs) -> nnx.Conv:
    # "SAME" would pad a strided convolution on one side only, unlike PyTorch.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=padding, use_bias=False, rngs=rngs)


def _norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, use_running_average=True, momentum=0.9, epsilon=1e-5, rngs=rngs)
