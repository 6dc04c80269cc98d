"""Augmented copies of images, each a pure function of a seed, its number and the image's content."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from ifr_jax.backbones.joint_preprocessing import Inputs
from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.core.method import AUGMENTATIONS, Needs
from ifr_jax.data.augmentation import augment
from ifr_jax.runtime.devices import over_devices

_SEED_BYTES = 8


class View(NamedTuple):
    """Which augmented copy of an image."""

    seed: int
    number: int
    augmentations: tuple[str, ...]

    def seeds(self, hashes: Sequence[bytes]) -> np.ndarray:
        """Returns the two 32-bit words [N, 2] of each image's random key, given the hashes of their contents."""
        prefix = f"{self.seed} {self.number} ".encode()
        digests = [hashlib.sha256(prefix + content).digest()[:_SEED_BYTES] for content in hashes]
        return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)

    def __str__(self) -> str:
        return f"view {self.number}, seed {self.seed}: {','.join(self.augmentations)}"


def views_of(needs: Needs, seed: int) -> list[View]:
    """Returns the views of each support image that a method needs."""
    names = tuple(name for name in AUGMENTATIONS if name in needs.augmentations)
    return [View(seed, number, names) for number in range(needs.num_views)]


@functools.cache
def augmentation_step(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> jax.stages.Wrapped:
    """Returns the function from (None, (seeds [N, 2], pixels)) to augmented pixels.

    The members of a joint backbone share an image's key, so each has the same flip and colours, and the same part of
    its own square.
    """

    def step(_: None, batch: tuple[jax.Array, Inputs]) -> Inputs:
        seeds, pixels = batch
        keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
        augment_each = jax.vmap(functools.partial(augment, names=names))
        return jax.tree.map(lambda own: augment_each(keys, as_fractions(own)), pixels)

    return over_devices(step, mesh)
