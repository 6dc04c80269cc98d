"""The images of one episode: the labelled `Support`, and the unlabelled `Queries`.

Either may be padded, so that many episodes share one shape. A mask is true where data is real. The checks of what
callers give come after the two classes, and then the operations that ignore padding.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from ifr_jax.core.outputs import Features, Moments, is_maps, num_channels, num_images, wrong_form
from ifr_jax.errors import InputError, check_integer

EXCLUDED = -1e9
"""A logit whose probability is exactly zero. It is finite, so that zero times it is zero."""

BATCH_NORM_EPSILON = 1e-5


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
        _lists_to_arrays(self, "labels", "mask")

    @property
    def members(self) -> Bool[Array, "K N"]:
        """Whether each image is a real one of each class."""
        members = jnp.arange(self.num_classes)[:, None] == self.labels
        return members if self.mask is None else members & self.mask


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
        _lists_to_arrays(self, "mask")


def validate_support(support: Support) -> Support:
    """Returns the support with labels and mask as arrays, or refuses one that is malformed."""
    check_integer("num_classes", support.num_classes, minimum=1)
    size = validate_features(support.features)
    labels = _as_array(support.labels)
    if labels.shape != (size,):
        raise InputError(f"The support has {size} images, so labels needs shape ({size},), not {labels.shape}.")
    if not np.issubdtype(labels.dtype, np.integer):
        raise InputError(f"Support labels must be integers, not {labels.dtype}.")
    if support.views is not None:
        _check_views(support.views.shape, support.features)

    mask = _validate_mask("support", support.features, support.mask)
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


def no_queries(like: Features) -> Queries:
    """Returns an empty set of queries. No array may be empty, so it holds one padded image, shaped as these are."""
    return Queries(jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), like), np.zeros(1, bool))


def validate_queries(queries: Queries, like: Features) -> Queries:
    """Returns the queries with a mask, or refuses ones that are malformed or not from the backbone of `like`."""
    if not isinstance(queries, Queries):
        raise InputError(f"Give the unlabelled images as Queries(features), not as a {type(queries).__name__}.")
    size = validate_features(queries.features)
    check_channels(queries.features, num_channels(like))
    if size == 0:
        return no_queries(like)
    return queries.replace(mask=_validate_mask("unlabelled set", queries.features, queries.mask))


def validate_features(features: Features) -> int:
    """Returns the number of images, or refuses what is not a pytree of arrays with one length."""
    lengths = {getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(features)}
    if len(lengths) != 1 or () in lengths:
        raise wrong_form(features, "arrays with a row for each image")
    return num_images(features)


def _validate_mask(owner: str, features: Features, mask: Any) -> Any:
    """Returns booleans [N], or refuses a mask of another length, or one that lets in features that are not finite."""
    size = num_images(features)
    mask = np.ones(size, bool) if mask is None else _as_array(mask).astype(bool)
    if mask.shape != (size,):
        raise InputError(f"The {owner} has {size} images, so mask needs shape ({size},), not {mask.shape}.")
    if is_concrete((features, mask)):
        for values in jax.tree.leaves(real_on_host(features, mask)):
            if not np.isfinite(values).all():
                raise InputError(f"A real image of the {owner} has features that are not finite; mask or remove it.")
    return mask


def check_channels(features: Features, expected: int) -> None:
    """Refuses queries that cannot be from the support's backbone."""
    if num_channels(features) != expected:
        raise InputError(
            f"The queries have {num_channels(features)} channels and the support had "
            f"{expected}; embed both with one backbone, channels last."
        )


def is_concrete(tree: Any) -> bool:
    """Tells whether the host can read every value, which it cannot inside `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def real_on_host(features: Features, mask: Any) -> Features:
    """Returns the rows of concrete features that belong to real images, in NumPy."""
    rows = slice(None) if np.all(mask) else np.asarray(mask, bool)  # A slice copies nothing.
    return jax.tree.map(lambda x: np.asarray(x)[rows], features)


def _as_array(values: Any) -> Any:
    """Returns an array, and leaves one that is traced or on a device where it is."""
    return values if isinstance(values, jax.Array) else np.asarray(values)


def _lists_to_arrays(instance: Any, *names: str) -> None:
    """Converts those of a frozen dataclass's fields that hold lists, since to JAX a list is a tree of scalars."""
    for name in names:
        values = getattr(instance, name)
        if isinstance(values, list | tuple | range):
            object.__setattr__(instance, name, np.asarray(values) if is_concrete(values) else jnp.asarray(values))


def zero_padding(features: Features, mask: Bool[Array | np.ndarray, " N"]) -> Features:
    """Sets padded images to zero. Unlike a product with the mask, this also removes NaN."""
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(mask, range(1, x.ndim)), x, 0), features)


def masked_mean(values: Float[Array, " N *rest"], mask: Bool[Array | np.ndarray, " N"]) -> Float[Array, " *rest"]:
    """Averages over the real images of the first axis."""
    chex.assert_equal_shape_prefix([values, mask], 1)
    return zero_padding(values, mask).sum(axis=0) / jnp.maximum(mask.sum(), 1).astype(values.dtype)


def keys_for(key: PRNGKeyArray, mask: Bool[Array, " N"]) -> Shaped[Array, " N *words"]:
    """Returns a random key for each image. Padding does not change the keys of the real ones."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.cumsum(mask))


def channel_statistics(moments: Moments, mask: Bool[Array, " N"]) -> Moments:
    """Pools the moments [N, C] of real images into those [C] of all their positions together."""
    mean = masked_mean(moments.mean, mask)
    # The mean of squares less the squared mean would cancel in float32.
    return Moments(mean, masked_mean(moments.variance + (moments.mean - mean) ** 2, mask))


def standardise(vectors: Float[Array, "N C"], statistics: Moments) -> Float[Array, "N C"]:
    """Applies batch normalisation with scale 1 and shift 0. It is affine, so it commutes with pooling."""
    return (vectors - statistics.mean) * jax.lax.rsqrt(statistics.variance + BATCH_NORM_EPSILON)
