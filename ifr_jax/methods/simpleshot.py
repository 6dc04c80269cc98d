"""The nearest mean of centred unit vectors."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.prototypes import Prototypes, class_means, distance_logits, unit
from ifr_jax.core.support import Support, masked_mean
from ifr_jax.errors import InputError
from ifr_jax.fields import static
from ifr_jax.methods.registry import register


class SimpleShotState(NamedTuple):
    """What is subtracted from every vector, and the class means after that."""

    mean: Float[Array, " C"]
    prototypes: Prototypes


@register("simpleshot")
class SimpleShot(Method):
    """SimpleShot, `simpleshot`: the nearest class mean, among centred vectors of unit length.

    It is from [SimpleShot: Revisiting Nearest-Neighbor Classification for Few-Shot
    Learning](https://arxiv.org/abs/1911.04623) (Wang et al., 2019).

        f(x) = (x - m) / |x - m|;   logit_k(x) = -|f(x) - mean of f over class k|^2,  on pooled features

    Attributes:
        mean: m, with a number for each channel. The paper uses the training set's mean. If none is given, the support's
            is used. Default: `()`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> support = Support(np.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> method = methods.SimpleShot()
        >>> method.predict(method.fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    mean: tuple[float, ...] = static(())

    def __post_init__(self) -> None:
        mean = np.asarray(self.mean)
        if mean.ndim != 1 or mean.dtype.kind not in "fiu" or not np.isfinite(mean).all():
            raise InputError("SimpleShot's mean must be a finite number for each channel.")
        object.__setattr__(self, "mean", tuple(mean.astype(float).tolist()))

    def _fit(self, support: Support, key: PRNGKeyArray) -> SimpleShotState:
        pooled = support.features
        if len(self.mean) not in (0, pooled.shape[1]):
            raise InputError(f"SimpleShot's mean has {len(self.mean)} channels, and the features {pooled.shape[1]}.")
        mean = jnp.array(self.mean, pooled.dtype) if self.mean else masked_mean(pooled, support.mask)
        return SimpleShotState(mean, class_means(unit(pooled - mean), support))

    def _predict(self, learned: SimpleShotState, features: Features) -> Float[Array, "Q K"]:
        return distance_logits(unit(POOLED.of(features) - learned.mean), learned.prototypes)
