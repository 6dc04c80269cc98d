"""`Preprocessing.resize_compactly` as ONNX nodes, for images of any size."""

import numpy as np

from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.classifier.export.graph import IMAGES, Graph
from ifr_jax.data.levels import WHITE

_FLOAT = np.dtype(np.float32)
_ROWS_AND_COLUMNS = [1, 2]

# With these, and given bytes, ONNX Runtime rounds after each axis as Pillow does, to within a level.
_AS_PILLOW = {"antialias": 1, "exclude_outside": 1}
_FILTERS = {
    "bilinear": {"mode": "linear", **_AS_PILLOW},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, **_AS_PILLOW},
    "aligned": {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
}


def add_resizing(graph: Graph, preprocessing: Preprocessing) -> str:
    """Returns the resized and cropped images [N, size, size, 3], in the preprocessing's compact type."""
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
    whole = graph.add(
        "Round" if preprocessing.rounds_as_timm else "Floor", margins
    )  # A half goes to even, as in Python.
    starts = graph.add("Cast", whole, to=np.dtype(np.int64))
    square = graph.add("Slice", resized, starts, graph.add("Add", starts, size), _ROWS_AND_COLUMNS)
    return graph.add("Reshape", square, [-1, size, size, 3])  # This tells a runtime the sides, so that it can plan.
