"""What the rest of the library asks of a backbone."""

from typing import Protocol

import jax

from ifr_jax.backbones.preprocessing import Preprocessing


class Backbone(Protocol):
    """A frozen Flax NNX module, ours or a user's.

    It may also have `saw_imagenet`, true if its training images included all of ImageNet's classes, and
    `temperature`, the tau that FewTURE's meta fine-tuning learned with it, or None.
    """

    preprocessing: Preprocessing

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps normalised images [N, size, size, 3] to maps [N, H, W, C]."""
        ...
