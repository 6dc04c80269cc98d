"""What is kept of an image's feature map: all of it, or only what a method reads."""

import enum
from typing import Any, NamedTuple

import jax

from ifr_jax.core.errors import InputError
from ifr_jax.core.stages import Stages

Features = Any
"""Maps [N, H, W, C], `Moments`, pooled vectors [N, C], `Stages` or images: a pytree with images on the first axis."""


class Moments(NamedTuple):
    """A mean and a biased variance over positions, for each channel."""

    mean: jax.Array
    variance: jax.Array


class Representation(enum.IntEnum):
    """The forms that features take. Of the first three, each can be computed from those after it."""

    POOLED = 1
    MOMENTS = 2
    MAPS = 3
    STAGES = 4
    IMAGES = 5

    @classmethod
    def held_by(cls, features: Features) -> "Representation":
        """Returns the form that the features are in. Images cannot be told from maps."""
        if isinstance(features, Stages):
            return cls.STAGES
        if isinstance(features, Moments):
            return cls.MOMENTS
        if getattr(features, "ndim", None) in (2, 4):
            return cls.POOLED if features.ndim == 2 else cls.MAPS
        found = f"shape {features.shape}" if hasattr(features, "shape") else f"a {type(features).__name__}"
        raise InputError(f"Features must be an array of maps [N, H, W, C] or vectors [N, C], not {found}.")

    def of(self, features: Features) -> Features:
        """Reduces features to this form. NumPy arrays stay on the host."""
        held = self.held_by(features)
        if held == self or (held, self) == (Representation.MAPS, Representation.IMAGES):
            return features
        if self == Representation.STAGES and held != Representation.MOMENTS:
            return Stages.of_output(features)
        if held < self or held == Representation.STAGES:
            wanted = "normalised images [N, size, size, 3]" if self == Representation.IMAGES else "maps [N, H, W, C]"
            raise InputError(f"This method cannot use {held.name.lower()} features; give it {wanted}.")
        if held == Representation.MOMENTS:
            return features.mean
        mean = features.mean(axis=(1, 2))
        return mean if self == Representation.POOLED else Moments(mean, features.var(axis=(1, 2)))


def num_images(features: Features) -> int:
    """Returns N."""
    return jax.tree.leaves(features)[0].shape[0]


def num_channels(features: Features) -> int:
    """Returns C."""
    return jax.tree.leaves(features)[0].shape[-1]
