"""Invariant-content feature reconstruction, as published."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.core.adaptation import adadelta, descend
from ifr_jax.core.attention import Projections, attention
from ifr_jax.core.errors import InputError, check_choice, check_integer
from ifr_jax.core.linear import LinearHead, fit_linear_head, project
from ifr_jax.core.masking import BATCH_NORM_EPSILON, channel_statistics, standardise
from ifr_jax.core.method import AUGMENTATIONS, Fitted, Method, Needs, check_augmentations, static
from ifr_jax.core.prototypes import support_loss
from ifr_jax.core.representations import Features, Moments, Representation, num_channels
from ifr_jax.core.support import Support, checked, is_concrete, real_on_host

_FUSIONS: dict[str, Callable[[jax.Array, jax.Array, float], jax.Array]] = {
    "scaled_sum": lambda x, r, alpha: x + alpha * r,
    "sum": lambda x, r, alpha: x + r,
    "average": lambda x, r, alpha: (x + r) / 2,
    "max": lambda x, r, alpha: jnp.maximum(x, r),
}


class _Reconstruction(NamedTuple):
    """The attention's weights, the rows A [M, C] that it attends to, and which of them are real [M]."""

    projections: Projections
    rows: jax.Array
    mask: jax.Array

    def __call__(self, maps: jax.Array) -> jax.Array:
        # (x Wq) . (a Wk) = (x Wq Wk') . a, and Wv commutes with the sum over a. So keys and values are
        # both the constant A, which needs no gradient.
        size, height, width, channels = maps.shape
        query, key, value = self.projections
        queries = project(maps.reshape(-1, channels), query @ key.T / math.sqrt(channels))
        attended = attention(queries.reshape(size, height * width, channels), self.rows, self.mask)
        return project(attended.reshape(-1, channels), value).reshape(maps.shape)


class _Learned(NamedTuple):
    reconstruction: _Reconstruction | None
    statistics: Moments | None
    head: LinearHead

    def logits(self, features: Features) -> jax.Array:
        """Classifies features that are already fused."""
        pooled = Representation.POOLED.of(features)
        return self.head.logits(pooled if self.statistics is None else standardise(pooled, self.statistics))


