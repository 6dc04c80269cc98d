"""Images without labels, for a method that learns from them too."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ifr_jax.core.readouts import num_channels
from ifr_jax.core.shapes import Features
from ifr_jax.core.validation import lists_to_arrays, validate_features, validate_mask
from ifr_jax.errors import InputError


class Queries(struct.PyTreeNode):
    """Unlabelled images for a transductive method, as a pytree. Their order must say nothing of their classes.

    Attributes:
        features: The features of Q images, in the same form as the support's.
        mask: Booleans [Q] that are true for real images; by default all are. The others may hold anything, NaN
            included.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(2), labels=[0, 1], num_classes=2)
        >>> pool = Queries(np.array([[0.9, 0.1], [0.2, 0.8], [np.nan, np.nan]]), mask=[True, True, False])
        >>> method = methods.BDCSPN()
        >>> method.predict(method.fit(support, unlabelled=pool), pool.features[:2]).argmax(axis=1).tolist()
        [0, 1]
    """

    features: Features
    mask: Any = None

    def __post_init__(self) -> None:
        lists_to_arrays(self, "mask")


def no_queries(like: Features) -> Queries:
    """Returns one padded image in the form of these features, and no real one."""
    return Queries(jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), like), np.zeros(1, bool))


def validate_queries(queries: Queries, like: Features) -> Queries:
    """Returns the queries with a mask, or refuses ones that are malformed or not from the backbone of `like`."""
    if not isinstance(queries, Queries):
        raise InputError(f"Give the unlabelled images as Queries(features), not as a {type(queries).__name__}.")
    size = validate_features(queries.features)
    check_channels(queries.features, num_channels(like))
    if size == 0:
        return no_queries(like)
    return queries.replace(mask=validate_mask("unlabelled set", queries.features, queries.mask))


def check_channels(features: Features, expected: int) -> None:
    """Refuses queries that cannot be from the support's backbone."""
    if num_channels(features) != expected:
        raise InputError(
            f"The queries have {num_channels(features)} channels and the support had "
            f"{expected}; embed both with one backbone, channels last."
        )
