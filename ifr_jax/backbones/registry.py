"""The registered networks, each of which can be made from a description, and so be stored and loaded."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx

from ifr_jax.backbones.checkpoints import fill
from ifr_jax.backbones.contract import Architecture, Backbone, Checkpoint, PlainModule, Wrapper
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_free

ModuleClass = TypeVar("ModuleClass", bound=type[nnx.Module])


class Network(NamedTuple):
    """A module's class, and the class of its architecture."""

    module: Any
    architecture: type[Architecture]


NETWORKS: dict[str, Network] = {}
"""By the name of the module's class, which is what stored backbones know it by."""


def register_network(architecture: type[Architecture] = PlainModule) -> Callable[[ModuleClass], ModuleClass]:
    """Returns a class decorator, after which the network can be loaded from a checkpoint and saved in a classifier.

    Args:
        architecture: For a subclass of `Backbone`, the class of its first argument. Leave it out for a plain module,
            which has a `preprocessing`, returns maps or vectors, and is made without arguments.

    Examples:
        >>> from flax import nnx
        >>> from ifr_jax import Preprocessing, backbones
        >>> @backbones.register_network()
        ... class Patches(nnx.Module):
        ...     def __init__(self):
        ...         self.preprocessing = Preprocessing(32)
        ...         self.conv = nnx.Conv(3, 16, (8, 8), strides=8, rngs=nnx.Rngs(0))
        ...
        ...     def __call__(self, images):
        ...         return self.conv(images)
    """
    if not (isinstance(architecture, type) and issubclass(architecture, Architecture)):
        raise InputError("Write @register_network(ItsArchitecture), or for a plain module @register_network().")

    def add(module: ModuleClass) -> ModuleClass:
        if issubclass(module, Backbone) == (architecture is PlainModule):
            raise InputError(f"{module.__name__} needs an Architecture if, and only if, it is a subclass of Backbone.")
        for name, other in NETWORKS.items():
            shares_architecture = other.architecture is architecture and architecture is not PlainModule
            if name == module.__name__ or shares_architecture:
                check_free("network" if name == module.__name__ else "architecture of", name, other.module, module)
        NETWORKS[module.__name__] = Network(module, architecture)
        return module

    return add


def trainable_architectures() -> dict[str, Architecture]:
    """Returns the default of each architecture that can be started at random, by its name in a training config."""
    kinds = (network.architecture for network in NETWORKS.values())
    return {kind.section: kind() for kind in kinds if kind.section is not None}


def create(architecture: Architecture, preprocessing: Preprocessing, seed: int = 0) -> Backbone:
    """Returns the architecture's network, with random weights."""
    architecture.check_image_size(preprocessing.image_size)
    if isinstance(architecture, PlainModule):
        return Wrapper(NETWORKS[architecture.name].module())
    for network in NETWORKS.values():
        if network.architecture is type(architecture):
            rngs = nnx.Rngs()
            rngs.default = _QuickStream(seed, tag="default")  # type: ignore[attr-defined]
            return network.module(architecture, preprocessing, rngs=rngs)
    raise InputError(f"No network is registered for a {type(architecture).__name__}; use @register_network.")


def build(checkpoint: Checkpoint) -> Backbone:
    """Returns the checkpoint's network with its weights, or refuses an image size or tensors that do not fit it."""
    tensors, architecture, facts = checkpoint
    if architecture.holds_only_weights:
        backbone = nnx.eval_shape(lambda: create(architecture, facts.preprocessing))
    else:
        backbone = create(architecture, facts.preprocessing)
    fill(backbone.network, tensors)
    backbone._adopt(facts)
    return backbone


class _QuickStream(nnx.RngStream):
    """Gives the same keys as Flax's stream, whose indexed update of its count doubles the time to trace a network."""

    def __call__(self) -> jax.Array:
        count = self.count.get_value()
        self.count.set_value(count + 1)
        return jax.random.fold_in(self.key.get_value(), count)
