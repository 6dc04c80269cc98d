"""Invariant-content feature reconstruction, as published."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.adaptation import LinearHead, adadelta, descend, fit_linear_head
from ifr_jax.core.attention import Projections, attention
from ifr_jax.core.method import AUGMENTATIONS, Fitted, Method, Needs
from ifr_jax.core.outputs import MAPS, MOMENTS, POOLED, Features, Maps, Moments, Scalar
from ifr_jax.core.prototypes import support_loss
from ifr_jax.core.support import (
    BATCH_NORM_EPSILON,
    Support,
    channel_statistics,
    is_concrete,
    real_on_host,
    standardise,
    validate_support,
)
from ifr_jax.errors import InputError
from ifr_jax.fields import static
from ifr_jax.methods.registry import register
from ifr_jax.runtime.kernels import project
from ifr_jax.runtime.precision import callers_precision

# The bounds within which the attention stays uniform, which the docstring of `IFR` explains.
_MAX_STARTING_EFFECT = 1e-6
_MAX_GROWTH = 100
_MAX_DECAY_STEP = 1  # A larger one overshoots zero.
_XAVIER_STRETCH = 2  # A square Xavier-normal matrix stretches some vectors to twice their length.

_NUM_MATRICES = 4  # W, Wq, Wk and Wv.

_FUSIONS: dict[str, Callable[[Maps, Maps, Scalar], Maps]] = {
    "scaled_sum": lambda x, r, alpha: x + alpha * r,
    "sum": lambda x, r, alpha: x + r,
    "average": lambda x, r, alpha: (x + r) / 2,
    "max": lambda x, r, alpha: jnp.maximum(x, r),
}


class Reconstruction(NamedTuple):
    """The attention's weights, the rows A that it attends to, and which of them are real."""

    projections: Projections
    rows: Float[Array, "M C"]
    mask: Bool[Array, " M"]

    def __call__(self, maps: Maps) -> Maps:
        # (x Wq) . (a Wk) = (x Wq Wk') . a, and Wv commutes with the sum over a. So keys and values are
        # both the constant A, which needs no gradient.
        size, height, width, channels = maps.shape
        query, key, value = self.projections
        queries = project(maps.reshape(-1, channels), query @ key.T / math.sqrt(channels))
        attended = attention(queries.reshape(size, height * width, channels), self.rows, self.mask)
        return project(attended.reshape(-1, channels), value).reshape(maps.shape)


class IFRState(NamedTuple):
    """The attention and the channels' statistics, where the settings use them, and the classifier."""

    reconstruction: Reconstruction | None
    statistics: Moments | None
    head: LinearHead

    def logits(self, features: Features) -> Float[Array, "Q K"]:
        """Classifies features that are already fused."""
        pooled = POOLED.of(features)
        return self.head.logits(pooled if self.statistics is None else standardise(pooled, self.statistics))


