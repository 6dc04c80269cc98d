"""The backbone's weights in 8 bits, by ONNX Runtime's dynamic quantisation."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx


def quantise(model: "onnx.ModelProto", layers: Sequence[str]) -> "onnx.ModelProto":
    """Returns a copy in which these nodes multiply bytes."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "quantised.onnx")
        quantize_dynamic(model, path, nodes_to_quantize=list(layers), per_channel=True, reduce_range=True)
        return onnx.load(path)
