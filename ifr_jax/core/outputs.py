"""What one pass through a backbone gives, and the readouts by which a method keeps a part of it.

The axes have the names that the package's docstring lists.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float

from ifr_jax.errors import InputError

Scalar: TypeAlias = float | Float[Array, ""]
"""A float field of a method: a Python number, or an array once it is traced."""

Features: TypeAlias = Any
"""What a readout keeps of N images: any pytree of arrays whose first axis is N."""

Maps: TypeAlias = Float[Array, "N H W C"]
"""Features that keep their positions."""

Images: TypeAlias = Float[Array, "N rows columns colours"]
"""A backbone's normalised input."""


_MIN_LENGTH = 1e-12


class Stage(struct.PyTreeNode):
    """A network's state at one depth.

    Attributes:
        maps: The maps after the stage's last block.
        summary: A vector for the whole image that the network itself keeps, such as a class token; or None.
        midway: The maps after the first half of the stage's blocks; or None for a stage of one block.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import backbones
        >>> tokens = np.zeros((2, 1 + 16, 8))
        >>> stage = backbones.Stage(tokens[:, 1:].reshape(2, 4, 4, 8), summary=tokens[:, 0])
        >>> backbones.Outputs(stage.maps, stage.summary, stages=(stage,)).pooling
        'embedding'
    """

    maps: Float[Array, "N h w c"]
    summary: Float[Array, "N e"] | None = None
    midway: Float[Array, "N h w c"] | None = None


class Outputs(struct.PyTreeNode):
    """All that one pass through a backbone gives. Every method takes this as its features.

    Under `jit`, what is left unread costs nothing.

    Attributes:
        maps: The last features that keep their positions, [N, H, W, C]. A transformer's are its patch tokens.
        embedding: The backbone's own vector for an image, such as a class token or a projection. It is None if that is
            the mean of the maps, if the `pooling` is "mean", or if there are `members`.
        stages: Any number of them, from the first to the last.
        images: The normalised input, or a tuple of the members'.
        members: For backbones that are joined, each one's own outputs, in the order named.

    Examples:
        >>> import jax.numpy as jnp
        >>> from ifr_jax import backbones
        >>> outputs = backbones.Outputs(maps=jnp.ones((2, 4, 4, 8)))
        >>> outputs.pooling, outputs.pooled.shape
        ('mean', (2, 8))
    """

    maps: Float[Array, "N H W C"]
    embedding: Float[Array, "N E"] | None = None
    stages: tuple[Stage, ...] = ()
    images: Float[Array, "N size size 3"] | tuple[Array, ...] | None = None
    members: tuple["Outputs", ...] = ()

    @property
    def pooled(self) -> Float[Array, "N E"]:
        """One vector for each image: the embedding, or else the mean of the maps.

        With members, it is theirs side by side, each of unit length.
        """
        if self.members:
            vectors = [member.pooled for member in self.members]
            return jnp.hstack([x / optax.safe_norm(x, _MIN_LENGTH, axis=1, keepdims=True) for x in vectors])
        return self.maps.mean(axis=(1, 2)) if self.embedding is None else self.embedding

    @property
    def pooling(self) -> str:
        """What `pooled` is: "embedding" or "mean"; or with members each one's, as in "mean+embedding"."""
        if self.members:
            return "+".join(member.pooling for member in self.members)
        return "mean" if self.embedding is None else "embedding"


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
