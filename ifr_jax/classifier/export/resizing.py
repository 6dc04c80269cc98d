"""The start of an exported graph: from raw values of any size to the pixels that a backbone's preprocessing gives.

Runtimes disagree on `Resize`, so resizing is two products with matrices of filter weights, which the graph computes.
It finds the images' sides by counting, since OpenCV 4 has no `Shape` for sides that vary.
"""

from collections.abc import Callable

import numpy as np

from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.classifier.export.graph import Graph, Operand, Value
from ifr_jax.data.levels import WHITE, Levels

_ROWS, _COLUMNS = 2, 3  # The axes of planes [N, 3, H, W].
_HALF = 0.501  # Exact halves are common, and this has every runtime round them up.


def add_levels(graph: Graph, levels: Levels | None) -> str:
    """Maps the graph's raw values to planes [N, 3, H, W] of whole numbers from 0 to 255."""
    values = graph.images
    if levels:
        scaled = graph.add("Mul", graph.add("Sub", values, float(levels.black)), WHITE / levels.span)
        values = graph.add("Round", graph.clip(scaled, 0, WHITE))
    return graph.add("Transpose", values, perm=[0, 3, 1, 2])


def add_resizing(graph: Graph, planes: str, preprocessing: Preprocessing) -> str:
    """Adds `Preprocessing.resize_compactly`, and returns the name of its pixels [N, size, size, 3]."""
    is_rounded = preprocessing.compact_type is np.uint8
    rows, columns = _counted(graph, planes, _ROWS), _counted(graph, planes, _COLUMNS)
    shorter = graph.add("Min", _length(graph, rows), _length(graph, columns))
    vertical, horizontal = (_weights(graph, counts, shorter, preprocessing) for counts in (rows, columns))
    pixels = graph.add("Transpose", _filtered(graph, planes, vertical, horizontal, is_rounded), perm=[0, 2, 3, 1])
    return pixels if is_rounded else graph.add("Div", pixels, float(WHITE))


def add_stretching(graph: Graph, planes: str, height: int, width: int) -> str:
    """Adds Pillow's bicubic resizing of the whole image, and returns the name of its pixels [N, height, width, 3]."""
    vertical, horizontal = (
        _smoothing(graph, _counted(graph, planes, axis), _places(side), float(side), _cubic)
        for axis, side in ((_ROWS, height), (_COLUMNS, width))
    )
    return graph.add("Transpose", _filtered(graph, planes, vertical, horizontal, is_rounded=True), perm=[0, 2, 3, 1])


def add_enlarging(graph: Graph, planes: str, maps: Value) -> str:
    """Adds Pillow's bilinear resizing of maps [N, h, w] to the images' size."""

    def weights(axis: int, side: int) -> str:
        counts = _counted(graph, planes, axis)
        places = graph.add("Transpose", graph.add("Sub", counts, 1.0), perm=[0, 1, 3, 2])
        own = 1 + _places(side).swapaxes(2, 3)
        return _smoothing(graph, own, places, _length(graph, counts), _triangle)

    _, height, width = maps.shape
    plane = graph.add("Reshape", maps, [-1, 1, height, width])
    enlarged = _filtered(graph, plane, weights(_ROWS, height), weights(_COLUMNS, width), is_rounded=False)
    return graph.add("ReduceMax", enlarged, axes=[1], keepdims=0)


def _filtered(graph: Graph, planes: str, vertical: str, horizontal: str, is_rounded: bool) -> str:
    def finished(pixels: str) -> str:
        """Pillow rounds to bytes after each axis."""
        return graph.clip(graph.add("Floor", graph.add("Add", pixels, _HALF)), 0, WHITE) if is_rounded else pixels

    narrowed = finished(graph.add("MatMul", planes, graph.add("Transpose", horizontal, perm=[0, 1, 3, 2])))
    return finished(graph.add("MatMul", vertical, narrowed))


def _places(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32).reshape(1, 1, count, 1)


def _length(graph: Graph, counts: Operand) -> str:
    return graph.add("ReduceMax", counts, axes=[3])


def _counted(graph: Graph, planes: str, axis: int) -> str:
    """Returns 1, 2, 3 and so on [1, 1, 1, n], for the n rows or columns."""
    line = graph.add("ReduceMax", planes, axes=[other for other in range(4) if other != axis])
    line = line if axis == _COLUMNS else graph.add("Transpose", line, perm=[0, 1, 3, 2])
    ones = graph.add("Add", graph.add("Mul", line, 0.0), 1.0)
    return graph.add("CumSum", ones, 3)


def _weights(graph: Graph, counts: str, shorter: str, preprocessing: Preprocessing) -> str:
    """Returns the share [1, 1, size, n] of each of an axis's n pixels in each pixel of the central square."""
    size, side = preprocessing.image_size, float(preprocessing.resized_side)
    length = _length(graph, counts)
    if preprocessing.keep_aspect_ratio:  # The half keeps an inexact division from falling below a whole number.
        new_length = graph.add(
            "Floor", graph.add("Div", graph.add("Add", graph.add("Mul", length, side), 0.5), shorter)
        )
    else:
        new_length = graph.add("Add", graph.add("Mul", length, 0.0), side)
    margin = graph.add("Mul", graph.add("Sub", new_length, float(size)), 0.5)
    start = graph.add(
        "Round" if preprocessing.rounds_as_timm else "Floor", margin
    )  # A half goes to even, as in Python.
    places = graph.add("Add", start, _places(size))

    if preprocessing.interpolation == "aligned":
        step = graph.add("Div", graph.add("Sub", length, 1.0), graph.add("Sub", new_length, 1.0))
        offsets = graph.add("Sub", graph.add("Sub", counts, 1.0), graph.add("Mul", places, step))
        return _triangle(graph, graph.add("Abs", offsets))
    kernel = _cubic if preprocessing.interpolation == "bicubic" else _triangle
    return _smoothing(graph, counts, places, new_length, kernel)


def _smoothing(
    graph: Graph, counts: Operand, places: Operand, new_length: Operand, kernel: Callable[[Graph, str], str]
) -> str:
    """Returns the same for one of Pillow's filters, at these places of an axis that is resized to a new length."""
    step = graph.add("Div", _length(graph, counts), new_length)
    centres = graph.add("Mul", graph.add("Add", places, 0.5), step)
    offsets = graph.add("Sub", graph.add("Sub", counts, 0.5), centres)
    distances = graph.add("Div", graph.add("Abs", offsets), graph.add("Max", step, 1.0))  # Shrinking widens a filter.
    weights = kernel(graph, distances)
    return graph.add("Div", weights, graph.add("ReduceSum", weights, [3]))


def _triangle(graph: Graph, distances: str) -> str:
    return graph.add("Relu", graph.add("Sub", 1.0, distances))


def _cubic(graph: Graph, distances: str) -> str:
    """Keys's filter with a = -1/2. Each of its two pieces is 0 where it is clipped, so they can be added."""

    def polynomial(x: str, *coefficients: float) -> str:
        total: str | float = coefficients[0]
        for coefficient in coefficients[1:]:
            total = graph.add("Add", graph.add("Mul", x, total), coefficient)
        return str(total)

    near = polynomial(graph.clip(distances, 0, 1), 1.5, -2.5, 0.0, 1.0)
    far = polynomial(graph.clip(distances, 1, 2), -0.5, 2.5, -4.0, 2.0)
    return graph.add("Add", near, far)
