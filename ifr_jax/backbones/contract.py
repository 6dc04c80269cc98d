"""What the library asks of a backbone, and how a user's plain Flax module becomes one."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ifr_jax.backbones.preprocessing import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, Inputs, Preprocessing, input_shapes
from ifr_jax.core.outputs import Outputs, is_maps, is_vectors
from ifr_jax.errors import InputError
from ifr_jax.fields import check_limits, setting
from ifr_jax.runtime.kernels import for_learning_kernels
from ifr_jax.runtime.precision import callers_precision
from ifr_jax.storage.arrays import Tensors

POOLINGS = ("embedding", "mean")
_MODE_SWITCHES = ("deterministic", "use_running_average")  # What Flax's `eval` sets.

OnPatches = Callable[[Float[Array, "N H W C"]], Float[Array, "N H W C"]]
"""Changes the embedded patches before the first block, as masked training does."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that tells one network of a kind from another, other than its weights.

    A subclass is a frozen dataclass of numbers, text and tuples, and is stored field by field. A field that is added
    later needs a default that gives the earlier behaviour.

    Attributes:
        section: What `ifr train` calls the kind, if it can start one at random. Every field then needs a default.

    Examples:
        >>> import dataclasses
        >>> from ifr_jax import backbones
        >>> @dataclasses.dataclass(frozen=True)
        ... class PatchesArchitecture(backbones.Architecture):
        ...     patch_size: int = 8
        ...
        ...     @property
        ...     def size_step(self):
        ...         return self.patch_size
        >>> PatchesArchitecture().check_image_size(32)
    """

    section: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        check_limits(self)

    @property
    def size_step(self) -> int:
        """What an image's side must be a multiple of."""
        return 1

    @property
    def holds_only_weights(self) -> bool:
        """Whether a checkpoint replaces every array of the network, so that none need be made before it is read."""
        return True

    def exact(self) -> Self:
        """Returns the architecture without any shortcuts that change its outputs."""
        return self

    def default_preprocessing(self) -> Preprocessing:
        """Returns the preprocessing that a network starts with when it is trained from random weights."""
        return Preprocessing()

    def check_image_size(self, size: int) -> None:
        """Refuses a side that the network cannot take."""
        step = self.size_step
        if size % step:
            sizes = [n for n in range(MIN_IMAGE_SIZE, MAX_IMAGE_SIZE + 1) if n % step == 0]
            nearest = " or ".join(str(n) for n in sizes if abs(n - size) < step)
            raise InputError(
                f"A {self} cannot take image_size {size}; "
                f"use a multiple of {step} from {sizes[0]} to {sizes[-1]}, such as {nearest}."
            )


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a set of weights, and how they are to be used. A backbone keeps this as its `facts`.

    Attributes:
        preprocessing: How an image becomes their input, and at what size.
        saw_imagenet: Whether they were trained on all of ImageNet's classes, so that results on those carry a warning.
            It is None if their files do not say, and false for URL's ResNet, ResNet-12, Conv-4 and FewTURE's.
        temperature: The tau that FewTURE's meta fine-tuning learned with them, or None.
        licence: What their config or their model card states, or None.
        pooling: What a method that pools reads: the network's own "embedding", or the "mean" of its maps.

    Examples:
        >>> from ifr_jax import Preprocessing, backbones
        >>> backbones.Facts(Preprocessing(84), licence="mit").pooling
        'embedding'
    """

    preprocessing: Preprocessing
    saw_imagenet: bool | None = False
    temperature: float | None = None
    licence: str | None = None
    pooling: str = setting("embedding", choices=POOLINGS)

    def __post_init__(self) -> None:
        check_limits(self)

    def with_choices(self, preprocessing: Mapping[str, Any], pooling: str | None) -> Self:
        """Returns the facts with these fields of the preprocessing, and with this pooling unless it is None."""
        changed = dataclasses.replace(self.preprocessing, **preprocessing)
        return dataclasses.replace(self, preprocessing=changed, pooling=self.pooling if pooling is None else pooling)


class Checkpoint(NamedTuple):
    """All that makes a backbone, as a family's reader returns it.

    Attributes:
        tensors: Arrays in PyTorch's layout, under the names of the network's layers.
        architecture: Its class says which registered network is made.
        facts: What is known of the weights.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Preprocessing, backbones
        >>> class PatchesArchitecture(backbones.Architecture): ...
        >>> tensors = {"conv.weight": np.zeros((16, 3, 8, 8)), "conv.bias": np.zeros(16)}
        >>> checkpoint = backbones.Checkpoint(tensors, PatchesArchitecture(), backbones.Facts(Preprocessing(32)))
    """

    tensors: Tensors
    architecture: Architecture
    facts: Facts


class Backbone(nnx.Module):
    """A frozen network with its `facts`, of which `preprocessing`, `saw_imagenet` and `temperature` are attributes too.

    Calling it on normalised images [N, size, size, 3] gives maps [N, H, W, C]. Pass it to a jitted function as an
    argument, since a captured one has its weights compiled in as constants.

    Transformers also have `tokens(images)`, which gives the class token or what stands for it, and then the patch
    tokens, [N, 1 + P, C]. A ViT, a Swin and a ResNet other than ResNet-12 have `block_outputs(images)`, which gives
    each block's tokens or maps before any final norm.

    A subclass takes `(architecture, preprocessing, *, rngs)`, passes the first two on, makes its layers in evaluation
    mode, and writes `_outputs`. No image may affect another's outputs.

    Args:
        architecture: The network's sizes and switches.
        preprocessing: How an image becomes its input.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from ifr_jax import Preprocessing, backbones
        >>> class Patches(backbones.Backbone):
        ...     def __init__(self, architecture, preprocessing, *, rngs):
        ...         super().__init__(architecture, preprocessing)
        ...         self.conv = nnx.Conv(3, 16, (8, 8), strides=8, rngs=rngs)
        ...
        ...     def _outputs(self, images):
        ...         return backbones.Outputs(self.conv(images))
        >>> backbone = Patches(backbones.Architecture(), Preprocessing(32), rngs=nnx.Rngs(0))
        >>> backbone(np.zeros((2, 32, 32, 3))).shape
        (2, 4, 4, 16)
    """

    def __init__(self, architecture: Architecture, preprocessing: Preprocessing) -> None:
        self.architecture = architecture
        self.facts = Facts(preprocessing)

    @property
    def preprocessing(self) -> Any:
        """How an image becomes its input."""
        return self.facts.preprocessing

    @property
    def saw_imagenet(self) -> bool | None:
        """Whether its weights were trained on all of ImageNet's classes, or None if that is unknown."""
        return self.facts.saw_imagenet

    @property
    def temperature(self) -> float | None:
        """The tau that FewTURE's meta fine-tuning learned with its weights, if any."""
        return self.facts.temperature

    @callers_precision()
    def outputs(self, images: Inputs) -> Outputs:
        """Returns all that anyone reads, for normalised images. Under `jit`, what is left unread costs nothing."""
        self._check_images(images)
        outputs = self._outputs(images).replace(images=images)
        return outputs if self.facts.pooling == "embedding" else outputs.replace(embedding=None)

    def _outputs(self, images: Float[Array, "N size size 3"]) -> Outputs:
        raise NotImplementedError

    def _check_images(self, images: Inputs) -> None:
        if jnp.ndim(images) != 4 or images.shape[-1] != 3:
            raise InputError(f"A backbone takes normalised images [N, size, size, 3], not shape {jnp.shape(images)}.")

    def __call__(self, images: Inputs) -> Float[Array, "N H W C"]:
        """Returns the maps alone."""
        return self.outputs(images).maps

    def output_shapes(self) -> Outputs:
        """Returns the shapes of one image's outputs, without computing them."""
        return jax.eval_shape(Backbone.outputs, self, input_shapes(self.preprocessing, 1, jnp.float32))

    def pooled_width(self) -> int:
        """Returns the channels of what a method that pools reads."""
        return jax.eval_shape(lambda outputs: outputs.pooled, self.output_shapes()).shape[1]

    def for_device(self, image_size: int) -> Self:
        """Returns a network with the same outputs and the same paths to its layers, in its quickest form."""
        return self

    def for_tuning(self, image_size: int) -> Self:
        """Returns it likewise in the form that is quickest to differentiate by its own parameters."""
        return for_learning_kernels(self.for_device(image_size))

    @property
    def blocks_in_order(self) -> tuple[tuple[Any, ...], ...]:
        """The paths of its blocks, if it can start at any of them; otherwise none.

        `hidden_before(images, number)` then returns a block's input. From that, `outputs_from(hidden, number)` returns
        outputs with a stage for each block that ran.
        """
        return ()

    def with_pooling(self, pooling: str | None) -> Self:
        """Returns a backbone with this pooling, which shares the weights' memory. None changes nothing."""
        if pooling is None or (facts := self.facts.with_choices({}, pooling)) == self.facts:
            return self
        copy = nnx.clone(self)
        copy._adopt(facts)
        return copy

    @property
    def is_exact(self) -> bool:
        """Whether it computes the network as published, and not a quick form of it."""
        return self.architecture == self.architecture.exact()

    def exact(self, image_size: int | None = None) -> Self:
        """Returns the network as published, at this image size or its own. It shares the weights' memory."""
        copy = nnx.clone(self)
        copy.architecture = self.architecture.exact()
        if image_size is not None:
            copy.architecture.check_image_size(image_size)
            copy._adopt(self.facts.with_choices({"image_size": image_size}, None))
        return copy

    def enlarged(self, factor: float, most: int) -> "Backbone":
        """Returns one exact network for images that are larger by a factor, up to a side, if it can take them."""
        own, step = self.preprocessing.image_size, self.architecture.size_step
        return self.exact(step * round(min(factor * own, max(own, most)) / step))

    def _adopt(self, facts: Facts) -> None:
        """Replaces its facts. A joint backbone also replaces its members'."""
        self.facts = facts

    @property
    def network(self) -> nnx.Module:
        """The module whose class is registered, and whose layers give the tensors their names."""
        return self

    @property
    def patch_width(self) -> int | None:
        """The channels of an embedded patch, for a network with `tokens(images, on_patches)`; otherwise None."""
        return None


