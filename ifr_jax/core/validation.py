"""Checks of the arrays that callers give to `fit` and `predict`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.core.readouts import num_images, wrong_form
from ifr_jax.core.shapes import Features
from ifr_jax.errors import InputError


def is_concrete(tree: Any) -> bool:
    """Tells whether the host can read every value, which it cannot inside `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def real_on_host(features: Features, mask: Any) -> Features:
    """Returns the rows of concrete features that belong to real images, in NumPy."""
    rows = slice(None) if np.all(mask) else np.asarray(mask, bool)  # A slice copies nothing.
    return jax.tree.map(lambda x: np.asarray(x)[rows], features)


def as_array(values: Any) -> Any:
    """Returns an array, and leaves one that is traced or on a device where it is."""
    return values if isinstance(values, jax.Array) else np.asarray(values)


def lists_to_arrays(instance: Any, *names: str) -> None:
    """Converts those of a frozen dataclass's fields that hold lists, since to JAX a list is a tree of scalars."""
    for name in names:
        values = getattr(instance, name)
        if isinstance(values, list | tuple | range):
            object.__setattr__(instance, name, np.asarray(values) if is_concrete(values) else jnp.asarray(values))


def validate_features(features: Features) -> int:
    """Returns the number of images, or refuses what is not a pytree of arrays with one length."""
    lengths = {getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(features)}
    if len(lengths) != 1 or () in lengths:
        raise wrong_form(features, "arrays with a row for each image")
    return num_images(features)


def validate_mask(owner: str, features: Features, mask: Any) -> Any:
    """Returns booleans [N], or refuses a mask of another length, or one that lets in features that are not finite."""
    size = num_images(features)
    mask = np.ones(size, bool) if mask is None else as_array(mask).astype(bool)
    if mask.shape != (size,):
        raise InputError(f"The {owner} has {size} images, so mask needs shape ({size},), not {mask.shape}.")
    if is_concrete((features, mask)):
        for values in jax.tree.leaves(real_on_host(features, mask)):
            if not np.isfinite(values).all():
                raise InputError(f"A real image of the {owner} has features that are not finite; mask or remove it.")
    return mask
