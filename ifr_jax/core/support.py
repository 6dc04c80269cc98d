"""The labelled images of one episode."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool

from ifr_jax.core.masking import zero_padding
from ifr_jax.core.readouts import is_maps, num_channels, num_images
from ifr_jax.core.shapes import Features
from ifr_jax.core.validation import (
    as_array,
    is_concrete,
    lists_to_arrays,
    real_on_host,
    validate_features,
    validate_mask,
)
from ifr_jax.errors import InputError, check_integer


class Support(struct.PyTreeNode):
    """The labelled images of one episode, as a pytree.

    Attributes:
        features: A backbone's `outputs`, which suit every method. Most methods also take maps [N, H, W, C], and those
            that pool take vectors [N, C]. Those that tune the backbone take normalised images.
        labels: Integers [N], from 0 to `num_classes` - 1.
        num_classes: K, which is static. A class with no image gets no probability.
        views: Maps [V, N, H, W, C] of augmented copies of the images, for methods that use them.
        mask: Booleans [N] that are true for real images; by default all are. The others are padding, which may hold
            anything, NaN included, and changes neither logits nor gradients.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support
        >>> support = Support(np.eye(3), labels=[0, 1, 0], num_classes=2, mask=[True, True, False])
        >>> support.members.tolist()
        [[True, False, False], [False, True, False]]
    """

    features: Features
    labels: Any
    num_classes: int = struct.field(pytree_node=False)
    views: Any = None
    mask: Any = None

    def __post_init__(self) -> None:
        lists_to_arrays(self, "labels", "mask")

    @property
    def members(self) -> Bool[Array, "K N"]:
        """Whether each image is a real one of each class."""
        members = jnp.arange(self.num_classes)[:, None] == self.labels
        return members if self.mask is None else members & self.mask


def validate_support(support: Support) -> Support:
    """Returns the support with labels and mask as arrays, or refuses one that is malformed."""
    check_integer("num_classes", support.num_classes, minimum=1)
    size = validate_features(support.features)
    labels = as_array(support.labels)
    if labels.shape != (size,):
        raise InputError(f"The support has {size} images, so labels needs shape ({size},), not {labels.shape}.")
    if not np.issubdtype(labels.dtype, np.integer):
        raise InputError(f"Support labels must be integers, not {labels.dtype}.")
    if support.views is not None:
        _check_views(support.views.shape, support.features)

    mask = validate_mask("support", support.features, support.mask)
    if is_concrete((labels, mask)):
        _check_labels(real_on_host(labels, mask), support.num_classes)
    return support.replace(labels=labels, mask=mask)


def without_padding(support: Support) -> Support:
    """Zeroes whatever the padded images of a validated support hold."""
    features, labels = zero_padding((support.features, support.labels), support.mask)
    views = None if support.views is None else jnp.where(support.mask[:, None, None, None], support.views, 0)
    return support.replace(features=features, labels=labels, views=views)


def _check_views(shape: tuple[int, ...], features: Features) -> None:
    size = num_images(features)
    channels = num_channels(features) if is_maps(features) else shape[-1]
    if len(shape) != 5 or (shape[1], shape[4]) != (size, channels):
        raise InputError(f"Support views need shape [V, {size}, H, W, {channels}], not {shape}.")


def _check_labels(labels: np.ndarray, num_classes: int) -> None:
    if labels.size == 0:
        raise InputError("The support has no real image; give it at least one.")
    if labels.min() < 0 or labels.max() >= num_classes:
        raise InputError(
            f"With num_classes={num_classes}, labels must be from 0 to {num_classes - 1}; "
            f"these run from {labels.min()} to {labels.max()}."
        )