@register("ifr")
class IFR(Method):
    """IFR, `ifr`, which rebuilds each position of a map by attention to augmented views of the support.

    It is from "Cross-domain Few-shot Classification via Invariant-content Feature Reconstruction" (Tian et al., IJCV
    2025), which [the authors' repository](https://github.com/HongduanTian/IFR) cites. This class follows the paper's
    equations, and `IFRRelease` follows their code. With A all positions of the views' maps, each position x of a map
    becomes

        x + alpha r,    r = sum over a in A of softmax_a((Wq x) . (Wk a) / sqrt(C)) Wv a.

    Each channel is then standardised by its mean and variance over the support. The maps are averaged, multiplied by W,
    and classified by cosine to the class means. Adadelta trains Wq, Wk, Wv and W on the support's cross-entropy.

    Two things come from the authors' code: logits are ten times the cosine, and the normalisation's scale and shift
    stay at 1 and 0. The paper's text starts them at 0 and 1, which would erase the features. The tables named here are
    those of the paper's earlier, anonymous version. The code has no options for Tables 5, 7 and 10, so those settings
    are our reading of the paper.

    **The views.** Each has its own draw of these, applied in this order to the resized image.

    | Name | Effect |
    |---|---|
    | `crop` | Keeps 75 to 100% of the area, with an aspect ratio from 3/4 to 4/3, and resizes it back |
    | `color_jitter` | With probability 0.3, changes brightness, contrast, saturation and hue by up to 5% |
    | `grayscale` | Removes the colour, with probability 0.2 |
    | `flip` | Mirrors left and right, with probability 0.5 |

    **The shortcut.** At the published settings the attention changes nothing. Its matrices are so small that every
    position attends to all of A equally, so all gain the same vector, and standardising takes it away again. To make it
    matter, try `alpha=0.5` and `init_scale=1`. Its time then grows with the square of the support.

    With `attention="auto"`, an episode whose attention would stay uniform skips it, and needs no views. An empirical
    rule decides. Let rho^2 be the mean of |x|^2 over the support's positions, or over the views' if that is larger. Let
    sigma^2 be the smallest channel variance plus 1e-5, and s be `init_scale`, doubled for a Xavier start. The shortcut
    needs `batch_norm`, the "scaled_sum" fusion, and

        s^3 kappa <= 1e-6,  where kappa = alpha rho^3 / (sigma sqrt(C))
        num_steps x learning_rate x s x kappa <= 100
        learning_rate x weight_decay <= 1

    The rule assumes that the queries are of the support's magnitude. Under `jit`, `vmap` or `grad` it cannot read the
    support, so IFR is dense and needs views unless you call `specialize` first, outside.

    Attributes:
        alpha: The reconstruction's weight (Table 4). Default: `0.0001`.
        init_scale: Wq, Wk and Wv start at this times the identity. Default: `0.0001`.
        learning_rate: The paper uses 1.0 for Traffic Sign and MNIST, and 0.1 elsewhere. Default: `0.1`.
        weight_decay: It applies to all four matrices. Default: `0.0`.
        num_steps: The number of Adadelta steps. Default: `50`.
        num_views: How many views are made of each image (Table 3); `fit` uses all that the support holds. With 0, A is
            the support itself (Table 9). Default: `1`.
        augmentations: Those that the views are made with (Table 8). Default:
            `("crop", "color_jitter", "grayscale", "flip")`.
        init: "identity", or "xavier" for Xavier-normal matrices drawn from `fit`'s key (Table 5). Default:
            `"identity"`.
        batch_norm: Whether to standardise (Table 6). Default: `True`.
        fusion: "scaled_sum" as above, or the "sum", "average" or "max" of x and r (Table 7). Default: `"scaled_sum"`.
        attention: "auto" takes the shortcut where it may, and "dense" never does. With "none", r is the same position
            of the image's own view, and queries stay as they are (Table 10). Default: `"auto"`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> maps = np.random.default_rng(0).random((4, 3, 3, 8))
        >>> support = Support(maps, labels=[0, 0, 1, 1], num_classes=2, views=maps[None, :, :, ::-1])
        >>> methods.IFR().specialize(support).path
        'shortcut'
        >>> method = methods.IFR(alpha=0.5, init_scale=1.0)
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
    augmentations: tuple[str, ...] = static(AUGMENTATIONS, choices=AUGMENTATIONS)
    init: str = static("identity", choices=("identity", "xavier"))
    batch_norm: bool = static(True)
    fusion: str = static("scaled_sum", choices=_FUSIONS)
    attention: str = static("auto", choices=("auto", "dense", "none"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention == "none" and self.num_views != 1:
            raise InputError("With attention='none' each map is joined to its one view; set num_views to 1.")

    @property
    def needs(self) -> Needs:
        return Needs(MAPS, self.num_views, self.augmentations)

    @property
    def path(self) -> str:
        return "no attention" if self.attention == "none" else "dense"

    def specialize(self, support: Support) -> Method:
        eligible = self.attention == "auto" and self.batch_norm and self.fusion == "scaled_sum"
        if eligible and is_concrete((self, support)) and self._attention_is_inert(validate_support(support)):
            return Shortcut(self.learning_rate, self.weight_decay, self.num_steps, self.init)
        return self

    @callers_precision()
    def attention_weights(self, state: Fitted, maps: Features) -> Float[Array, "Q H W M"]:
        """Returns how each position of some maps attends to the M positions of the support's views."""
        if state.learned.reconstruction is None:
            raise InputError("This fit computed no attention; fit with attention='dense'.")
        (query, key, _), rows, mask = state.learned.reconstruction
        scores = MAPS.of(maps) @ query @ (rows @ key).T / math.sqrt(len(key))
        return jax.nn.softmax(scores, where=mask)

    def _attention_is_inert(self, support: Support) -> bool:
        """Tells whether the attention stays uniform to the last step, by the rule in the class's docstring."""
        mean, variance = MOMENTS.of(real_on_host(support.features, support.mask))
        mean, variance = (x.astype(np.promote_types(x.dtype, np.float32), copy=False) for x in (mean, variance))
        channel_variance = variance.mean(axis=0).astype(float) + mean.var(axis=0)
        rho_squared = np.sum(channel_variance + mean.mean(axis=0).astype(float) ** 2)
        if support.views is not None and support.views.size:
            views = real_on_host(np.swapaxes(np.asarray(support.views), 0, 1), support.mask)
            rho_squared = np.maximum(rho_squared, np.mean(views**2, dtype=float) * views.shape[-1])
        sigma = np.sqrt(channel_variance.min() + BATCH_NORM_EPSILON)
        kappa = abs(float(self.alpha)) * rho_squared**1.5 / (sigma * math.sqrt(mean.shape[-1]))
        scale = abs(float(self.init_scale)) * (_XAVIER_STRETCH if self.init == "xavier" else 1)
        rate = float(self.learning_rate)
        starts_inert = scale**3 * kappa <= _MAX_STARTING_EFFECT
        loss_leaves_it = self.num_steps * rate * scale * kappa <= _MAX_GROWTH
        decay_leaves_it = rate * float(self.weight_decay) <= _MAX_DECAY_STEP
        return bool(starts_inert and loss_leaves_it and decay_leaves_it)

    def _fit(self, support: Support, key: PRNGKeyArray) -> IFRState:
        maps = support.features
        views = support.views if self.num_views else maps[None]
        weight, *starts = _starting_matrices(self.init, key, maps)
        optimizer = adadelta(self.learning_rate, self.weight_decay)

        if self.attention == "none":
            if views.shape != (1, *maps.shape):
                raise InputError(f"attention='none' needs views of shape {(1, *maps.shape)}, not {views.shape}.")
            statistics, vectors = self._pool(self._fuse(maps, views[0]), support)
            return IFRState(None, statistics, fit_linear_head(weight, vectors, support, optimizer, self.num_steps))

        rows = views.reshape(-1, maps.shape[-1])
        mask = jnp.broadcast_to(support.mask[:, None, None], views.shape[:-1]).ravel()

        def embed(projections: Projections) -> tuple[Moments | None, Float[Array, "N C"]]:
            return self._pool(self._fuse(maps, Reconstruction(projections, rows, mask)(maps)), support)

        def loss(parameters: tuple[Projections, Float[Array, "C C"]]) -> tuple[Float[Array, ""], None]:
            projections, weight = parameters
            _, vectors = embed(projections)
            return support_loss(vectors @ weight, support), None

        projections = Projections(*(self.init_scale * start for start in starts))
        (projections, weight), _ = descend(loss, (projections, weight), optimizer, self.num_steps)
        statistics, vectors = embed(projections)
        return IFRState(Reconstruction(projections, rows, mask), statistics, LinearHead.of(weight, vectors, support))

    def _predict(self, learned: IFRState, features: Features) -> Float[Array, "Q K"]:
        if learned.reconstruction is None:
            return learned.logits(features)
        maps = MAPS.of(features)
        return learned.logits(self._fuse(maps, learned.reconstruction(maps)))

    def _fuse(self, maps: Maps, reconstruction: Maps) -> Maps:
        return _FUSIONS[self.fusion](maps, reconstruction, self.alpha)

    def _pool(self, fused: Maps, support: Support) -> tuple[Moments | None, Float[Array, "N C"]]:
        moments = MOMENTS.of(fused)
        return _batch_norm(moments, support) if self.batch_norm else (None, moments.mean)