@dataclasses.dataclass(frozen=True)
class PlainModule(Architecture):
    """The architecture of a user's plain module, of which only the class's name is known."""

    name: str

    @property
    def holds_only_weights(self) -> bool:
        """False, since the module may hold other arrays too, such as random keys."""
        return False

    def __str__(self) -> str:
        return self.name


class Wrapper(Backbone):
    """Makes a backbone of a plain Flax module that has a `preprocessing`, and maps images to maps or vectors.

    A method's `for_backbone` finds the module itself as the backbone's `network`.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.architecture = PlainModule(type(module).__name__)
        self.facts = Facts(module.preprocessing, saw_imagenet=bool(getattr(module, "saw_imagenet", False)))

    def _outputs(self, images: jax.Array) -> Outputs:
        output = self.module(images)
        if not (is_maps(output) or is_vectors(output)):
            found = f"shape {output.shape}" if hasattr(output, "shape") else f"a {type(output).__name__}"
            raise InputError(f"A backbone must return maps [N, H, W, C] or vectors [N, C], not {found}.")
        return Outputs(output if is_maps(output) else output[:, None, None])

    @callers_precision()
    def __call__(self, images: jax.Array) -> jax.Array:
        """Returns what the module does, which may be vectors."""
        self._check_images(images)
        return self.module(images)

    def enlarged(self, factor: float, most: int) -> Backbone:
        """A plain module may work at no size but its own."""
        return self

    @property
    def network(self) -> nnx.Module:
        return self.module

    @property
    def temperature(self) -> Any:
        return getattr(self.module, "temperature", None)


def wrap(module: Any) -> Backbone:
    """Returns a backbone as it is, and a plain module as a backbone."""
    if isinstance(module, Backbone):
        return module
    if not (isinstance(module, nnx.Module) and isinstance(getattr(module, "preprocessing", None), Preprocessing)):
        raise InputError(
            f"A {type(module).__name__} is not a backbone; give a name, a path, or a Flax NNX module whose "
            "`preprocessing` is an ifr_jax.Preprocessing."
        )
    return Wrapper(module)


def in_evaluation_mode(backbone: Backbone) -> Backbone:
    """Returns the backbone, or a copy in evaluation mode if its dropout or batch norms are in training mode."""
    layers = [layer for _, layer in nnx.iter_modules(backbone)]
    if not any(vars(layer).get(switch) is False for layer in layers for switch in _MODE_SWITCHES):
        return backbone
    _log.warning("The backbone is in training mode, so a copy in evaluation mode is used; call its eval() first.")
    copy = nnx.clone(backbone)
    copy.eval()
    return copy
