"""The one inner loop."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax
from jaxtyping import Array, Float

from ifr_jax.core.shapes import Scalar

Parameters = TypeVar("Parameters")

_ADADELTA_DECAY = 0.9
_ADADELTA_EPSILON = 1e-6
_ADAM_ROOT_EPSILON = 1e-32  # A trace under Adam's square root keeps gradients through it finite.


def adadelta(learning_rate: Scalar, weight_decay: Scalar = 0.0) -> optax.GradientTransformation:
    """Returns Adadelta as PyTorch has it, with the decay added to the gradient."""
    return optax.adadelta(learning_rate, rho=_ADADELTA_DECAY, eps=_ADADELTA_EPSILON, weight_decay=weight_decay)


def adam(learning_rate: Scalar, weight_decay: Scalar = 0.0) -> optax.GradientTransformation:
    """Returns Adam as PyTorch has it."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adam(learning_rate, eps_root=_ADAM_ROOT_EPSILON))


def descend(
    loss: Callable[[Parameters], tuple[Float[Array, ""], Any]],
    parameters: Parameters,
    optimizer: optax.GradientTransformation,
    num_steps: int,
) -> tuple[Parameters, Any]:
    """Takes `num_steps` steps down a loss, differentiably.

    Args:
        loss: Maps parameters to a scalar and a record, which is any pytree or None.
        parameters: Where to start.
        optimizer: Started afresh.
        num_steps: Static.

    Returns:
        The last parameters, and the steps' records stacked on a new first axis.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)  # A gradient through the steps keeps only what they carry.
    def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Any]:
        parameters, state = carry
        gradients, record = jax.grad(loss, has_aux=True)(parameters)
        updates, state = optimizer.update(gradients, state, parameters)
        return (optax.apply_updates(parameters, updates), state), record

    (parameters, _), records = jax.lax.scan(step, (parameters, optimizer.init(parameters)), length=num_steps)
    return parameters, records
