"""IFR as its authors' repository computes it.

Its attention takes the softmax over one image's P rows, in full or to first order. The queries arrive divided by
sqrt(C), so a logit is q . k. Padded rows are zero, so they add nothing to the result or to the bound on its error.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import LinearHead, adadelta, descend
from ifr_jax.core.attention import Projections, attend_by_image, for_whole_batch, softmax
from ifr_jax.core.method import AUGMENTATIONS, Method, Needs
from ifr_jax.core.outputs import MAPS, MOMENTS, POOLED, Features, Moments
from ifr_jax.core.prototypes import support_loss
from ifr_jax.core.support import Support, channel_statistics, standardise
from ifr_jax.fields import static
from ifr_jax.methods.registry import register
from ifr_jax.runtime.kernels import project

_MOMENTUM = 0.9  # Of the running averages, which start where PyTorch starts them.
_STARTING_MEAN, _STARTING_VARIANCE = 0.0, 1.0


def dense_attention(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, "N P C"]:
    """Returns the sum over keys m of softmax_p(q_p . k_m) v_m, in time N P M C."""
    return attend_by_image(lambda image: softmax(image @ keys.T, 0) @ values, queries, len(keys))


def linear_attention(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, "N P C"]:
    """Returns the same with each weight expanded as (1 + (q_p - mean q) . k_m) / P, in time (N P + M) C^2."""
    _, num_rows, channels = queries.shape
    centred = _centred(queries).reshape(-1, channels)
    keys_by_values = project(keys.T, values)
    first_order = project(centred, keys_by_values).reshape(queries.shape)
    return (values.sum(axis=0) + first_order) / num_rows


def auto_attention(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, "N P C"]:
    """Takes the expansion if it gives the result to rounding, and the softmax otherwise."""
    is_exact = expansion_error(queries, keys, values) < jnp.finfo(queries.dtype).eps
    return jax.lax.cond(
        for_whole_batch(is_exact),
        lambda: linear_attention(queries, keys, values),
        lambda: dense_attention(queries, keys, values),
    )


def expansion_error(
    queries: Float[Array, "N P C"], keys: Float[Array, "M C"], values: Float[Array, "M C"]
) -> Float[Array, ""]:
    """Bounds the expansion's mean error over any image's rows, as a share of sum |v| / P, to leading order.

    With l = (q - mean q) . k, it drops (l^2 - mean l^2) / 2P from each weight. The mean size of that over the rows
    is at most mean |q - mean q|^2 |k|^2 / P. Rounding each weight by a share eps has a bound of eps on the same scale.
    """
    query_spread = jnp.sum(_centred(queries) ** 2, axis=-1).mean(axis=1)
    key_squares = jnp.sum(keys**2, axis=-1)
    value_lengths = jnp.linalg.norm(values, axis=-1)
    return query_spread.max(initial=0) * jnp.average(key_squares, weights=value_lengths)


def _centred(queries: Float[Array, "N P C"]) -> Float[Array, "N P C"]:
    return queries - queries.mean(axis=1, keepdims=True)


ATTENTIONS = {"auto": auto_attention, "dense": dense_attention, "linear": linear_attention}


class IFRReleaseState(NamedTuple):
    """The attention's weights, the maps that it attends to, the running averages and the classifier."""

    projections: Projections
    views: Float[Array, "M H W C"]
    statistics: Moments
    head: LinearHead


