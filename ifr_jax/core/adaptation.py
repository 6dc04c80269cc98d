"""How methods adapt to a support: the one inner loop, its optimisers, and a linear head that it trains.

`minimise` serves a convex loss, for which Newton's method needs no learning rate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from ifr_jax.core.outputs import Scalar
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits, support_loss
from ifr_jax.core.support import Support
from ifr_jax.runtime.kernels import project

Parameters = TypeVar("Parameters")

_ADADELTA_DECAY = 0.9
_ADADELTA_EPSILON = 1e-6
_ADAM_ROOT_EPSILON = 1e-32  # A trace under Adam's square root keeps gradients through it finite.
_NADAM_MOMENTUM, _NADAM_DECAY, _NADAM_EPSILON = 0.9, 0.999, 1e-8
_NADAM_WARMING = 0.96**0.004  # The momentum starts at half, and what it lacks shrinks by this at each step.


Point: TypeAlias = Float[Array, "*shape"]

# Of Newton's method.
_MAX_STEPS, _MAX_INNER_STEPS, _MAX_HALVINGS = 100, 500, 30
_INNER_TOLERANCE = 0.03  # The share of the gradient that a step may leave unexplained.
_ROUNDING_ALLOWANCE = 64  # A loss may seem to rise by this many rounding errors, in a step that lowers it.
_STOPPING_POWER = 0.75  # Of the rounding error. A step that is so small beside the point is the last.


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
    """Like `descend`, given `gradient(parameters, *rows)` in place of a loss. Step t gets row t of each of `inputs`."""

    def step(carry: tuple[Any, Any], rows: tuple[Array, ...]) -> tuple[tuple[Any, Any], Any]:
        parameters, state = carry
        gradients, record = gradient(parameters, *rows)
        updates, state = optimizer.update(gradients, state, parameters)
        return (optax.apply_updates(parameters, updates), state), record

    # A gradient through several steps keeps only what they carry, and computes each again.
    body = jax.checkpoint(step, prevent_cse=False) if num_steps > 1 else step
    (parameters, _), records = jax.lax.scan(body, (parameters, optimizer.init(parameters)), inputs, length=num_steps)
    return parameters, records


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


class LinearHead(NamedTuple):
    """A learned C x C matrix in front of the cosine classifier, and the class means of the transformed support."""

    weight: Float[Array, "C C"]
    prototypes: Prototypes

    @classmethod
    def of(cls, weight: Float[Array, "C C"], vectors: Float[Array, "N C"], support: Support) -> "LinearHead":
        """Returns the head that has this matrix, given the support's vectors before it."""
        return cls(weight, class_means(vectors @ weight, support))

    def logits(self, vectors: Float[Array, "Q C"]) -> Float[Array, "Q K"]:
        """Classifies vectors."""
        return cosine_logits(vectors @ self.weight, self.prototypes)


def fit_linear_head(
    weight: Float[Array, "C C"],
    vectors: Float[Array, "N C"],
    support: Support,
    optimizer: optax.GradientTransformation,
    num_steps: int,
) -> LinearHead:
    """Trains the weight on the support's fixed vectors."""

    def loss(weight: Float[Array, "C C"]) -> tuple[Float[Array, ""], None]:
        return support_loss(project(vectors, weight), support), None

    weight, _ = descend(loss, weight, optimizer, num_steps)
    return LinearHead.of(weight, vectors, support)


def minimise(loss: Callable[[Point], Float[Array, ""]], start: Point) -> Point:
    """Returns the minimum of a smooth, strictly convex loss, by Newton's method with conjugate gradients.

    Gradients reach whatever the loss closes over, by implicit differentiation.
    """
    rounding = float(jnp.finfo(start.dtype).eps)
    tolerance = rounding**_STOPPING_POWER

    def step(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point, _, count = carry
        gradient, curvature = jax.linearize(jax.grad(loss), point)
        direction, _ = cg(curvature, -gradient, tol=_INNER_TOLERANCE, maxiter=_MAX_INNER_STEPS)
        ceiling = loss(point) * (1 + _ROUNDING_ALLOWANCE * rounding)

        def overshoots(length: Array) -> Array:
            return (loss(point + length * direction) > ceiling) & (length > 2.0**-_MAX_HALVINGS)

        change = jax.lax.while_loop(overshoots, lambda length: length / 2, jnp.ones((), point.dtype)) * direction
        return point + change, jnp.abs(change).max(), count + 1

    def is_moving(carry: tuple[Point, Array, Array]) -> Array:
        point, change, count = carry
        return (change > tolerance * jnp.abs(point).max()) & (count < _MAX_STEPS)

    def solve(_: object, start: Point) -> Point:
        return jax.lax.while_loop(is_moving, step, (start, jnp.array(jnp.inf, start.dtype), jnp.array(0)))[0]

    def solve_linear(curvature: Callable[[Point], Point], target: Point) -> Point:
        def by_cg(matrix: Callable[[Point], Point], target: Point) -> Point:
            return cg(matrix, target, tol=tolerance, maxiter=_MAX_INNER_STEPS)[0]

        return jax.lax.custom_linear_solve(curvature, target, by_cg, symmetric=True)

    return jax.lax.custom_root(jax.grad(loss), start, solve, solve_linear)
