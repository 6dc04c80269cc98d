"""The one inner loop."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ifr_jax.core.shapes import Scalar

Parameters = TypeVar("Parameters")

_ADADELTA_DECAY = 0.9
_ADADELTA_EPSILON = 1e-6
_ADAM_ROOT_EPSILON = 1e-32  # A trace under Adam's square root keeps gradients through it finite.
_NADAM_MOMENTUM, _NADAM_DECAY, _NADAM_EPSILON = 0.9, 0.999, 1e-8
_NADAM_WARMING = 0.96**0.004  # The momentum starts at half, and what it lacks shrinks by this at each step.


def adadelta(learning_rate: Scalar, weight_decay: Scalar = 0.0) -> optax.GradientTransformation:
    """Returns Adadelta as PyTorch has it, with the decay added to the gradient."""
    return optax.adadelta(learning_rate, rho=_ADADELTA_DECAY, eps=_ADADELTA_EPSILON, weight_decay=weight_decay)


def adam(learning_rate: Scalar, weight_decay: Scalar = 0.0) -> optax.GradientTransformation:
    """Returns Adam as PyTorch has it."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adam(learning_rate, eps_root=_ADAM_ROOT_EPSILON))


def nadam(learning_rate: Scalar) -> optax.GradientTransformation:
    """Returns NAdam as PyTorch has it. Optax's has a constant momentum."""

    def init(parameters: Any) -> Any:
        zeros, one = optax.tree.zeros_like(parameters), jnp.ones((), optax.tree.dtype(parameters))
        return one, one, zeros, zeros

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        step, product, means, squares = state
        momentum, next_momentum = (_NADAM_MOMENTUM * (1 - _NADAM_WARMING**t / 2) for t in (step, step + 1))
        product *= momentum
        means = optax.tree.update_moment(gradients, means, _NADAM_MOMENTUM, order=1)
        squares = optax.tree.update_moment(gradients, squares, _NADAM_DECAY, order=2)

        def change(gradient: Array, mean: Array, square: Array) -> Array:
            ahead = (1 - momentum) / (1 - product) * gradient + next_momentum / (1 - product * next_momentum) * mean
            root = jnp.sqrt(square / (1 - _NADAM_DECAY**step) + _ADAM_ROOT_EPSILON)
            return -learning_rate * ahead / (root + _NADAM_EPSILON)

        return jax.tree.map(change, gradients, means, squares), (step + 1, product, means, squares)

    return optax.GradientTransformation(init, update)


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
    return follow(jax.grad(loss, has_aux=True), parameters, optimizer, num_steps)


def follow(
    gradient: Callable[..., tuple[Parameters, Any]],
    parameters: Parameters,
    optimizer: optax.GradientTransformation,
    num_steps: int,
    *inputs: Array,
) -> tuple[Parameters, Any]:
    """Does the same, given a function to the gradient and the record. It also takes its step's row of any inputs."""

    @functools.partial(jax.checkpoint, prevent_cse=False)  # A gradient through the steps keeps only what they carry.
    def step(carry: tuple[Any, Any], rows: tuple[Array, ...]) -> tuple[tuple[Any, Any], Any]:
        parameters, state = carry
        gradients, record = gradient(parameters, *rows)
        updates, state = optimizer.update(gradients, state, parameters)
        return (optax.apply_updates(parameters, updates), state), record

    (parameters, _), records = jax.lax.scan(step, (parameters, optimizer.init(parameters)), inputs, length=num_steps)
    return parameters, records
