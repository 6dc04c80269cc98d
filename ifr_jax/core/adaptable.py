"""What a method that adapts the backbone itself asks of it."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import jax


@runtime_checkable
class Adaptable(Protocol):
    """A frozen network, as a pytree, in which some layers can take a matrix beside them."""

    def adapter_shapes(self) -> list[tuple[int, int]]:
        """Returns the input and output channels of each such layer."""
        ...

    def stem(self, images: jax.Array) -> jax.Array:
        """Applies the layers that come before any adapter to normalised images."""
        ...

    def adapted(self, x: jax.Array, adapters: Sequence[jax.Array]) -> jax.Array:
        """Maps the stem's output to maps [N, H, W, C]."""
        ...


def tuned(backbone: Any, image_size: int) -> Any:
    """Returns the backbone's quickest form for this device and size, if it has several."""
    return backbone.tuned_for_device(image_size) if hasattr(backbone, "tuned_for_device") else backbone
