"""ResNets of any depth, with URL's stem or that of timm, torchvision and `transformers`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx

from ifr_jax.backbones.contract import Architecture, Backbone
from ifr_jax.backbones.models.layers import batch_norm, conv, stages_of, with_products
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import register_network
from ifr_jax.core.outputs import Outputs, Stage
from ifr_jax.errors import InputError
from ifr_jax.fields import setting
from ifr_jax.runtime import kernels
from ifr_jax.runtime.kernels import GROUP_SIZE, apply_in_cache
from ifr_jax.runtime.precision import callers_precision

NUM_STAGES = 4
_BOTTLENECK_EXPANSION = 4

_USUAL_WIDTH = 64
# The least side of maps for which one image, or a group of images, gives enough rows for a quick matrix product.
_MIN_SINGLE_SIDE, _MIN_GROUPED_SIDE = 20, 14
_CONVOLUTIONS_PER_BLOCK = {"basic": 2, "bottleneck": 3}


class Stem(NamedTuple):
    """The layers before the residual blocks, and the input that weights with this stem usually expect."""

    kernel_size: int
    padding: int
    max_pool: bool
    preprocessing: Preprocessing

    def side(self, image_size: int) -> int:
        """Returns the side of the stem's output, for images of this size."""
        convolved = (image_size + 2 * self.padding - self.kernel_size) // 2 + 1
        return math.ceil(convolved / 2) if self.max_pool else convolved


# Both give 6 x 6 maps at their default size. URL trains its multi-domain network with padding 2, but its
# evaluation and IFR's build it with 1, so 1 gives the published figures.
STEMS = {
    "url": Stem(5, 1, False, Preprocessing(84, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "aligned")),
    "imagenet": Stem(7, 3, True, Preprocessing(168)),
}


@dataclasses.dataclass(frozen=True)
class ResNetArchitecture(Architecture):
    """A ResNet (He et al., 2016), by default ResNet-18.

    Attributes:
        stem: One of `STEMS`.
        width: The stem's channels. The first stage has as many, or with bottlenecks four times as many.
        depths: The blocks in each of the four stages.
        widening: Multiplies the channels inside a bottleneck, as in a Wide ResNet or a ResNeXt.
        groups: Of a bottleneck's 3 x 3 convolution, as in a ResNeXt.
        strides_early: Whether a bottleneck shrinks the maps in its first convolution, as in the paper, or its second.
    """

    section = "resnet"

    stem: str = setting("url", choices=STEMS)
    width: int = setting(_USUAL_WIDTH, minimum=1)
    block: str = setting("basic", choices=_CONVOLUTIONS_PER_BLOCK)
    depths: tuple[int, ...] = setting((2, 2, 2, 2), minimum=1)
    widening: int = setting(1, minimum=1)
    groups: int = setting(1, minimum=1)
    strides_early: bool = setting(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.depths) != NUM_STAGES:
            raise InputError(f"A ResNet needs {NUM_STAGES} depths, not {self.depths}.")
        if self.block == "basic" and (self.widening > 1 or self.groups > 1 or self.strides_early):
            raise InputError("A ResNet's widening, groups and strides_early need the block 'bottleneck'.")
        if self.width * self.widening % self.groups:
            raise InputError(f"A ResNet's groups must divide its width times its widening, which {self.groups} do not.")

    @property
    def widths(self) -> tuple[int, ...]:
        """The channels of each stage's maps."""
        expansion = _BOTTLENECK_EXPANSION if self.block == "bottleneck" else 1
        return tuple(expansion * self.width * 2**stage for stage in range(NUM_STAGES))

    @property
    def num_layers(self) -> int:
        """The number in its name, which counts the stem and a classifier."""
        return _CONVOLUTIONS_PER_BLOCK[self.block] * sum(self.depths) + 2

    def sides(self, image_size: int) -> list[int]:
        """Returns the side of each stage's maps."""
        return [math.ceil(STEMS[self.stem].side(image_size) / 2**stage) for stage in range(NUM_STAGES)]

    def default_preprocessing(self) -> Preprocessing:
        return STEMS[self.stem].preprocessing

    def __str__(self) -> str:
        kind = "ResNeXt" if self.groups > 1 else "Wide ResNet" if self.widening > 1 else "ResNet"
        usual = f"{kind}-{self.num_layers} with the {self.stem} stem"
        return usual if self.width == _USUAL_WIDTH else f"{usual} and width {self.width}"


