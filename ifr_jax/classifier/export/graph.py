"""From a JAX function to a flat list of its primitives; and the ONNX graph that those are translated into."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.data.levels import WHITE

if TYPE_CHECKING:
    import onnx

IMAGES = "images"

_OPSET, _IR_VERSION = 18, 8  # The first in which `Resize` smooths as it shrinks.

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2")
_CALLED = ("jaxpr", "call_jaxpr", "call")  # The parameters under which those keep their function.

_LARGEST = np.iinfo(np.int8).max
_MIN_WEIGHTS = 2**14  # A smaller layer, such as a ResNet's first, would save little.

_FLOAT = np.dtype(np.float32)
_ROWS_AND_COLUMNS = [1, 2]

# With these, and given bytes, ONNX Runtime rounds after each axis as Pillow does, to within a level.
_AS_PILLOW = {"antialias": 1, "exclude_outside": 1}
_FILTERS: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear", **_AS_PILLOW},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, **_AS_PILLOW},
    "aligned": {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
}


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


Operand = str | Value | np.ndarray | Sequence[int] | int
"""A name in the graph, a program's value, or a constant. Python's whole numbers are int64, as ONNX's indices are."""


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

    Attributes:
        constants: By name. Equal arrays are kept once.
        layers: The constants that multiply every position of an image, each with the axis of its output channels.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.layers: dict[str, int] = {}
        self._constant_names: dict[tuple[Any, ...], str] = {}
        self._num_images = self.add("Shape", IMAGES, end=1)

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
            return operand.name or self.name(np.asarray(operand.known))
        array = operand if isinstance(operand, np.ndarray) else np.asarray(operand, np.int64)
        identity = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        name = self._constant_names.setdefault(identity, f"constant_{len(self._constant_names)}")
        self.constants.setdefault(name, array)
        return name

    def shape(self, sides: Sequence[Any]) -> str:
        """Returns a shape whose sides may include the number of images."""
        parts = [[side] if isinstance(side, int) else self._num_images for side in sides]
        return self.add("Concat", *parts, axis=0)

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

        graph = helper.make_graph(
            [as_node(node) for node in self.nodes],
            "classifier",
            [helper.make_tensor_value_info(IMAGES, TensorProto.UINT8, ["N", "H", "W", 3])],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self.constants.items())
        return model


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


def add_resizing(graph: Graph, preprocessing: Preprocessing) -> str:
    """Adds `Preprocessing.resize_compactly` for images of any size, and returns the name of its result."""
    is_rounded = preprocessing.compact_type is np.uint8
    images = IMAGES if is_rounded else graph.add("Cast", IMAGES, to=_FLOAT)
    sides = _resized_sides(graph, preprocessing)
    shape = graph.add("Concat", graph.add("Shape", IMAGES, end=1), sides, [3], axis=0)
    resized = graph.add("Resize", images, "", "", shape, **_FILTERS[preprocessing.interpolation])
    square = _central_square(graph, resized, sides, preprocessing)
    return square if is_rounded else graph.add("Div", square, np.array(WHITE, _FLOAT))


def _resized_sides(graph: Graph, preprocessing: Preprocessing) -> str:
    side = preprocessing.resized_side
    if not preprocessing.keep_aspect_ratio:
        return graph.name([side, side])
    original = graph.add("Shape", IMAGES, start=1, end=3)
    return graph.add("Div", graph.add("Mul", original, side), graph.add("ReduceMin", original))


def _central_square(graph: Graph, resized: str, sides: str, preprocessing: Preprocessing) -> str:
    size = preprocessing.image_size
    excess = graph.add("Cast", graph.add("Sub", sides, size), to=_FLOAT)
    margins = graph.add("Div", excess, np.array(2, _FLOAT))
    rounding = "Round" if preprocessing.rounds_as_timm else "Floor"  # A half goes to even, as in Python.
    whole = graph.add(rounding, margins)
    starts = graph.add("Cast", whole, to=np.dtype(np.int64))
    square = graph.add("Slice", resized, starts, graph.add("Add", starts, size), _ROWS_AND_COLUMNS)
    return graph.add("Reshape", square, [-1, size, size, 3])  # This tells a runtime the sides, so that it can plan.