@register("ifr_release")
class IFRRelease(Method):
    """IFR as its authors' code computes it, `ifr_release`, with the settings of their published command.

    Use it to compare with [their repository](https://github.com/HongduanTian/IFR), which differs from the paper, and so
    from `IFR`, in three ways besides its settings.

    - Each projected map is laid out as [C, H, W] and read as rows of C numbers, so a row is not a position.
    - The softmax runs over one image's rows and not over the keys, so r grows with the support.
    - Prediction standardises with running averages of the training steps' statistics.

    This class departs from that code in two ways. The running averages start afresh in each episode, where theirs are
    never reset. Each view has its own draw of the paper's augmentations, where they draw once for the whole support,
    and give the colour jitter values from 0 to 255.

    **In linear time.** This attention does not stay uniform, but it starts faint. To first order in its logits, each of
    an image's P rows gets

        r = (sum of the values + (q - mean q) K'V / sqrt(C)) / P,

    in which K'V is one C x C matrix for the whole support. "auto" takes this expansion while a bound on its error in r
    is below the floating-point type's epsilon. The gradient's error is of the order of that bound's root. Under `vmap`,
    a batch takes the expansion only if all its episodes may, and so do the queries of one `predict`.

    Attributes:
        alpha: As in `IFR`. Default: `10.0`.
        init_scale: As in `IFR`. Default: `0.0001`.
        learning_rate: As in `IFR`. Default: `0.1`.
        weight_decay: As in `IFR`. Default: `0.1`.
        num_steps: As in `IFR`. Default: `40`.
        num_views: As in `IFR`, but at least 1. Default: `1`.
        augmentations: As in `IFR`. Default: `("crop", "color_jitter", "grayscale", "flip")`.
        attention: "dense" computes the softmax, in time that grows with the square of the support. "linear" always
            expands it, which is an approximation once the attention has grown. "auto" chooses at each step.
            Default: `"auto"`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> maps = np.random.default_rng(0).random((4, 3, 3, 8))
        >>> support = Support(maps, labels=[0, 0, 1, 1], num_classes=2, views=maps[None, :, :, ::-1])
        >>> method = methods.IFRRelease()
        >>> method.predict(method.fit(support), maps).argmax(axis=1).tolist()
        [0, 0, 1, 1]
    """

    alpha: float = 10.0
    init_scale: float = 1e-4
    learning_rate: float = 0.1
    weight_decay: float = 0.1
    num_steps: int = static(40)
    num_views: int = static(1, minimum=1)
    augmentations: tuple[str, ...] = static(AUGMENTATIONS, choices=AUGMENTATIONS)
    attention: str = static("auto", choices=ATTENTIONS)

    @property
    def needs(self) -> Needs:
        return Needs(MAPS, self.num_views, self.augmentations)

    @property
    def path(self) -> str:
        return self.attention

    def _fit(self, support: Support, key: PRNGKeyArray) -> IFRReleaseState:
        maps = support.features
        views = support.views.reshape(-1, *support.views.shape[2:])

        def loss(parameters: tuple[Projections, Float[Array, "C C"]]) -> tuple[Float[Array, ""], Moments]:
            projections, weight = parameters
            moments = MOMENTS.of(self._fuse(projections, maps, views))
            statistics = channel_statistics(moments, support.mask)
            return support_loss(standardise(moments.mean, statistics) @ weight, support), statistics

        identity = jnp.eye(maps.shape[-1], dtype=maps.dtype)
        small = self.init_scale * identity
        start = Projections(small, small, small), identity
        optimizer = adadelta(self.learning_rate, self.weight_decay)
        (projections, weight), history = descend(loss, start, optimizer, self.num_steps)

        count = support.mask.sum(dtype=maps.dtype) * maps.shape[1] * maps.shape[2]
        unbiased = history.variance * count / jnp.maximum(count - 1, 1)
        statistics = Moments(
            _running_average(_STARTING_MEAN, history.mean), _running_average(_STARTING_VARIANCE, unbiased)
        )
        vectors = standardise(POOLED.of(self._fuse(projections, maps, views)), statistics)
        return IFRReleaseState(projections, views, statistics, LinearHead.of(weight, vectors, support))

    def _predict(self, learned: IFRReleaseState, features: Features) -> Float[Array, "Q K"]:
        fused = self._fuse(learned.projections, MAPS.of(features), learned.views)
        return learned.head.logits(standardise(POOLED.of(fused), learned.statistics))

    def _fuse(
        self, projections: Projections, maps: Float[Array, "N H W C"], views: Float[Array, "M h w C"]
    ) -> Float[Array, "N H W C"]:
        size, height, width, channels = maps.shape
        queries = _project_to_rows(maps, projections.query) / math.sqrt(channels)
        keys = _project_to_rows(views, projections.key).reshape(-1, channels)
        # A padded view is zero, so its values add nothing; no softmax runs over the keys to count it.
        values = _project_to_rows(views, projections.value).reshape(-1, channels)
        rows = ATTENTIONS[self.attention](queries, keys, values)
        return maps + self.alpha * rows.reshape(size, channels, height, width).transpose(0, 2, 3, 1)


def _project_to_rows(maps: Float[Array, "N H W C"], matrix: Float[Array, "C C"]) -> Float[Array, "N H*W C"]:
    """Projects each map, and reads its channels-first memory as [P, C], without transposing back."""
    size, height, width, channels = maps.shape
    projected = project(maps.reshape(-1, channels), matrix).reshape(maps.shape)
    return projected.transpose(0, 3, 1, 2).reshape(size, height * width, channels)


def _running_average(start: float, history: Float[Array, "steps C"]) -> Float[Array, " C"]:
    """Returns the result of `average = momentum x average + (1 - momentum) x value` over the values."""
    ages = jnp.arange(len(history), dtype=history.dtype)[::-1]
    return _MOMENTUM ** len(history) * start + (1 - _MOMENTUM) * _MOMENTUM**ages @ history
