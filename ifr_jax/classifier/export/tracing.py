"""A function of one image as a flat list of JAX's primitives, for a batch of any size."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2")
_CALLED = ("jaxpr", "call_jaxpr", "call")  # The parameters under which those keep their function.


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program. A side that is not an `int` is the number of images.

    Attributes:
        known: Its contents, if they do not depend on the images.
        name: In the ONNX graph, once a node there computes it.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype
    known: np.ndarray | None = None
    name: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Step(NamedTuple):
    """One use of a primitive."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]


class Program(NamedTuple):
    """The steps from inputs to outputs. Each depends on the images, and is needed."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


def trace(function: Callable[[Any], Any], one_image: Any) -> Program:
    """Traces a function of a batch, given the shapes of a batch of one.

    A network may ask for its batch's length, which JAX cannot leave open. Under `vmap` it is told 1.
    """

    def of_image(image: Any) -> Any:
        return jax.tree.map(lambda x: x[0], function(jax.tree.map(lambda x: x[None], image)))

    (count,) = jax.export.symbolic_shape("N")
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), one_image)
    jaxpr = jax.make_jaxpr(jax.vmap(of_image))(batch)
    inputs = [Value(x.shape, x.dtype) for x in jax.tree.leaves(batch)]
    steps: list[Step] = []
    outputs = _inline(jaxpr, inputs, steps)
    return Program(inputs, [step for step in _needed(steps, outputs) if not _compute_now(step)], outputs)


def _inline(function: Any, arguments: Sequence[Value], steps: list[Step]) -> list[Value]:
    """Appends the steps of a jaxpr, open or closed, and of all that it calls. Returns its results."""
    jaxpr, constants = getattr(function, "jaxpr", function), getattr(function, "consts", ())
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= {variable: _known(variable, x) for variable, x in zip(jaxpr.constvars, constants, strict=True)}

    def read(atom: Any) -> Value:
        return _known(atom, atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = [read(atom) for atom in equation.invars]
        if equation.primitive.name in _CALLS:
            called = next(equation.params[key] for key in _CALLED if key in equation.params)
            outputs = _inline(called, inputs, steps)
        else:
            outputs = [Value(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars]
            steps.append(Step(equation.primitive, equation.params, inputs, outputs))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _known(atom: Any, contents: Any) -> Value:
    if jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.prng_key):  # A user's module may hold one, and never use it.
        return Value(atom.aval.shape, atom.aval.dtype, contents)
    return Value(atom.aval.shape, atom.aval.dtype, np.asarray(contents, atom.aval.dtype))


def _needed(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """Leaves out what nothing reads, such as the stages of a backbone under a method that pools."""
    wanted, needed = set(outputs), []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            needed.append(step)
    return needed[::-1]


def _compute_now(step: Step) -> bool:
    """Runs a step that does not depend on the images or their number, and tells whether it was one."""
    is_fixed = all(isinstance(side, int) for value in step.outputs for side in value.shape)
    if not is_fixed or any(value.known is None for value in step.inputs):
        return False
    results = step.primitive.bind(*(value.known for value in step.inputs), **step.params)
    for value, result in zip(step.outputs, jax.tree.leaves(results), strict=True):
        value.known = np.asarray(result)
    return True
