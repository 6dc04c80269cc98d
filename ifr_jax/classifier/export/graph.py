"""From a JAX function to a flat list of its primitives; and the ONNX graph that those are translated into."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

if TYPE_CHECKING:
    import onnx

IMAGES = "images"

_OPSET, _IR_VERSION = 17, 8

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2")
_CALLED = ("jaxpr", "call_jaxpr", "call")  # The parameters under which those keep their function.

_LARGEST = np.iinfo(np.int8).max
_MIN_WEIGHTS = 2**14  # A smaller layer, such as a ResNet's first, would save little.

_FLOAT = np.dtype(np.float32)
HUGE = float(np.finfo(_FLOAT).max)
"""Stands for infinity among a program's constants, so that the difference of two is a number."""


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program. A side that is not an `int` is the number of images.

    Attributes:
        known: Its contents, if they do not depend on the images.
        name: In the ONNX graph, once a node there computes it.
        repeats: The known contents of which it is a broadcast, if any.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype
    known: np.ndarray | None = None
    name: str | None = None
    repeats: np.ndarray | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


Operand = str | Value | np.ndarray | Sequence[int] | float
"""A name in the graph, a program's value, or a constant. An `int` is int64, as ONNX's indices are."""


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


class Node(NamedTuple):
    """One use of an ONNX operator. It has its output's name."""

    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Graph:
    """Nodes in the order in which they run, starting from `IMAGES`.

    Every value of a program is float32 here, since OpenCV 4 has no other type: false and true are 0 and 1.

    Attributes:
        images: The input [N, H, W, 3] as float32.
        constants: By name. Equal large arrays are kept once. Small ones are not, since OpenCV 4 mistakes shared ones.
        layers: The constants that multiply every position of an image, each with the axis of its output channels.
    """

    def __init__(self, input_type: type = np.uint8) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.layers: dict[str, int] = {}
        self._constant_names: dict[tuple[Any, ...], str] = {}
        self._numbers = itertools.count()
        self._input_type = np.dtype(input_type)
        # OpenCV 4 plans with sides of 0 where they vary, and fails. A broadcast turns those into 1.
        self.images = self.add("Add", self.add("Cast", IMAGES, to=_FLOAT), np.zeros((1, 1, 1, 3), _FLOAT))

    def add(self, operator: str, *operands: Operand, output: str | None = None, **attributes: Any) -> str:
        """Appends a node, and returns its output's name."""
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(Node(operator, [self.name(operand) for operand in operands], output, attributes))
        return output

    def name(self, operand: Operand) -> str:
        """Returns what the graph calls an operand. A constant is added when it is first named."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Value):
            return operand.name or self.name(as_floats(operand.known))
        array = np.asarray(operand, getattr(operand, "dtype", _FLOAT if isinstance(operand, float) else np.int64))
        identity = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        name = f"constant_{next(self._numbers)}"
        if array.size >= _MIN_WEIGHTS:
            name = self._constant_names.setdefault(identity, name)
        self.constants.setdefault(name, array)
        return name

    def clip(self, operand: Operand, low: float, high: float) -> str:
        return self.add("Clip", operand, float(low), float(high))

    @property
    def num_bytes(self) -> int:
        """What the constants take, which is nearly all of the file."""
        return sum(array.nbytes for array in self.constants.values())

    def as_model(self, outputs: Mapping[str, Sequence[int | str]]) -> "onnx.ModelProto":
        """Returns the finished graph, given the name and shape of each float32 output."""
        from onnx import TensorProto, helper, numpy_helper

        def as_attribute(value: Any) -> Any:
            return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

        def as_node(node: Node) -> "onnx.NodeProto":
            attributes = {key: as_attribute(value) for key, value in node.attributes.items()}
            return helper.make_node(node.operator, node.inputs, [node.output], node.output, **attributes)

        needed = set(outputs)
        for node in reversed(self.nodes):
            needed.update(node.inputs if node.output in needed else ())
        graph = helper.make_graph(
            [as_node(node) for node in self.nodes if node.output in needed],
            "classifier",
            [helper.make_tensor_value_info(IMAGES, as_attribute(self._input_type), ["N", "H", "W", 3])],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        used = {name: array for name, array in self.constants.items() if name in needed}
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in used.items())
        return model


def as_floats(known: Any) -> np.ndarray:
    """Returns a program's constant as the graph holds it."""
    return np.asarray(np.clip(np.asarray(known, _FLOAT), -HUGE, HUGE))


def quantise(graph: Graph) -> None:
    """Replaces each large layer's weights by bytes, and a scale for each output channel.

    A runtime turns them back into floats as it loads the file. Activations are left alone: ONNX's dynamic quantisation
    of those takes one scale for a whole batch, so that an image's answer would depend on the others.
    """
    readers, graph.nodes = graph.nodes, []
    for name, channel_axis in graph.layers.items():
        weights = graph.constants[name]
        if weights.size < _MIN_WEIGHTS or weights.dtype.kind != "f":
            continue
        other_axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
        scales = np.abs(weights).max(axis=other_axes, keepdims=True) / _LARGEST
        steps = np.rint(weights / np.where(scales > 0, scales, 1)).astype(np.int8)
        # Unlike `DequantizeLinear`, these two are computed once, and not for every batch.
        graph.add("Mul", graph.add("Cast", steps, output=f"{name}_steps", to=weights.dtype), scales, output=name)
        del graph.constants[name]
    graph.nodes += readers
