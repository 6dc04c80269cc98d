"""Stores the layers' weights in 8 bits. A runtime turns them back into floats as it loads the file.

Activations are left alone. ONNX's dynamic quantisation of those takes one scale for a whole batch, so that an image's
answer would depend on the others.
"""

import numpy as np

from ifr_jax.classifier.export.graph import Graph

_LARGEST = np.iinfo(np.int8).max
_MIN_WEIGHTS = 2**14  # A smaller layer, such as a ResNet's first, would save little.


def quantise(graph: Graph) -> None:
    """Replaces each large layer's weights by bytes, and a scale for each output channel."""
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
