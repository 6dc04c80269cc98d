"""Writes a classifier as one ONNX file, translated from the function that it predicts with."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

import jax

from ifr_jax.backbones.joint_preprocessing import input_shapes, per_input
from ifr_jax.classifier.export.agreement import Agreement, Answers, Trial, answer
from ifr_jax.classifier.export.graph import Graph
from ifr_jax.classifier.export.primitives import NoTranslation, translate
from ifr_jax.classifier.export.quantising import quantise
from ifr_jax.classifier.export.resizing import add_resizing
from ifr_jax.classifier.export.tracing import trace
from ifr_jax.classifier.model import Model
from ifr_jax.data.images import PLAIN
from ifr_jax.errors import InputError
from ifr_jax.methods.registry import kind_of
from ifr_jax.storage import files

COVERED_METHODS = (
    *("pyramid", "pyramid_pool", "ncc", "simpleshot", "probe", "mahalanobis", "url", "copa"),
    *("bd_cspn", "tim", "alpha_tim", "pt_map", "paddle", "tsa", "copa_tsa", "finetune", "dipa"),
)
"""Those that end in a linear map or prototypes. Any other is exported if all its operations can be translated."""

_TOLERANCE = 0.02
_PRODUCER = "ifr_jax"
_HEADER_BYTES = 32  # An ONNX file starts with its version and its producer.
_MAX_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the nodes.

_log = logging.getLogger(__name__)


def export_model(model: Model, path: Path, int8: bool = False) -> Agreement:
    """Writes the file once ONNX Runtime has given the classifier's answers with it. It may replace an earlier export.

    With `int8`, that is asked of the graph before it is quantised, and what is returned describes the quantised one.
    """
    _check_installed()
    _check_replaceable(path)
    graph = _translate_model(model)
    if graph.num_bytes > _MAX_BYTES:
        raise InputError(
            f"The classifier's weights take {graph.num_bytes / 2**30:.1f} GB, and one ONNX file holds 2 GB; "
            "fit with a smaller backbone."
        )
    content, trial = _serialise(graph, model.labels), Trial.of(model)
    agreement = trial.compare(content)
    if not _is_close(agreement):
        raise InputError(
            f"The ONNX graph does not answer as the classifier does, so nothing was written. {agreement} "
            "Upgrade onnxruntime, or fit with another method or backbone."
        )
    if int8:
        quantise(graph)
        content = _serialise(graph, model.labels)
        agreement = trial.compare(content)
        _log.warning("int8 changes some answers, so measure the file's accuracy on labelled images before using it.")

    _check_replaceable(path)
    with files.explaining_failure(path):
        files.write(path.resolve(), content)
    _warn_of_missing_parts(model)
    return agreement


def _check_installed() -> None:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise InputError("Exporting needs onnx and onnxruntime; run `pip install 'ifr_jax[onnx]'`.") from error


def _check_replaceable(path: Path) -> None:
    import onnx

    signature = onnx.ModelProto(producer_name=_PRODUCER).SerializeToString()
    with files.explaining_failure(path):
        if path.exists() and not (path.is_file() and signature in files.read(path, size=_HEADER_BYTES)):
            raise InputError(f"{path} already exists, and is not an earlier export; name a new file, or remove it.")


def _translate_model(model: Model) -> Graph:
    graph, preprocessing = Graph(), model.backbone.preprocessing
    program = trace(functools.partial(answer, model), input_shapes(preprocessing, 1))
    for pixels, own in zip(program.inputs, jax.tree.leaves(per_input(preprocessing)), strict=True):
        pixels.name = add_resizing(graph, own)
    try:
        for step in program.steps:
            translate(graph, step)
    except NoTranslation as error:
        raise InputError(
            f"Cannot export {kind_of(model.method)} on this backbone, since JAX's `{error}` has no translation. "
            f"Fit with a built-in backbone and one of: {', '.join(COVERED_METHODS)}."
        ) from None
    for name, value in zip(Answers._fields, program.outputs, strict=True):
        graph.add("Identity", value, output=name)
    return graph


def _serialise(graph: Graph, labels: tuple[Any, ...]) -> bytes:
    """Returns the file. A label that JSON has no form for, such as bytes, becomes text."""
    import onnx

    shapes = ["N", len(labels)], ["N"]
    exported = graph.as_model(dict(zip(Answers._fields, shapes, strict=True)))
    exported.producer_name = _PRODUCER
    onnx.helper.set_model_props(exported, {"classes": json.dumps(labels, default=str)})
    return exported.SerializeToString()


def _is_close(agreement: Agreement) -> bool:
    return max(agreement.probability_difference, agreement.familiarity_difference) <= _TOLERANCE


def _warn_of_missing_parts(model: Model) -> None:
    if model.familiarity is None:
        _log.warning("This classifier has no familiarity, so that output is NaN. Fit it on labelled images to get one.")
    if model.decoding.levels and model.decoding != PLAIN:
        _log.warning(
            "The file takes 8-bit images, and the classifier reads %s. Scale such images to 0-255 in the same way.",
            ", and ".join(map(str, model.decoding.levels)),
        )
