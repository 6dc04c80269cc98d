"""The query loss of one episode, as a function of method, backbone and pixels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.models.joint import check_trainable
from ifr_jax.backbones.wrapper import wrap
from ifr_jax.core.masking import masked_mean, zero_padding
from ifr_jax.core.method import Method, Needs, fit_with_pool
from ifr_jax.core.queries import Queries
from ifr_jax.core.readouts import MAPS, Readout
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support, validate_support, without_padding
from ifr_jax.core.validation import is_concrete
from ifr_jax.data.augmentation import augment
from ifr_jax.errors import InputError
from ifr_jax.features.forward import features_of
from ifr_jax.runtime.blocks import in_blocks
from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.precision import callers_precision, full_precision


@callers_precision()
def episode_loss(
    method: Method,
    backbone: nnx.Module,
    support: Support,
    query: jax.Array,
    query_labels: jax.Array,
    key: jax.Array | None = None,
) -> jax.Array:
    """Adapts to the support, and returns the mean cross-entropy of the queries.

    Gradients reach the method's hyperparameters, the backbone's weights and the pixels. A backbone's gradient includes
    its batch norms' statistics; choose among them with `nnx.split`. The backward pass recomputes each adaptation step
    and each block of images, so it keeps only the adapted weights and optimiser state of a step.

    Args:
        method: Under `grad` or `jit` it is not specialised, so IFR is dense.
        backbone: What `load_backbone` returns, or your own module with a `preprocessing`. It decides the pooling.
        support: Its features are resized pixels [N, size, size, 3] from 0 to 1, and so are any views. If the method
            needs views and the support has none, they are drawn from `key`.
        query: Such pixels [Q, size, size, 3]. The method sees them in this order, so shuffle them.
        query_labels: Integers [Q]. A negative one marks padding.
        key: By default it is `jax.random.key(0)`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from ifr_jax import Support, episode_loss, load_backbone, methods
        >>> pixels = np.random.default_rng(0).random((6, 32, 32, 3), np.float32)
        >>> support = Support(pixels[:4], labels=[0, 0, 1, 1], num_classes=2)
        >>> differentiate = jax.jit(jax.grad(episode_loss))
        >>> gradient = differentiate(methods.URL(), load_backbone(image_size=32), support, pixels[4:], np.array([0, 1]))
        >>> bool(abs(gradient.learning_rate) > 0)
        True
    """
    network, labels = wrap(backbone), jnp.asarray(query_labels)
    _check(network, support, query, labels)
    view_key, fit_key = jax.random.split(jax.random.key(0) if key is None else key)
    method, support = method.for_backbone(network), without_padding(validate_support(support))
    needs, is_real = method.needs, labels >= 0

    def embed(pixels: jax.Array, readout: Readout) -> Features:
        size = max(1, device_policy().kept_pixels // (pixels.shape[1] * pixels.shape[2]))
        return in_blocks(lambda block: features_of(network, block, [readout])[0], pixels, size)

    views = None
    if needs.num_views:
        pixels = _draw_views(view_key, support.features, needs) if support.views is None else support.views
        views = jnp.stack([embed(view, MAPS) for view in pixels])
    support = support.replace(features=embed(support.features, needs.representation), views=views)
    queries = Queries(embed(zero_padding(query, is_real), needs.representation), is_real)

    logits = method.predict(fit_with_pool(method, support, fit_key, queries), queries.features)
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return masked_mean(errors, is_real)


def _draw_views(key: jax.Array, pixels: jax.Array, needs: Needs) -> jax.Array:
    one_view = jax.vmap(functools.partial(augment, names=needs.augmentations))
    keys = jax.random.split(key, (needs.num_views, len(pixels)))
    with full_precision():  # The views are the same at any precision.
        return jax.vmap(one_view, in_axes=(0, None))(keys, pixels)


def _check(backbone: Backbone, support: Support, query: jax.Array, labels: jax.Array) -> None:
    check_trainable(backbone)
    is_unknown = is_concrete(labels) and np.any(np.asarray(labels) >= support.num_classes)
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or is_unknown:
        raise InputError(f"query_labels must be a list of whole numbers below num_classes, {support.num_classes}.")
    for name, images, count in (("support", support.features, len(support.labels)), ("query", query, len(labels))):
        if jnp.ndim(images) != 4 or (len(images), images.shape[3]) != (count, 3):
            raise InputError(f"The {name} needs pixels of shape [{count}, size, size, 3], not {jnp.shape(images)}.")
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"The {name}'s pixels are {images.dtype}; give floats from 0 to 1.")
        backbone.architecture.check_image_size(images.shape[1])
