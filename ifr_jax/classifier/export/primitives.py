"""Each of JAX's primitives as ONNX nodes.

A rule takes the graph, the step and then the step's inputs, and returns the name of each output. The rules keep to
operators that OpenCV 4 and 5 and ONNX Runtime's CUDA and TensorRT providers all have, and to shapes that are constants.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifr_jax.classifier.export.graph import HUGE, Graph, Operand, Step, Value, as_floats

Rule = Callable[..., str | list[str]]


class NoTranslation(Exception):
    """A step that no rule covers. The argument names it."""


def translate(graph: Graph, step: Step) -> None:
    """Adds the nodes that compute a step, and names its outputs."""
    if step.primitive.name not in _RULES:
        raise NoTranslation(step.primitive.name)
    names = _RULES[step.primitive.name](graph, step, *step.inputs)
    for value, name in zip(step.outputs, [names] if isinstance(names, str) else names, strict=True):
        value.name = name


def _operator(name: str) -> Rule:
    return lambda graph, step, *inputs: graph.add(name, *inputs)


def _integer_pow(graph: Graph, step: Step, x: Value) -> str:
    exponent = step.params["y"]
    return graph.add("Mul", x, x) if exponent == 2 else graph.add("Pow", x, float(exponent))


def _less(graph: Graph, x: Operand, y: Operand) -> str:
    return graph.add("Relu", graph.add("Sign", graph.add("Sub", y, x)))


def _unequal(graph: Graph, x: Operand, y: Operand) -> str:
    return graph.add("Abs", graph.add("Sign", graph.add("Sub", x, y)))


def _not(graph: Graph, x: Operand) -> str:
    return graph.add("Sub", 1.0, x)


def _select(graph: Graph, step: Step, which: Value, *cases: Value) -> str:
    """The case that is not chosen is capped at the least number. Multiplying it by 0 would make NaN of infinity."""
    if which.dtype != bool:
        raise NoTranslation("select_n by a number")
    if_false, if_true = cases
    if _is_everywhere(which, np.logical_not) or _is_everywhere(which, np.asarray):
        return graph.name(if_false if _is_everywhere(which, np.logical_not) else if_true)
    if _is_everywhere(if_false, np.isnan):  # No cap holds NaN, but 0 / 0 makes it.
        return graph.add("Add", if_true, graph.add("Div", 0.0, which))
    if _is_everywhere(if_true, np.isnan):
        return graph.add("Add", if_false, graph.add("Div", 0.0, _not(graph, which)))
    cap = graph.add("Mul", graph.add("Sign", graph.add("Sub", which, 0.5)), HUGE)
    return graph.add("Max", graph.add("Min", if_true, cap), graph.add("Min", if_false, graph.add("Neg", cap)))


def _is_everywhere(x: Value, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    contents = x.repeats if x.known is None else x.known
    return contents is not None and bool(test(contents).all())


def _convert(graph: Graph, step: Step, x: Value) -> str:
    kind = step.outputs[0].dtype.kind
    if kind == "b":
        return _unequal(graph, x, 0.0)
    return _truncated(graph, x) if kind in "iu" else graph.name(x)


def _divide(graph: Graph, step: Step, x: Value, y: Value) -> str:
    quotient = graph.add("Div", x, y)
    return _truncated(graph, quotient) if x.dtype.kind in "iu" else quotient


def _truncated(graph: Graph, x: Operand) -> str:
    return graph.add("Mul", graph.add("Sign", x), graph.add("Floor", graph.add("Abs", x)))


def _logical(rule: Rule) -> Rule:
    def checked(graph: Graph, step: Step, *inputs: Value) -> str | list[str]:
        if inputs[0].dtype != bool:
            raise NoTranslation(f"{step.primitive.name} of bits")
        return rule(graph, step, *inputs)

    return checked


def _reduction(name: str) -> Rule:
    def rule(graph: Graph, step: Step, x: Value) -> str:
        """OpenCV 4 is wrong over three neighbouring axes, and without `keepdims` may drop that of the images."""
        reduced = graph.name(x)
        for axis in sorted(step.params["axes"], reverse=True):
            reduced = graph.add(name, reduced, [axis]) if name == "ReduceSum" else graph.add(name, reduced, axes=[axis])
        return _reshape_to(graph, reduced, step.outputs[0].shape)

    return rule


def _place_of(name: str) -> Rule:
    def rule(graph: Graph, step: Step, x: Value) -> str:
        (axis,) = step.params["axes"]
        return graph.add("Cast", graph.add(name, x, axis=axis, keepdims=0), to=np.dtype(np.float32))

    return rule


def _arranged(graph: Graph, x: Value, order: Sequence[int], shape: Sequence[Any]) -> str:
    """Transposes and then reshapes. Weights are stored in their new form."""
    if x.known is not None:
        return graph.name(as_floats(x.known).transpose(order).reshape(shape))
    name = graph.name(x) if list(order) == sorted(order) else graph.add("Transpose", x, perm=list(order))
    return _reshaped(graph, name, [x.shape[axis] for axis in order], shape)


def _transposed(graph: Graph, x: Value, order: Sequence[int]) -> str:
    return _arranged(graph, x, order, [x.shape[axis] for axis in order])


def _reshaped(graph: Graph, x: Operand, old: Sequence[Any], new: Sequence[Any]) -> str:
    return graph.name(x) if list(old) == list(new) else _reshape_to(graph, x, new)


def _reshape_to(graph: Graph, x: Operand, shape: Sequence[Any]) -> str:
    return graph.add("Reshape", x, [side if isinstance(side, int) else -1 for side in shape])


def _reshape(graph: Graph, step: Step, x: Value) -> str:
    return _arranged(graph, x, step.params.get("dimensions") or range(x.ndim), step.outputs[0].shape)


def _broadcast(graph: Graph, step: Step, x: Value) -> str:
    shape = step.outputs[0].shape
    step.outputs[0].repeats = x.repeats if x.known is None else x.known
    sides = dict(zip(step.params["broadcast_dimensions"], x.shape, strict=True))
    aligned = tuple(sides.get(axis, 1) for axis in range(len(shape)))
    name = _arranged(graph, x, range(x.ndim), aligned)
    if any(not isinstance(new, int) and old == 1 for old, new in zip(aligned, shape, strict=True)):
        name = graph.add("Add", name, _zero_for_each_image(graph, shape))
    fixed = [side if isinstance(side, int) else 1 for side in shape]
    is_whole = all(new in (old, 1) for old, new in zip(aligned, fixed, strict=True))
    return name if is_whole else graph.add("Expand", name, fixed)


def _zero_for_each_image(graph: Graph, shape: Sequence[Any]) -> str:
    """Returns zeros that have the shape's axis of images, and 1 for its other sides."""
    brightest = graph.add("ReduceMax", graph.images, axes=[1, 2, 3])
    zeros = graph.add("Mul", graph.clip(brightest, 0, 1), 0.0)
    return graph.add("Reshape", zeros, [1 if isinstance(side, int) else -1 for side in shape])


