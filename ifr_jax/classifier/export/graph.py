"""An ONNX graph while it is being written."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ifr_jax.classifier.export.tracing import Value

if TYPE_CHECKING:
    import onnx

IMAGES = "images"

_OPSET, _IR_VERSION = 18, 8  # The first in which `Resize` smooths as it shrinks.

Operand = str | Value | np.ndarray | Sequence[int] | int
"""A name in the graph, a program's value, or a constant. Python's whole numbers are int64, as ONNX's indices are."""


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
