"""The minimum of a smooth, strictly convex function, by Newton's method with conjugate gradients."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

Point: TypeAlias = Float[Array, "*shape"]

_MAX_STEPS, _MAX_INNER_STEPS, _MAX_HALVINGS = 100, 500, 30
_INNER_TOLERANCE = 0.03  # The share of the gradient that a step may leave unexplained.
_ROUNDING_ALLOWANCE = 64  # A loss may seem to rise by this many rounding errors, in a step that lowers it.
_STOPPING_POWER = 0.75  # Of the rounding error. A step that is so small beside the point is the last.


def minimise(loss: Callable[[Point], Float[Array, ""]], start: Point) -> Point:
    """Returns the minimum. It is differentiated implicitly, by what the loss closes over."""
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
