"""The labelled images of one episode."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ifr_jax.core.errors import InputError, check_integer
from ifr_jax.core.masking import zero_padding
from ifr_jax.core.representations import Features, Representation, num_channels, num_images


class Support(struct.PyTreeNode):
    """A support set, as a pytree.

    Attributes:
        features: Maps [N, H, W, C]. Methods that only pool also take vectors [N, C]; Pyramid takes a
            backbone's `stages`, and TSA normalised images.
        labels: Integers [N], from 0 to `num_classes` - 1.
        num_classes: K, which is static. A class with no image gets no probability.
        views: Maps [V, N, H, W, C] of augmented copies of the images, for methods that use them.
        mask: Booleans [N], true for real images; by default all are. The features, labels and views of
            the others may hold anything, NaN included.
    """

    features: Features
    labels: Any
    num_classes: int = struct.field(pytree_node=False)
    views: Any = None
    mask: Any = None

    def __post_init__(self) -> None:
        # To JAX a list is a tree of scalars, not an array.
        for name in ("labels", "mask"):
            if isinstance(values := getattr(self, name), list | tuple | range):
                object.__setattr__(self, name, np.asarray(values) if is_concrete(values) else jnp.asarray(values))

    @property
    def members(self) -> jax.Array:
        """Booleans [K, N]: whether each image is a real one of each class."""
        members = self.labels == jnp.arange(self.num_classes)[:, None]
        return members if self.mask is None else members & self.mask


def is_concrete(tree: Any) -> bool:
    """Tells whether the host can read every value, which it cannot inside `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def real_on_host(features: Features, support: Support) -> Features:
    """Returns the rows of concrete features that belong to the support's real images, in NumPy."""
    real = slice(None) if support.mask is None else np.asarray(support.mask, bool)
    return jax.tree.map(lambda x: np.asarray(x)[real], features)


def checked(support: Support) -> Support:
    """Returns the support with labels and mask as arrays, or refuses one that is malformed."""
    check_integer("num_classes", support.num_classes, minimum=1)
    Representation.held_by(support.features)
    size, channels = num_images(support.features), num_channels(support.features)
    labels = _as_array(support.labels)
    mask = np.ones(size, bool) if support.mask is None else _as_array(support.mask).astype(bool)
    views = support.views

    for name, array in (("labels", labels), ("mask", mask)):
        if array.shape != (size,):
            raise InputError(f"The support has {size} images, so {name} needs shape ({size},), not {array.shape}.")
    if not np.issubdtype(labels.dtype, np.integer):
        raise InputError(f"Support labels must be integers, not {labels.dtype}.")
    if views is not None and (views.ndim != 5 or (views.shape[1], views.shape[4]) != (size, channels)):
        raise InputError(f"Support views need shape [V, {size}, H, W, {channels}], not {views.shape}.")

    support = support.replace(labels=labels, mask=mask)
    if is_concrete((labels, mask)):
        real = real_on_host(labels, support)
        if real.size == 0:
            raise InputError("The support has no real image; give it at least one.")
        if real.min() < 0 or real.max() >= support.num_classes:
            raise InputError(
                f"With num_classes={support.num_classes}, labels must be from 0 to {support.num_classes - 1}; "
                f"these run from {real.min()} to {real.max()}."
            )
    if is_concrete((support.features, mask)):
        for values in jax.tree.leaves(real_on_host(support.features, support)):
            if not np.isfinite(values).all():
                raise InputError("A real image of the support has features that are not finite; mask or remove it.")
    return support


def without_padding(support: Support) -> Support:
    """Zeroes whatever the padded images of a checked support hold."""
    features, labels = zero_padding((support.features, support.labels), support.mask)
    views = None if support.views is None else jnp.where(support.mask[:, None, None, None], support.views, 0)
    return support.replace(features=features, labels=labels, views=views)


def _as_array(values: Any) -> Any:
    return values if isinstance(values, jax.Array) else np.asarray(values)