def _slice(graph: Graph, step: Step, x: Value) -> str:
    axes = [axis for axis, side in enumerate(step.outputs[0].shape) if side != x.shape[axis]]
    bounds = step.params["start_indices"], step.params["limit_indices"], step.params["strides"] or [1] * x.ndim
    starts, ends, strides = ([bound[axis] for axis in axes] for bound in bounds)
    return graph.add("Slice", x, starts, ends, axes, strides) if axes else graph.name(x)


def _split(graph: Graph, step: Step, x: Value) -> list[str]:
    sizes, axis = step.params["sizes"], step.params["axis"]
    ends = np.cumsum(sizes)
    return [graph.add("Slice", x, [end - size], [end], [axis]) for size, end in zip(sizes, ends, strict=True)]


def _unstack(graph: Graph, step: Step, x: Value) -> list[str]:
    return [graph.add("Gather", x, index, axis=step.params["axis"]) for index in range(len(step.outputs))]


def _stack(graph: Graph, step: Step, *parts: Value) -> str:
    axis = step.params["axis"]
    shape = [*parts[0].shape[:axis], 1, *parts[0].shape[axis:]]
    return graph.add("Concat", *(_reshape_to(graph, part, shape) for part in parts), axis=axis)


def _concatenate(graph: Graph, step: Step, *parts: Value) -> str:
    """OpenCV 4 holds no empty part, and sees that the others have as many images only once each is reshaped."""
    axis = step.params["dimension"]
    return graph.add("Concat", *(_reshape_to(graph, x, x.shape) for x in parts if x.shape[axis] != 0), axis=axis)


def _pad(graph: Graph, step: Step, x: Value, filling: Value) -> str:
    before, after, between = zip(*step.params["padding_config"], strict=True)
    if any(between):
        raise NoTranslation("pad between elements")
    return graph.add("Pad", x, [*before, *after], filling)


def _dot(graph: Graph, step: Step, left: Value, right: Value) -> str:
    """Brings the operands to [*batch, rows, summed] and [*batch, summed, columns]."""
    (left_summed, right_summed), (left_batch, right_batch) = step.params["dimension_numbers"]
    rows = [axis for axis in range(left.ndim) if axis not in (*left_batch, *left_summed)]
    columns = [axis for axis in range(right.ndim) if axis not in (*right_batch, *right_summed)]
    batch, row_sides = [left.shape[axis] for axis in left_batch], [left.shape[axis] for axis in rows]
    num_rows, num_summed = math.prod(row_sides), math.prod(left.shape[axis] for axis in left_summed)
    num_columns = math.prod(right.shape[axis] for axis in columns)

    first = _arranged(graph, left, [*left_batch, *rows, *left_summed], [*batch, num_rows, num_summed])
    second = _arranged(graph, right, [*right_batch, *right_summed, *columns], [*batch, num_summed, num_columns])
    product = graph.add("MatMul", first, second)
    has_positions = any(isinstance(side, int) and side > 1 for side in row_sides)
    if right.known is not None and has_positions and not batch:
        graph.layers[second] = 1
    return _reshaped(graph, product, [*batch, num_rows, num_columns], step.outputs[0].shape)


