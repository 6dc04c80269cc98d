"""The linear probe."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.adaptation import minimise
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import POOLED, Features
from ifr_jax.core.support import EXCLUDED, Support, masked_mean
from ifr_jax.methods.registry import register
from ifr_jax.runtime.precision import full_precision

_LEAST_PENALTY = 1e-8


class ProbeState(NamedTuple):
    """A linear classifier of vectors less `mean`."""

    mean: Float[Array, " C"]
    weight: Float[Array, "K C"]
    bias: Float[Array, " K"]
    present: Bool[Array, " K"]

    def logits(self, vectors: Float[Array, "Q C"]) -> Float[Array, "Q K"]:
        return jnp.where(self.present, (vectors - self.mean) @ self.weight.T + self.bias, EXCLUDED)


@register("probe")
class Probe(Method):
    """The linear probe, `probe`: logistic regression, with the answers of scikit-learn's `LogisticRegression`.

        logits(x) = W x + b,  on pooled features

    W and b minimise the support's summed cross-entropy plus `penalty |W|^2 / 2`. The problem is solved to convergence,
    always at full precision. For two classes the penalty is doubled, because scikit-learn then fits only one row.

    Attributes:
        penalty: One over scikit-learn's `C`. Less than 1e-8 counts as that, since with none there may be no minimum.
            Default: `1.0`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, methods
        >>> support = Support(5 * np.eye(3), labels=[0, 1, 1], num_classes=2)
        >>> method = methods.Probe()
        >>> method.predict(method.fit(support), support.features).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    penalty: float = 1.0

    @full_precision()  # With rounded products it would not converge.
    def _fit(self, support: Support, key: PRNGKeyArray) -> ProbeState:
        pooled, present = support.features, support.members.any(axis=1)
        mean = masked_mean(pooled, support.mask)
        penalty = jnp.maximum(self.penalty, _LEAST_PENALTY) * jnp.where(present.sum() == 2, 2, 1)
        # The solver sees the weights times the vectors' spread, so that they are of one scale with the biases.
        spread = jnp.sqrt(penalty + masked_mean((pooled - mean) ** 2, support.mask).mean())

        def classifier(parameters: Float[Array, "K D"]) -> ProbeState:
            return ProbeState(mean, parameters[:, :-1] / spread, parameters[:, -1], present)

        def loss(parameters: Float[Array, "K D"]) -> Float[Array, ""]:
            linear = classifier(parameters)
            misfit = _cross_entropies(linear.logits(pooled), support.members.T).sum(where=support.mask)
            # No probability depends on the biases' sum, or on an absent class's bias, so those are held at zero.
            loose = linear.bias.sum() ** 2 + jnp.sum(linear.bias**2, where=~present)
            return misfit + penalty * (jnp.sum(linear.weight**2) + loose / spread**2) / 2

        return classifier(minimise(loss, jnp.zeros((support.num_classes, pooled.shape[1] + 1), pooled.dtype)))

    def _predict(self, learned: ProbeState, features: Features) -> Float[Array, "Q K"]:
        return learned.logits(POOLED.of(features))


def _cross_entropies(logits: Float[Array, "N K"], is_own: Bool[Array, "N K"]) -> Float[Array, " N"]:
    """Unlike the usual form, this keeps its precision where the own class is all but certain."""
    others = jax.nn.logsumexp(jnp.where(is_own, EXCLUDED, logits), axis=1)
    return jax.nn.softplus(others - logits.sum(axis=1, where=is_own))
