"""The optimisers and schedules that the objectives share."""

from typing import Any

import jax
import optax

_MOMENTUM = 0.9


def sgd(schedule: optax.Schedule, weight_decay: float, nesterov: bool = False) -> optax.GradientTransformation:
    """Returns SGD as PyTorch has it, with momentum 0.9 and the decay added to the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(schedule, _MOMENTUM, nesterov))


def cosine_restarts(rate: float, period: int, floor: float = 0.0) -> optax.Schedule:
    """Returns a rate that falls to `floor` times itself in each period."""
    cycle = optax.cosine_decay_schedule(rate, period, floor)
    return lambda step: cycle(step % period)


def partition_by_attribute(
    attribute: str, own: optax.GradientTransformation, others: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Gives the parameters under one of the model's attributes an optimiser of their own."""

    def labels(parameters: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "own" if path[0].key == attribute else "others", parameters)

    return optax.partition({"own": own, "others": others}, labels)