class IFR(Method):
    """IFR, from "Cross-domain Few-shot Classification via Invariant-content Feature Reconstruction".

    With A all positions of the support's augmented views, each position x of a map becomes

        x + alpha r,    r = sum over a in A of softmax_a((Wq x) . (Wk a) / sqrt(C)) Wv a.

    Channels are standardised by the fused support's statistics; maps are pooled, multiplied by W and
    classified by cosine to the class means. Adadelta trains Wq, Wk, Wv and W on the support's cross-entropy.

    This follows the paper's equations; the authors' code is `IFRRelease`. It takes two things from that
    code: logits are ten times the cosine, and the normalisation's scale and shift stay at 1 and 0.

    Attributes:
        alpha: The reconstruction's weight (Table 4).
        init_scale: The size of Wq, Wk and Wv at the start.
        learning_rate: The paper uses 1.0 for Traffic Sign and MNIST, and 0.1 elsewhere.
        weight_decay: Added to the gradient of all four matrices.
        num_steps: Adadelta steps, each on the whole support.
        num_views: Views to make of each image (Table 3); `fit` uses all that the support holds. With 0,
            A is the unaugmented support (Table 9).
        augmentations: Those that the views are made with (Table 8).
        init: "identity", or "xavier" for Xavier-normal matrices drawn from `fit`'s key (Table 5).
        batch_norm: Whether to standardise (Table 6).
        fusion: "scaled_sum" as above, or the "sum", "average" or "max" of x and r (Table 7).
        attention: "auto" skips the attention where it cannot change the logits; "dense" always computes
            it. With "none", r is the same position of the image's own view, and queries stay as they are
            (Table 10).

    Example:
        >>> maps = jax.random.uniform(jax.random.key(0), (4, 3, 3, 8))
        >>> support = Support(maps, labels=[0, 0, 1, 1], num_classes=2, views=maps[None, :, :, ::-1])
        >>> IFR().specialize(support).path
        'shortcut'
        >>> method = IFR(alpha=0.5, init_scale=1.0)
        >>> method.specialize(support).path
        'dense'
        >>> method.predict(method.fit(support), maps).argmax(axis=1).tolist()
        [0, 0, 1, 1]
    """

    alpha: float = 1e-4
    init_scale: float = 1e-4
    learning_rate: float = 0.1
    weight_decay: float = 0.0
    num_steps: int = static(50)
    num_views: int = static(1)
    augmentations: tuple[str, ...] = static(AUGMENTATIONS)
    init: str = static("identity")
    batch_norm: bool = static(True)
    fusion: str = static("scaled_sum")
    attention: str = static("auto")

    def __post_init__(self) -> None:
        check_integer("num_steps", self.num_steps, minimum=0)
        check_integer("num_views", self.num_views, minimum=0)
        check_augmentations(self.augmentations)
        if not isinstance(self.batch_norm, bool | np.bool_):
            raise InputError(f"batch_norm must be True or False, not {self.batch_norm!r}.")
        check_choice("init", self.init, ("identity", "xavier"))
        check_choice("fusion", self.fusion, _FUSIONS)
        check_choice("attention", self.attention, ("auto", "dense", "none"))
        if self.attention == "none" and self.num_views != 1:
            raise InputError("With attention='none' each map is joined to its one view; set num_views to 1.")

    @property
    def needs(self) -> Needs:
        return Needs(Representation.MAPS, self.num_views, self.augmentations)

    @property
    def path(self) -> str:
        return "no attention" if self.attention == "none" else "dense"

    def specialize(self, support: Support) -> Method:
        eligible = self.attention == "auto" and self.batch_norm and self.fusion == "scaled_sum"
        if eligible and is_concrete((self, support)) and self._attention_is_inert(checked(support)):
            return Shortcut(self.learning_rate, self.weight_decay, self.num_steps, self.init)
        return self

    def attention_weights(self, state: Fitted, maps: jax.Array) -> jax.Array:
        """Returns [Q, H, W, M]: how each position of some maps attends to the M positions of the support's views."""
        if state.learned.reconstruction is None:
            raise InputError("This fit computed no attention; fit with attention='dense'.")
        (query, key, _), rows, mask = state.learned.reconstruction
        return jax.nn.softmax(maps @ query @ (rows @ key).T / math.sqrt(maps.shape[-1]), where=mask)

    def _attention_is_inert(self, support: Support) -> bool:
        """Tells whether the attention stays uniform to the last step, by the rule in docs/methods.md."""
        mean, variance = Representation.MOMENTS.of(real_on_host(support.features, support))
        channel_variance = variance.mean(axis=0, dtype=float) + mean.var(axis=0, dtype=float)
        rho_squared = np.sum(channel_variance + mean.mean(axis=0, dtype=float) ** 2)
        if support.views is not None and support.views.size:
            views = real_on_host(np.swapaxes(np.asarray(support.views), 0, 1), support)
            rho_squared = np.maximum(rho_squared, np.mean(views**2, dtype=float) * views.shape[-1])
        sigma = np.sqrt(channel_variance.min() + BATCH_NORM_EPSILON)
        kappa = abs(float(self.alpha)) * rho_squared**1.5 / (sigma * math.sqrt(mean.shape[-1]))
        # A square Xavier-normal matrix stretches some vectors to twice their length.
        scale = abs(float(self.init_scale)) * (2 if self.init == "xavier" else 1)
        rate = float(self.learning_rate)
        return bool(
            scale**3 * kappa <= 1e-6  # The attention starts with no effect,
            and self.num_steps * rate * scale * kappa <= 100  # the loss does not wake it,
            and rate * float(self.weight_decay) <= 1  # and neither does a decay that overshoots zero.
        )

    def _fit(self, support: Support, key: jax.Array) -> _Learned:
        maps = support.features
        views = support.views if self.num_views else maps[None]
        weight, *starts = _starting_matrices(self.init, key, maps)
        optimizer = adadelta(self.learning_rate, self.weight_decay)

        if self.attention == "none":
            if views.shape != (1, *maps.shape):
                raise InputError(f"attention='none' needs views of shape {(1, *maps.shape)}, not {views.shape}.")
            statistics, vectors = self._pool(self._fuse(maps, views[0]), support)
            return _Learned(None, statistics, fit_linear_head(weight, vectors, support, optimizer, self.num_steps))

        rows = views.reshape(-1, maps.shape[-1])
        mask = jnp.broadcast_to(support.mask[:, None, None], views.shape[:-1]).ravel()

        def embed(projections: Projections) -> tuple[Moments | None, jax.Array]:
            return self._pool(self._fuse(maps, _Reconstruction(projections, rows, mask)(maps)), support)

        def loss(parameters: tuple[Projections, jax.Array]) -> tuple[jax.Array, None]:
            projections, weight = parameters
            _, vectors = embed(projections)
            return support_loss(vectors @ weight, support), None

        projections = Projections(*(self.init_scale * start for start in starts))
        (projections, weight), _ = descend(loss, (projections, weight), optimizer, self.num_steps)
        statistics, vectors = embed(projections)
        return _Learned(_Reconstruction(projections, rows, mask), statistics, LinearHead.of(weight, vectors, support))

    def _predict(self, learned: _Learned, features: Features) -> jax.Array:
        if learned.reconstruction is None:
            return learned.logits(features)
        maps = Representation.MAPS.of(features)
        return learned.logits(self._fuse(maps, learned.reconstruction(maps)))

    def _fuse(self, maps: jax.Array, reconstruction: jax.Array) -> jax.Array:
        return _FUSIONS[self.fusion](maps, reconstruction, self.alpha)

    def _pool(self, fused: jax.Array, support: Support) -> tuple[Moments | None, jax.Array]:
        moments = Representation.MOMENTS.of(fused)
        return _batch_norm(moments, support) if self.batch_norm else (None, moments.mean)