def _convolve(graph: Graph, step: Step, maps: Value, kernel: Value) -> str:
    params = step.params
    if params["batch_group_count"] != 1 or set(params["lhs_dilation"]) != {1}:
        raise NoTranslation("a transposed convolution")
    maps_order, kernel_order, output_order = params["dimension_numbers"]
    before, after = zip(*params["padding"], strict=True)
    weights = _transposed(graph, kernel, kernel_order)
    convolved = graph.add(
        "Conv",
        _transposed(graph, maps, maps_order),
        weights,
        strides=params["window_strides"],
        pads=[*before, *after],
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    if kernel.known is not None:
        graph.layers[weights] = 0
    return graph.add("Transpose", convolved, perm=np.argsort(output_order).tolist())


def _pool(graph: Graph, step: Step, x: Value, operator: str) -> str:
    """Pools maps [..., H, W, C] over their rows and columns."""
    window, strides, padding = (step.params[key] for key in ("window_dimensions", "window_strides", "padding"))
    spatial, shape = slice(-3, -1), step.outputs[0].shape
    dilations = {*step.params["base_dilation"], *step.params["window_dilation"]}
    others = (*range(x.ndim - 3), -1)
    keeps_others = all((window[axis], strides[axis], *padding[axis]) == (1, 1, 0, 0) for axis in others)
    if x.ndim < 4 or not keeps_others or dilations != {1}:
        raise NoTranslation(f"{step.primitive.name} over more than rows and columns")
    count = math.prod(shape[:-3])
    maps = graph.add("Transpose", _reshaped(graph, x, x.shape, [count, *x.shape[-3:]]), perm=[0, 3, 1, 2])
    before, after = zip(*padding[spatial], strict=True)
    sizes = {"kernel_shape": window[spatial], "strides": strides[spatial]}
    if operator == "MaxPool":
        sizes["pads"] = [*before, *after]
    elif any((*before, *after)):  # OpenCV 4 would leave an average's own padding out of its count.
        maps = graph.add("Pad", maps, [0, 0, *before, 0, 0, *after])
    pooled = graph.add("Transpose", graph.add(operator, maps, **sizes), perm=[0, 2, 3, 1])
    return _reshaped(graph, pooled, [count, *shape[-3:]], shape)


def _sum_pool(graph: Graph, step: Step, x: Value) -> str:
    means = _pool(graph, step, x, "AveragePool")
    return graph.add("Mul", means, float(math.prod(step.params["window_dimensions"])))


_SAME_NAMES = (
    "abs",
    "add",
    "cos",
    "erf",
    "exp",
    "log",
    "max",
    "min",
    "mul",
    "neg",
    "pow",
    "sign",
    "sin",
    "sqrt",
    "sub",
)
_OTHER_NAMES = {"tanh": "Tanh", "copy": "Identity", "stop_gradient": "Identity", "logistic": "Sigmoid"}

_RULES: dict[str, Rule] = {
    **{name: _operator(name.capitalize()) for name in _SAME_NAMES},
    **{name: _operator(operator) for name, operator in _OTHER_NAMES.items()},
    "lt": lambda graph, step, x, y: _less(graph, x, y),
    "gt": lambda graph, step, x, y: _less(graph, y, x),
    "le": lambda graph, step, x, y: _not(graph, _less(graph, y, x)),
    "ge": lambda graph, step, x, y: _not(graph, _less(graph, x, y)),
    "ne": lambda graph, step, x, y: _unequal(graph, x, y),
    "eq": lambda graph, step, x, y: _not(graph, _unequal(graph, x, y)),
    "and": _logical(_operator("Min")),
    "or": _logical(_operator("Max")),
    "not": _logical(lambda graph, step, x: _not(graph, x)),
    "div": _divide,
    "square": lambda graph, step, x: graph.add("Mul", x, x),
    "rsqrt": lambda graph, step, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "erfc": lambda graph, step, x: graph.add("Sub", 1.0, graph.add("Erf", x)),
    "log1p": lambda graph, step, x: graph.add("Log", graph.add("Add", x, 1.0)),
    "expm1": lambda graph, step, x: graph.add("Sub", graph.add("Exp", x), 1.0),
    "integer_pow": _integer_pow,
    "is_finite": lambda graph, step, x: _less(graph, graph.add("Abs", x), HUGE),
    "select_n": _select,
    "convert_element_type": _convert,
    "optimization_barrier": lambda graph, step, *inputs: list(map(graph.name, inputs)),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_and": _reduction("ReduceMin"),
    "argmax": _place_of("ArgMax"),
    "argmin": _place_of("ArgMin"),
    "reshape": _reshape,
    "squeeze": lambda graph, step, x: _reshaped(graph, x, x.shape, step.outputs[0].shape),
    "transpose": lambda graph, step, x: _transposed(graph, x, step.params["permutation"]),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "stack": _stack,
    "concatenate": _concatenate,
    "pad": _pad,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_window_max": lambda graph, step, x: _pool(graph, step, x, "MaxPool"),
    "reduce_window_sum": _sum_pool,
}
