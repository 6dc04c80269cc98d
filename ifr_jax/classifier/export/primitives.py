"""Each of JAX's primitives as ONNX nodes.

A rule takes the graph, the step and then the step's inputs, and returns the name of each output.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifr_jax.classifier.export.graph import Graph, Operand, Step, Value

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


def _number(number: float, like: Value) -> np.ndarray:
    return np.array(number, like.dtype)


def _operator(name: str) -> Rule:
    return lambda graph, step, *inputs: graph.add(name, *inputs)


def _integer_pow(graph: Graph, step: Step, x: Value) -> str:
    exponent = step.params["y"]
    return graph.add("Mul", x, x) if exponent == 2 else graph.add("Pow", x, _number(exponent, x))


def _is_finite(graph: Graph, step: Step, x: Value) -> str:
    return graph.add("Less", graph.add("Abs", x), _number(np.inf, x))


def _select(graph: Graph, step: Step, which: Value, *cases: Value) -> str:
    if which.dtype != bool:
        raise NoTranslation("select_n by a number")
    if_false, if_true = cases
    if if_true.dtype != bool:
        return graph.add("Where", which, if_true, if_false)
    return graph.add("Or", graph.add("And", which, if_true), graph.add("And", graph.add("Not", which), if_false))


def _reduction(name: str) -> Rule:
    def rule(graph: Graph, step: Step, x: Value) -> str:
        def reduce(operand: Operand) -> str:
            return graph.add(name, operand, step.params["axes"], keepdims=0, noop_with_empty_axes=1)

        if x.dtype != bool:
            return reduce(x)
        return graph.add("Cast", reduce(graph.add("Cast", x, to=np.dtype(np.int32))), to=x.dtype)

    return rule


def _place_of(name: str) -> Rule:
    def rule(graph: Graph, step: Step, x: Value) -> str:
        (axis,) = step.params["axes"]
        return graph.add("Cast", graph.add(name, x, axis=axis, keepdims=0), to=step.outputs[0].dtype)

    return rule


def _arranged(graph: Graph, x: Value, order: Sequence[int], shape: Sequence[Any]) -> str:
    """Transposes and then reshapes. Weights are stored in their new form."""
    if x.known is not None:
        return graph.name(x.known.transpose(order).reshape(shape))
    name = graph.name(x) if list(order) == sorted(order) else graph.add("Transpose", x, perm=list(order))
    return _reshaped(graph, name, [x.shape[axis] for axis in order], shape)


def _transposed(graph: Graph, x: Value, order: Sequence[int]) -> str:
    return _arranged(graph, x, order, [x.shape[axis] for axis in order])


def _reshaped(graph: Graph, x: Operand, old: Sequence[Any], new: Sequence[Any]) -> str:
    """Where it can, this adds or drops axes of 1, since a runtime can move a transposition past those."""
    if list(old) == list(new):
        return graph.name(x)
    if added := _added_axes(old, new):
        return graph.add("Unsqueeze", x, added)
    if dropped := _added_axes(new, old):
        return graph.add("Squeeze", x, dropped)
    return graph.add("Reshape", x, [side if isinstance(side, int) else -1 for side in new])


def _added_axes(short: Sequence[Any], long: Sequence[Any]) -> list[int]:
    """Returns the axes of 1 that make one shape of the other; or none, if they differ in more."""
    left, added = list(short), []
    for axis, side in enumerate(long):
        if left and left[0] == side:
            left.pop(0)
        elif side == 1:
            added.append(axis)
        else:
            return []
    return [] if left else added


def _reshape(graph: Graph, step: Step, x: Value) -> str:
    return _arranged(graph, x, step.params.get("dimensions") or range(x.ndim), step.outputs[0].shape)


def _broadcast(graph: Graph, step: Step, x: Value) -> str:
    shape = step.outputs[0].shape
    sides = dict(zip(step.params["broadcast_dimensions"], x.shape, strict=True))
    aligned = tuple(sides.get(axis, 1) for axis in range(len(shape)))
    name = _arranged(graph, x, range(x.ndim), aligned)
    return name if aligned == shape else graph.add("Expand", name, graph.shape(shape))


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
    return graph.add("Concat", *(graph.add("Unsqueeze", part, [axis]) for part in parts), axis=axis)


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


def _pool(graph: Graph, step: Step, x: Value, operator: str, **attributes: Any) -> str:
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
    sizes = {"kernel_shape": window[spatial], "strides": strides[spatial], "pads": [*before, *after]}
    pooled = graph.add("Transpose", graph.add(operator, maps, **sizes, **attributes), perm=[0, 2, 3, 1])
    return _reshaped(graph, pooled, [count, *shape[-3:]], shape)


def _sum_pool(graph: Graph, step: Step, x: Value) -> str:
    means = _pool(graph, step, x, "AveragePool", count_include_pad=1)
    return graph.add("Mul", means, _number(math.prod(step.params["window_dimensions"]), x))


_SAME_NAMES = (
    *("abs", "add", "and", "cos", "div", "erf", "exp", "log", "max", "min"),
    *("mul", "neg", "not", "or", "pow", "sign", "sin", "sqrt", "sub", "tanh"),
)
_OTHER_NAMES = {
    "copy": "Identity",
    "stop_gradient": "Identity",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}

_RULES: dict[str, Rule] = {
    **{name: _operator(name.capitalize()) for name in _SAME_NAMES},
    **{name: _operator(operator) for name, operator in _OTHER_NAMES.items()},
    "ne": lambda graph, step, x, y: graph.add("Not", graph.add("Equal", x, y)),
    "square": lambda graph, step, x: graph.add("Mul", x, x),
    "rsqrt": lambda graph, step, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "erfc": lambda graph, step, x: graph.add("Sub", _number(1, x), graph.add("Erf", x)),
    "log1p": lambda graph, step, x: graph.add("Log", graph.add("Add", x, _number(1, x))),
    "expm1": lambda graph, step, x: graph.add("Sub", graph.add("Exp", x), _number(1, x)),
    "integer_pow": _integer_pow,
    "is_finite": _is_finite,
    "select_n": _select,
    "convert_element_type": lambda graph, step, x: graph.add("Cast", x, to=step.outputs[0].dtype),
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
    "concatenate": lambda graph, step, *parts: graph.add("Concat", *parts, axis=step.params["dimension"]),
    "pad": _pad,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_window_max": lambda graph, step, x: _pool(graph, step, x, "MaxPool"),
    "reduce_window_sum": _sum_pool,
}