class Shortcut(Method):
    """IFR under uniform attention: every position gains the same alpha r, which standardising removes."""

    learning_rate: float
    weight_decay: float
    num_steps: int = static(50)
    init: str = static("identity")

    @property
    def needs(self) -> Needs:
        return Needs(Representation.MOMENTS)

    @property
    def path(self) -> str:
        return "shortcut"

    def _fit(self, support: Support, key: jax.Array) -> _Learned:
        statistics, vectors = _batch_norm(support.features, support)
        weight, *_ = _starting_matrices(self.init, key, vectors)
        optimizer = adadelta(self.learning_rate, self.weight_decay)
        return _Learned(None, statistics, fit_linear_head(weight, vectors, support, optimizer, self.num_steps))

    def _predict(self, learned: _Learned, features: Features) -> jax.Array:
        return learned.logits(features)


def _batch_norm(moments: Moments, support: Support) -> tuple[Moments, jax.Array]:
    """Returns the support's channel statistics, and its pooled vectors standardised by them."""
    statistics = channel_statistics(moments, support.mask)
    return statistics, standardise(moments.mean, statistics)


def _starting_matrices(init: str, key: jax.Array, features: jax.Array) -> list[jax.Array]:
    """Returns W, Wq, Wk and Wv, before `init_scale`."""
    size, dtype = num_channels(features), features.dtype
    if init == "identity":
        return [jnp.eye(size, dtype=dtype)] * 4
    return [jax.random.normal(k, (size, size), dtype) / math.sqrt(size) for k in jax.random.split(key, 4)]