@register("ifr (shortcut)", is_specialisation=True)
class Shortcut(Method):
    """IFR under uniform attention: every position gains the same alpha r, which standardising removes."""

    learning_rate: float
    weight_decay: float
    num_steps: int = static(50)
    init: str = static("identity")

    @property
    def needs(self) -> Needs:
        return Needs(MOMENTS)

    @property
    def path(self) -> str:
        return "shortcut"

    def _fit(self, support: Support, key: PRNGKeyArray) -> IFRState:
        statistics, vectors = _batch_norm(support.features, support)
        weight, *_ = _starting_matrices(self.init, key, vectors)
        optimizer = adadelta(self.learning_rate, self.weight_decay)
        return IFRState(None, statistics, fit_linear_head(weight, vectors, support, optimizer, self.num_steps))

    def _predict(self, learned: IFRState, features: Features) -> Float[Array, "Q K"]:
        return learned.logits(features)


def _batch_norm(moments: Moments, support: Support) -> tuple[Moments, Float[Array, "N C"]]:
    """Returns the support's channel statistics, and its pooled vectors standardised by them."""
    statistics = channel_statistics(moments, support.mask)
    return statistics, standardise(moments.mean, statistics)


def _starting_matrices(init: str, key: PRNGKeyArray, features: Float[Array, "... C"]) -> list[Float[Array, "C C"]]:
    """Returns W, Wq, Wk and Wv, before `init_scale`."""
    size, dtype = features.shape[-1], features.dtype
    if init == "identity":
        return [jnp.eye(size, dtype=dtype)] * _NUM_MATRICES
    keys = jax.random.split(key, _NUM_MATRICES)
    return [jax.random.normal(key, (size, size), dtype) / math.sqrt(size) for key in keys]
