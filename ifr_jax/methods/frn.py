"""Feature map reconstruction networks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import MAPS, Features
from ifr_jax.core.support import EXCLUDED, Support
from ifr_jax.methods.registry import register

_LEAST_RIDGE = 1e-6  # As in the authors' code.


class FRNState(NamedTuple):
    """For each class, the matrix from a position to the error of its reconstruction, and whether it has any image."""

    to_error: Float[Array, "K C C"]
    present: Bool[Array, " K"]


@register("frn")
class FRN(Method):
    """Feature map reconstruction, `frn`, which rebuilds a query's map from each class's by ridge regression.

    It is from [Few-Shot Classification with Feature Map Reconstruction Networks](https://arxiv.org/abs/2012.01506)
    (Wertheimer, Tang and Hariharan, CVPR 2021). The rows of S are the M positions of a class's maps, and those of Q
    are the query's. Both are divided by sqrt(C).

        rebuilt_k = gain Q (S'S + ridge (M / C) I)^-1 S'S
        logit_k   = -scale x the mean over positions of |rebuilt_k - Q|^2

    Training leaves out the paper's auxiliary loss, which keeps the classes' positions orthogonal.

    Attributes:
        ridge: The paper's exp(alpha). Default: `1.0`.
        gain: Its rho. Default: `1.0`.
        scale: Its gamma. Default: `1.0`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> maps, method = np.eye(8).reshape(2, 2, 2, 8), methods.FRN()
        >>> method.predict(method.fit(Support(maps, labels=[0, 1], num_classes=2)), maps).argmax(axis=1).tolist()
        [0, 1]
    """

    ridge: float = 1.0
    gain: float = 1.0
    scale: float = 1.0

    @property
    def needs(self) -> Needs:
        return Needs(MAPS)

    @property
    def learned_fields(self) -> tuple[str, ...]:
        return ("ridge", "gain", "scale")

    def _fit(self, support: Support, key: PRNGKeyArray) -> FRNState:
        positions = _positions(support.features)
        _, per_image, channels = positions.shape
        identity = jnp.eye(channels, dtype=positions.dtype)

        def of_class(members: Bool[Array, " N"]) -> Float[Array, "C C"]:
            own = jax.lax.collapse(jnp.where(members[:, None, None], positions, 0), 0, 2)
            gram = own.T @ own
            ridge = self.ridge * members.sum(dtype=gram.dtype) * per_image / channels + _LEAST_RIDGE
            return self.gain * jnp.linalg.solve(gram + ridge * identity, gram) - identity

        return FRNState(jax.lax.map(of_class, support.members), support.members.any(axis=1))

    def _predict(self, learned: FRNState, features: Features) -> Float[Array, "Q K"]:
        positions = _positions(MAPS.of(features))

        def mean_error(to_error: Float[Array, "C C"]) -> Float[Array, " Q"]:
            return jnp.sum((positions @ to_error) ** 2, axis=2).mean(axis=1)

        return jnp.where(learned.present, -self.scale * jax.lax.map(mean_error, learned.to_error).T, EXCLUDED)


def _positions(maps: Float[Array, "N H W C"]) -> Float[Array, "N P C"]:
    return jax.lax.collapse(maps, 1, 3) * maps.shape[3] ** -0.5
