"""Makes a backbone of a user's plain Flax module."""

import dataclasses
import logging
from typing import Any

import jax
from flax import nnx

from ifr_jax.backbones.contract import Architecture, Backbone, Facts
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.core.outputs import Outputs
from ifr_jax.core.readouts import is_maps, is_vectors
from ifr_jax.errors import InputError
from ifr_jax.runtime.precision import callers_precision

_MODE_SWITCHES = ("deterministic", "use_running_average")  # What Flax's `eval` sets.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PlainModule(Architecture):
    """All that is known of such a module's architecture is its class's name."""

    name: str

    @property
    def holds_only_weights(self) -> bool:
        """The module may also hold others, such as random keys."""
        return False

    def __str__(self) -> str:
        return self.name


class Wrapper(Backbone):
    """Holds a module that has a `preprocessing`, and maps normalised images to maps or vectors.

    A method's `for_backbone` still finds the module's own attributes here.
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

    @property
    def network(self) -> nnx.Module:
        return self.module

    @property
    def temperature(self) -> Any:
        return getattr(self.module, "temperature", None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "module" not in vars(self):  # Flax looks for its own before there is a module.
            raise AttributeError(name)
        return getattr(self.module, name)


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
    """Returns the backbone, or if it would drop activations or use a batch's statistics, a copy that does not."""
    layers = [layer for _, layer in nnx.iter_modules(backbone)]
    if not any(vars(layer).get(switch) is False for layer in layers for switch in _MODE_SWITCHES):
        return backbone
    _log.warning("The backbone is in training mode, so a copy in evaluation mode is used; call its eval() first.")
    copy = nnx.clone(backbone)
    copy.eval()
    return copy
