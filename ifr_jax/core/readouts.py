"""Readouts: what a method keeps of a backbone's outputs, and the ones that many methods share."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from ifr_jax.core.outputs import Outputs
from ifr_jax.core.shapes import Features
from ifr_jax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Readout:
    """A named function from a backbone's outputs to what a method keeps of each image.

    Define it once, outside the method's class. The cache knows it by its name, its version and the program that it
    compiles to, so an edit computes the features again.

    Attributes:
        name: What messages and the cache call it.
        read: A function from `Outputs` to any pytree of floating-point arrays with a row for each image. It must treat
            each image alone.
        version: Raise it to compute the cached features again.
        convert: A function that brings features to this form, if a caller gives them to `fit` or `predict` directly.
            Without one, they must be in this form already.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import backbones, methods
        >>> PEAKS = methods.Readout("peaks", lambda outputs: outputs.maps.max(axis=(1, 2)))
        >>> PEAKS.of(backbones.Outputs(np.ones((2, 3, 3, 8)))).shape
        (2, 8)
    """

    name: str
    read: Callable[[Outputs], Features] = dataclasses.field(repr=False)
    version: int = 1
    convert: Callable[[Features], Features] | None = dataclasses.field(default=None, repr=False)

    def of(self, features: Features) -> Features:
        """Returns outputs, or features that hold enough, in this form. NumPy arrays stay on the host."""
        if isinstance(features, Outputs):
            return self.read(features)
        return features if self.convert is None else self.convert(features)

    def __eq__(self, other: object) -> bool:
        """Unlike a dataclass's own comparison, this takes no account of a subclass."""
        return isinstance(other, Readout) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self.name, self.read, self.version, self.convert


class Moments(NamedTuple):
    """A mean and a biased variance over positions, for each channel."""

    mean: Float[Array, "*N C"]
    variance: Float[Array, "*N C"]


def is_maps(features: Features) -> bool:
    """Tells whether the features are one array [N, H, W, C]. Images cannot be told from maps."""
    return getattr(features, "ndim", None) == 4


def is_vectors(features: Features) -> bool:
    """Tells whether the features are one array [N, C]."""
    return getattr(features, "ndim", None) == 2


def wrong_form(features: Features, wanted: str) -> InputError:
    """Returns the error for features from which the wanted ones cannot be computed."""
    if is_vectors(features) or isinstance(features, Moments) or dataclasses.is_dataclass(features):
        held = "pooled" if is_vectors(features) else type(features).__name__.lower()
        return InputError(f"This method cannot use {held} features; give it {wanted}.")
    found = f"shape {features.shape}" if hasattr(features, "shape") else f"a {type(features).__name__}"
    return InputError(f"Features must be an array of maps [N, H, W, C] or vectors [N, C], not {found}.")


def num_images(features: Features) -> int:
    """Returns N."""
    return jax.tree.leaves(features)[0].shape[0]


def num_channels(features: Features) -> int:
    """Returns C, the last axis of the first array. One that holds a number for each image has one channel."""
    first = jax.tree.leaves(features)[0]
    return first.shape[-1] if first.ndim > 1 else 1


def _as_images(features: Features) -> Features:
    if not is_maps(features):
        raise wrong_form(features, "normalised images [N, size, size, 3]")
    return features


def _as_maps(features: Features) -> Features:
    if not is_maps(features):
        raise wrong_form(features, "maps [N, H, W, C]")
    return features


def _as_moments(features: Features) -> Moments:
    if isinstance(features, Moments):
        return features
    maps = _as_maps(features)
    return Moments(maps.mean(axis=(1, 2)), maps.var(axis=(1, 2)))


def _as_vectors(features: Features) -> Features:
    if isinstance(features, Moments):
        return features.mean
    return features if is_vectors(features) else _as_maps(features).mean(axis=(1, 2))


def _read_pooled(outputs: Outputs) -> Features:
    return outputs.pooled


def _read_maps(outputs: Outputs) -> Features:
    return outputs.maps


def _read_images(outputs: Outputs) -> Features:
    if outputs.members:
        raise InputError("A method that tunes the backbone cannot use a joint one; name one backbone.")
    return outputs.images


def _read_moments(outputs: Outputs) -> Moments:
    return _as_moments(outputs.maps)


POOLED = Readout("POOLED", _read_pooled, convert=_as_vectors)
MOMENTS = Readout("MOMENTS", _read_moments, convert=_as_moments)
MAPS = Readout("MAPS", _read_maps, convert=_as_maps)
IMAGES = Readout("IMAGES", _read_images, convert=_as_images)