@register_network(ResNetArchitecture)
class ResNet18(Backbone):
    """A frozen ResNet of any depth, without its classifier. Layers have torchvision's names.

    The class's name is stored in backbones and results, so it is the same at every depth.
    """

    architecture: ResNetArchitecture
    _is_for_device = False

    def __init__(self, architecture: ResNetArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        stem = STEMS[architecture.stem]
        self.conv1 = conv(3, architecture.width, stem.kernel_size, 2, stem.padding, rngs)
        self.bn1 = batch_norm(architecture.width, rngs)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            _stage(architecture, index, rngs) for index in range(NUM_STAGES)
        )

    def _outputs(self, images: jax.Array) -> Outputs:
        blocks = self.block_outputs(images)
        return Outputs(blocks[-1], stages=stages_of(blocks, self.architecture.depths))

    @callers_precision()
    def block_outputs(self, images: jax.Array) -> list[jax.Array]:
        """Returns the maps of each block. Under `jit`, those left unused cost nothing.

        After `for_device`, blocks with large maps run on one image at a time, and those with middling maps on small
        groups, so that the maps stay in a CPU's cache.
        """
        blocks = self._blocks()
        if not self._is_for_device:
            return _run_blocks(blocks, self._stem(images))
        sides = np.repeat(self.architecture.sides(images.shape[1]), self.architecture.depths)
        num_single = max(1, sum(side >= _MIN_SINGLE_SIDE for side in sides))
        num_grouped = sum(side >= _MIN_GROUPED_SIDE for side in sides) + 1  # With the block that shrinks those.

        def run_group(group: jax.Array) -> list[jax.Array]:
            first = apply_in_cache(lambda x: _run_blocks(blocks[:num_single], self._stem(x)), group)
            return first + _run_blocks(blocks[num_single:num_grouped], first[-1])

        early = apply_in_cache(run_group, images, GROUP_SIZE)
        return early + _run_blocks(blocks[num_grouped:], early[-1])

    @property
    def blocks_in_order(self) -> tuple[tuple[str, int], ...]:
        depths = enumerate(self.architecture.depths, start=1)
        return tuple((f"layer{stage}", number) for stage, depth in depths for number in range(depth))

    def hidden_before(self, images: jax.Array, number: int) -> jax.Array:
        """Returns the maps that a block takes."""
        return self.block_outputs(images)[number - 1] if number else self._stem(images)

    def outputs_from(self, maps: jax.Array, number: int) -> Outputs:
        blocks = _run_blocks(self._blocks()[number:], maps)
        return Outputs(blocks[-1], stages=tuple(map(Stage, blocks)))

    def for_device(self, image_size: int) -> Self:
        last_side = self.architecture.sides(image_size)[-1]
        if not (kernels.are_quicker(last_side) and self.bn1.use_running_average):
            return self
        quick = with_products(self)
        quick._is_for_device = True
        return quick

    def for_tuning(self, image_size: int) -> Self:
        quick = nnx.clone(super().for_tuning(image_size))
        quick._is_for_device = False  # A kernel's gradient is one product over all images, and slow in groups.
        return quick

    def _blocks(self) -> list[Any]:
        return [*self.layer1, *self.layer2, *self.layer3, *self.layer4]

    def _stem(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(images)))
        return kernels.max_pool(x) if STEMS[self.architecture.stem].max_pool else x


class _Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1 = conv(inputs, outputs, 3, stride, 1, rngs)
        self.bn1 = batch_norm(outputs, rngs)
        self.conv2 = conv(outputs, outputs, 3, 1, 1, rngs)
        self.bn2 = batch_norm(outputs, rngs)
        self.downsample = _shortcut(inputs, outputs, stride, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nnx.relu(self.bn1(self.conv1(x)))
        residual = self.bn2(self.conv2(hidden))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + residual)


class _Bottleneck(nnx.Module):
    def __init__(
        self, architecture: ResNetArchitecture, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs
    ) -> None:
        inner = outputs // _BOTTLENECK_EXPANSION * architecture.widening
        first_stride, second_stride = (stride, 1) if architecture.strides_early else (1, stride)
        self.conv1 = conv(inputs, inner, 1, first_stride, 0, rngs)
        self.bn1 = batch_norm(inner, rngs)
        self.conv2 = conv(inner, inner, 3, second_stride, 1, rngs, architecture.groups)
        self.bn2 = batch_norm(inner, rngs)
        self.conv3 = conv(inner, outputs, 1, 1, 0, rngs)
        self.bn3 = batch_norm(outputs, rngs)
        self.downsample = _shortcut(inputs, outputs, stride, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nnx.relu(self.bn1(self.conv1(x)))
        hidden = nnx.relu(self.bn2(self.conv2(hidden)))
        residual = self.bn3(self.conv3(hidden))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + residual)


def _run_blocks(blocks: Sequence[Any], x: jax.Array) -> list[jax.Array]:
    outputs = []
    for block in blocks:
        x = block(x)
        outputs.append(x)
    return outputs


def _stage(architecture: ResNetArchitecture, index: int, rngs: nnx.Rngs) -> nnx.List:
    make: Any = _Block if architecture.block == "basic" else functools.partial(_Bottleneck, architecture)
    inputs, outputs = (architecture.width, *architecture.widths)[index : index + 2]
    first = make(inputs, outputs, 2 if index else 1, rngs)
    return nnx.List([first, *(make(outputs, outputs, 1, rngs) for _ in range(architecture.depths[index] - 1))])


def _shortcut(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.List:
    keeps_shape = stride == 1 and inputs == outputs
    return nnx.List([] if keeps_shape else [conv(inputs, outputs, 1, stride, 0, rngs), batch_norm(outputs, rngs)])
