"""The query loss of one episode, as a function of method, backbone and pixels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ifr_jax.backbones.architectures import Pretrained, check_image_size
from ifr_jax.backbones.backbone import Backbone
from ifr_jax.core.errors import InputError
from ifr_jax.core.masking import masked_mean, zero_padding
from ifr_jax.core.method import Method
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.support import Support, checked, is_concrete, without_padding
from ifr_jax.core.tiles import in_blocks
from ifr_jax.data.augmentation import augment
from ifr_jax.features.embedder import features_of

_BLOCK_PIXELS = 32 * 224**2


def episode_loss(
    method: Method,
    backbone: Backbone,
    support: Support,
    query: jax.Array,
    query_labels: jax.Array,
    key: jax.Array | None = None,
) -> jax.Array:
    """Adapts to the support, and returns the mean cross-entropy of the queries.

    Gradients reach the method's hyperparameters, the backbone's weights and the pixels. The backward pass recomputes
    each adaptation step and each block of images, so it keeps only the adapted weights and optimiser state of a step.

    Args:
        method: Under `grad` or `jit` it is not specialised, so IFR is dense.
        backbone: With a `preprocessing`, as `load_backbone` returns.
        support: Its features are resized pixels [N, size, size, 3] from 0 to 1, and so are any views. If the method
            needs views and it has none, they are drawn from `key`.
        query: Such pixels [Q, size, size, 3].
        query_labels: Integers [Q]. A negative one marks padding.
        key: By default, `jax.random.key(0)`.
    """
    labels = jnp.asarray(query_labels)
    _check(backbone, support, query, labels)
    view_key, fit_key = jax.random.split(jax.random.key(0) if key is None else key)
    method, support = method.for_backbone(backbone), without_padding(checked(support))
    needs, views = method.needs, support.views

    def embed(pixels: jax.Array, form: Representation) -> Features:
        size = max(1, _BLOCK_PIXELS // (pixels.shape[1] * pixels.shape[2]))
        return in_blocks(lambda block: features_of(backbone, block, (form,))[0], pixels, size)

    if needs.num_views and views is None:
        one = jax.vmap(functools.partial(augment, names=needs.augmentations))
        views = jax.vmap(one, (0, None))(
            jax.random.split(view_key, (needs.num_views, len(support.labels))), support.features
        )
    views = jnp.stack([embed(view, Representation.MAPS) for view in views]) if needs.num_views else None
    state = method.fit(support.replace(features=embed(support.features, needs.representation), views=views), fit_key)
    logits = method.predict(state, embed(zero_padding(query, labels >= 0), needs.representation))
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return masked_mean(errors, labels >= 0)


def _check(backbone: Backbone, support: Support, query: jax.Array, labels: jax.Array) -> None:
    is_unknown = is_concrete(labels) and np.any(np.asarray(labels) >= support.num_classes)
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or is_unknown:
        raise InputError(f"query_labels must be a list of whole numbers below num_classes, {support.num_classes}.")
    for name, images, count in (("support", support.features, len(support.labels)), ("query", query, len(labels))):
        if jnp.ndim(images) != 4 or (len(images), images.shape[3]) != (count, 3):
            raise InputError(f"The {name} needs pixels of shape [{count}, size, size, 3], not {jnp.shape(images)}.")
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"The {name}'s pixels are {images.dtype}; give floats from 0 to 1.")
        if isinstance(backbone, Pretrained):
            check_image_size(backbone.architecture, images.shape[1])
