"""A new readout: each channel's mean and its peak, with a method that classifies by both."""

from typing import Any

import jax
import jax.numpy as jnp

from ifr_jax import Support, backbones, methods


def mean_and_peak(outputs: backbones.Outputs) -> dict[str, jax.Array]:
    return {"mean": outputs.maps.mean(axis=(1, 2)), "peak": outputs.maps.max(axis=(1, 2))}


MEAN_AND_PEAK = methods.Readout("mean and peak", mean_and_peak, version=1)


@methods.register("peaks")
class Peaks(methods.Method):
    """The nearest class mean, by squared distance."""

    peak_weight: float = 0.5

    @property
    def needs(self) -> methods.Needs:
        return methods.Needs(MEAN_AND_PEAK)

    def _fit(self, support: Support, key: jax.Array) -> Any:
        shots = support.members.sum(axis=1)
        means = support.members @ self._join(support.features) / jnp.maximum(shots, 1)[:, None]
        return means, shots > 0

    def _predict(self, learned: Any, features: Any) -> jax.Array:
        means, present = learned
        distances = jnp.sum((self._join(features)[:, None] - means) ** 2, axis=-1)
        return jnp.where(present, -distances, -1e9)

    def _join(self, features: dict[str, jax.Array]) -> jax.Array:
        return jnp.concatenate([features["mean"], self.peak_weight * features["peak"]], axis=1)
