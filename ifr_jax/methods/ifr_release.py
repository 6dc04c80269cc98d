"""IFR as its authors' repository computes it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ifr_jax.core.adaptation import adadelta, descend
from ifr_jax.core.attention import Projections, blockwise, softmax
from ifr_jax.core.errors import check_integer
from ifr_jax.core.linear import LinearHead
from ifr_jax.core.masking import channel_statistics, standardise
from ifr_jax.core.method import AUGMENTATIONS, Method, Needs, check_augmentations, static
from ifr_jax.core.prototypes import support_loss
from ifr_jax.core.representations import Features, Moments, Representation
from ifr_jax.core.support import Support

_MOMENTUM = 0.9


class _Learned(NamedTuple):
    projections: Projections
    views: jax.Array
    statistics: Moments
    head: LinearHead


class IFRRelease(Method):
    """The head in github.com/HongduanTian/IFR, with the settings of its published command.

    It differs from `IFR` in three ways. Each projected map is laid out as [C, H, W] and read as rows of C
    numbers, so a row is not a position. The softmax runs over one image's rows, not over the keys.
    Prediction standardises with running averages of the training steps' statistics.

    Unlike that repository, the running averages start afresh in each episode, and each view has its own
    draw of the paper's augmentations.

    Attributes:
        alpha, init_scale, learning_rate, weight_decay, num_steps, augmentations: As in `IFR`.
        num_views: Views to make of each image, at least one; `fit` uses all that the support holds.

    Example:
        >>> maps = jax.random.uniform(jax.random.key(0), (4, 3, 3, 8))
        >>> support = Support(maps, labels=[0, 0, 1, 1], num_classes=2, views=maps[None, :, :, ::-1])
        >>> IFRRelease().predict(IFRRelease().fit(support), maps).argmax(axis=1).tolist()
        [0, 0, 1, 1]
    """

    alpha: float = 10.0
    init_scale: float = 1e-4
    learning_rate: float = 0.1
    weight_decay: float = 0.1
    num_steps: int = static(40)
    num_views: int = static(1)
    augmentations: tuple[str, ...] = static(AUGMENTATIONS)

    def __post_init__(self) -> None:
        check_integer("num_steps", self.num_steps, minimum=0)
        check_integer("num_views", self.num_views, minimum=1)
        check_augmentations(self.augmentations)

    @property
    def needs(self) -> Needs:
        return Needs(Representation.MAPS, self.num_views, self.augmentations)

    def _fit(self, support: Support, key: jax.Array) -> _Learned:
        maps = support.features
        views = support.views.reshape(-1, *support.views.shape[2:])

        def loss(parameters: tuple[Projections, jax.Array]) -> tuple[jax.Array, Moments]:
            projections, weight = parameters
            moments = Representation.MOMENTS.of(self._fuse(projections, maps, views))
            statistics = channel_statistics(moments, support.mask)
            return support_loss(standardise(moments.mean, statistics) @ weight, support), statistics

        identity = jnp.eye(maps.shape[-1], dtype=maps.dtype)
        start = Projections(*[self.init_scale * identity] * 3), identity
        optimizer = adadelta(self.learning_rate, self.weight_decay)
        (projections, weight), history = descend(loss, start, optimizer, self.num_steps)

        count = support.mask.sum(dtype=maps.dtype) * maps.shape[1] * maps.shape[2]
        unbiased = history.variance * count / jnp.maximum(count - 1, 1)
        statistics = Moments(_running_average(0.0, history.mean), _running_average(1.0, unbiased))
        vectors = standardise(Representation.POOLED.of(self._fuse(projections, maps, views)), statistics)
        return _Learned(projections, views, statistics, LinearHead.of(weight, vectors, support))

    def _predict(self, learned: _Learned, features: Features) -> jax.Array:
        fused = self._fuse(learned.projections, Representation.MAPS.of(features), learned.views)
        return learned.head.logits(standardise(Representation.POOLED.of(fused), learned.statistics))

    def _fuse(self, projections: Projections, maps: jax.Array, views: jax.Array) -> jax.Array:
        size, height, width, channels = maps.shape
        queries = _as_rows(maps @ projections.query) / math.sqrt(channels)
        keys = _as_rows(views @ projections.key).reshape(-1, channels)
        # A padded view is zero, so its values add nothing; no softmax runs over the keys to count it.
        values = _as_rows(views @ projections.value).reshape(-1, channels)
        rows = blockwise(lambda image: softmax(image @ keys.T, 0) @ values, queries, len(keys))
        return maps + self.alpha * rows.reshape(size, channels, height, width).transpose(0, 2, 3, 1)


def _as_rows(maps: jax.Array) -> jax.Array:
    """Reads each map's channels-first memory as [P, C], without transposing back."""
    size, height, width, channels = maps.shape
    return maps.transpose(0, 3, 1, 2).reshape(size, height * width, channels)


def _running_average(start: float, history: jax.Array) -> jax.Array:
    """Returns the result of `average = 0.9 average + 0.1 value` over the values [steps, C]."""
    ages = jnp.arange(len(history), dtype=history.dtype)[::-1]
    return _MOMENTUM ** len(history) * start + (1 - _MOMENTUM) * _MOMENTUM**ages @ history
