"""Exports a classifier as one ONNX file, and checks the file against it in ONNX Runtime.

`graph` traces the function that the classifier predicts with, and `primitives` translates each step of that.
`resizing` leads up to it from the raw images.
"""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.preprocessing import Inputs, input_shapes, per_input, stack_inputs
from ifr_jax.classifier.defects import USUAL_THRESHOLD
from ifr_jax.classifier.export.graph import IMAGES, Graph, quantise, trace
from ifr_jax.classifier.export.primitives import NoTranslation, translate
from ifr_jax.classifier.export.resizing import add_enlarging, add_levels, add_resizing, add_stretching
from ifr_jax.classifier.inspection import enlarged
from ifr_jax.classifier.places import some_thumbnails
from ifr_jax.classifier.predicting import Model, ModelOutputs, softmax
from ifr_jax.data.levels import FULL_RANGE, WHITE, Levels
from ifr_jax.errors import InputError
from ifr_jax.methods.registry import kind_of
from ifr_jax.storage import files
from ifr_jax.storage.files import Location
from ifr_jax.storage.outputs import Writer

COVERED_METHODS = (
    *("pyramid", "pyramid_pool", "ncc", "simpleshot", "probe", "mahalanobis", "url", "copa"),
    *("bd_cspn", "tim", "alpha_tim", "pt_map", "paddle", "tsa", "copa_tsa", "finetune", "dipa"),
)
"""Those that end in a linear map or prototypes. Any other is exported if all its operations can be translated."""

_PRODUCER = "ifr_jax"
_HEADER_BYTES = 32  # An ONNX file starts with its version and its producer.
_SEAL = "ifr_jax wrote this file. SHA-256 of the rest: "
_SEAL_BYTES = len(_SEAL) + 66  # With the hash, and its field's tag and length.
_MAX_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the nodes.
# The height and width of each batch, as multiples of the backbone's side: enlarged, shrunk, and one axis each way.
_SIZES = ((0.43, 0.61), (2.3, 1.7), (0.9, 1.37), (1.0, 1.0))
_BATCH_SIZE = 2
_PATTERN_SIDE = 12
_TOLERANCE = 0.02
_MAP_LEEWAY = 5  # Rounding in the resizing moves the worst of a map's pixels ten times as far as its image's score.
_MAX_ON_STEPS = 2  # Familiarity jumps where held-out distances are equal, and rounding can take an image across.
_GRAIN = 8  # Levels of noise, without which a wrong filter would resize a smooth image as well as the right one.

_log = logging.getLogger(__name__)


def export_model(model: Model, path: Path, int8: bool = False, overwrite: bool = False) -> "Agreement":
    """Writes the file once ONNX Runtime has given the classifier's answers with it.

    With `int8`, that is asked of the graph before it is quantised, and what is returned describes the quantised one.
    """
    _check_installed()
    writer = Writer(overwrite, is_ours=_is_export)
    writer.check(path)
    graph = _translate_model(model)
    if graph.num_bytes > _MAX_BYTES:
        raise InputError(
            f"The classifier's weights take {graph.num_bytes / 2**30:.1f} GB, and one ONNX file holds 2 GB; "
            "fit with a smaller backbone."
        )
    content, trial = _serialise(graph, model), Trial.of(model)
    agreement = trial.compare(content)
    if not agreement.is_close:
        raise InputError(
            f"The ONNX graph does not answer as the classifier does, so nothing was written. {agreement} "
            "Upgrade onnxruntime, or fit with another method or backbone."
        )
    if int8:
        quantise(graph)
        content = _serialise(graph, model)
        agreement = trial.compare(content)
        _log.warning("int8 changes some answers, so measure the file's accuracy on labelled images before using it.")

    writer.write(path, content + _seal(content))
    if model.familiarity is None:
        _log.warning("This classifier has no familiarity, so that output is NaN. Fit it on labelled images to get one.")
    if levels := _levels_of(model):
        _log.info("The file takes raw values as float32, and reads %s.", levels)
    return agreement


def _check_installed() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report on the file to its makers.
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise InputError("Exporting needs onnx and onnxruntime; run `pip install 'ifr_jax[onnx]'`.") from error


def _seal(content: bytes) -> bytes:
    """Returns what to append to a file, which makes a hash of it the model's description."""
    import onnx

    return onnx.ModelProto(doc_string=_SEAL + hashlib.sha256(content).hexdigest()).SerializeToString()


def _is_export(path: Location) -> bool:
    """Tells whether the file names us as its producer, and has not been edited since any seal was put on it."""
    import onnx

    if onnx.ModelProto(producer_name=_PRODUCER).SerializeToString() not in files.read(path, size=_HEADER_BYTES):
        return False
    content = files.read(path)
    return _SEAL.encode() not in content or content.endswith(_seal(content[:-_SEAL_BYTES]))


def _levels_of(model: Model) -> Levels | None:
    """Returns the levels that the graph applies, those of integers if there are two kinds; or None for 8 bits."""
    return None if model.decoding == FULL_RANGE else max(model.decoding.levels, default=None)


def _translate_model(model: Model) -> Graph:
    preprocessing, levels = model.backbone.preprocessing, _levels_of(model)
    graph = Graph(np.float32 if levels else np.uint8)
    planes = add_levels(graph, levels)
    shapes = [input_shapes(preprocessing, 1)]
    inputs = [add_resizing(graph, planes, own) for own in jax.tree.leaves(per_input(preprocessing))]
    if model.defects is not None:
        height, width = (model.defects.scanner.side * _grid_of(model)).tolist()
        shapes.append(jax.ShapeDtypeStruct((1, height, width, 3), np.uint8))
        inputs.append(add_stretching(graph, planes, height, width))
    program = trace(lambda images: model.outputs(*images), shapes)
    for pixels, name in zip(program.inputs, inputs, strict=True):
        pixels.name = name
    try:
        for step in program.steps:
            translate(graph, step)
    except NoTranslation as error:
        raise InputError(
            f"Cannot export {kind_of(model.method)} on this backbone, since JAX's `{error}` has no translation. "
            f"Fit with a built-in backbone and one of: {', '.join(COVERED_METHODS)}."
        ) from None
    for name, value in zip(_output_shapes(model), program.outputs, strict=True):
        graph.add("Identity", add_enlarging(graph, planes, value) if name == "anomaly_map" else value, output=name)
    return graph


def _grid_of(model: Model) -> np.ndarray:
    """Returns the rows and columns of tiles that the file cuts every image into."""
    return np.array((1, 1) if model.defects is None else (model.defects.scanner.rows, model.defects.scanner.columns))


def _output_shapes(model: Model) -> dict[str, tuple[int | str, ...]]:
    shapes = ModelOutputs(("N", len(model.labels)), ("N",), *([("N",), ("N", "H", "W")] if model.defects else []))
    return {name: shape for name, shape in shapes._asdict().items() if shape}


def _serialise(graph: Graph, model: Model) -> bytes:
    """Returns the file. A label that JSON has no form for, such as bytes, becomes text."""
    import onnx

    exported = graph.as_model(_output_shapes(model))
    exported.producer_name = _PRODUCER
    levels = _levels_of(model)
    facts = {"classes": model.labels, "levels": levels and [levels.black, levels.white]}
    onnx.helper.set_model_props(exported, {key: json.dumps(value, default=str) for key, value in facts.items()})
    return exported.SerializeToString()


class Agreement(NamedTuple):
    """What the check found. The differences are the largest over its images, and infinite if only one side is NaN."""

    num_images: int
    num_same_labels: int
    probability_difference: float
    familiarity_difference: float
    is_close: bool
    anomaly_difference: float | None = None

    def __str__(self) -> str:
        return (
            f"In ONNX Runtime, {self.num_same_labels} of {self.num_images} trial images of {len(_SIZES)} sizes got the "
            f"classifier's label. Probabilities differed by at most {self.probability_difference:.2g}, and "
            f"familiarity by {self.familiarity_difference:.2g}."
        ) + ("" if self.anomaly_difference is None else f" Anomalies differed by {self.anomaly_difference:.2g}.")


class Trial(NamedTuple):
    """Batches of images [N, H, W, 3], each of another size, with the classifier's answers for them all."""

    batches: list[np.ndarray]
    expected: ModelOutputs
    magnification: float = 1.0

    @classmethod
    def of(cls, model: Model) -> "Trial":
        @jax.jit  # The weights are an argument, since as constants they would take long to compile.
        def answer_with(backbone: Backbone, pixels: Inputs) -> ModelOutputs:
            return model.replace(backbone=backbone).outputs(pixels)

        def answer(images: list[Image.Image]) -> ModelOutputs:
            pixels = [preprocessing.resize_compactly(image) for image in images]
            outputs = answer_with(model.backbone, stack_inputs(pixels))
            if model.defects is None:
                return outputs
            found = [model.inspected(*pair) for pair in zip(model.answer(pixels), images, strict=True)]
            return outputs._replace(
                probabilities=softmax(np.array([own.logits for own in found])),
                anomaly=[own.anomaly for own in found],
                anomaly_map=[enlarged(np.asarray(own.anomaly_map), images[0].size) for own in found],
            )

        preprocessing = model.backbone.preprocessing
        thumbnails = some_thumbnails(model, len(_SIZES) * _BATCH_SIZE)
        batches = _trial_batches(thumbnails, preprocessing.resized_side * _grid_of(model))
        expected = _joined([answer(list(map(Image.fromarray, batch))) for batch in batches])
        if levels := _levels_of(model):
            batches = [(levels.black + batch * (levels.span / WHITE)).astype(np.float32) for batch in batches]
        return cls(batches, expected, max(1, USUAL_THRESHOLD / model.defects.threshold) if model.defects else 1)

    def compare(self, content: bytes) -> Agreement:
        """Runs an ONNX file's bytes on the trial images, and compares its outputs with the expected ones."""
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = _joined([ModelOutputs(*session.run(None, {IMAGES: batch})) for batch in self.batches])
        is_same = found.probabilities.argmax(axis=1) == self.expected.probabilities.argmax(axis=1)
        pairs = zip(found, self.expected, strict=True)
        probabilities, familiarity, *anomalies = (_differences(*pair) for pair in pairs if pair[0] is not None)
        largest = probabilities.max()
        if anomalies:
            scores, maps = anomalies
            largest = max(largest, scores.max() / self.magnification, maps.max() / (self.magnification * _MAP_LEEWAY))
        return Agreement(
            num_images=len(is_same),
            num_same_labels=int(is_same.sum()),
            probability_difference=float(probabilities.max()),
            familiarity_difference=float(familiarity.max()),
            is_close=bool(largest <= _TOLERANCE and np.sum(familiarity > _TOLERANCE) <= _MAX_ON_STEPS),
            anomaly_difference=max((float(own.max()) for own in anomalies), default=None),
        )


def _trial_batches(thumbnails: np.ndarray, sides: np.ndarray) -> list[np.ndarray]:
    """Returns a batch of each size, made of thumbnails of labelled images, or else of random patterns."""
    rng, count = np.random.default_rng(0), len(_SIZES) * _BATCH_SIZE
    if not len(thumbnails):
        thumbnails = rng.integers(0, 256, (count, _PATTERN_SIDE, _PATTERN_SIDE, 3), np.uint8)
    chosen = np.linspace(0, len(thumbnails) - 1, count).round().astype(int).reshape(len(_SIZES), _BATCH_SIZE)

    def enlarge(number: int, size: tuple[float, float]) -> np.ndarray:
        height, width = map(round, sides * size)
        smooth = np.asarray(Image.fromarray(thumbnails[number]).resize((width, height)))
        return np.clip(smooth + rng.integers(-_GRAIN, _GRAIN + 1, smooth.shape), 0, 255).astype(np.uint8)

    return [np.stack([enlarge(n, size) for n in numbers]) for numbers, size in zip(chosen, _SIZES, strict=True)]


def _joined(batches: Sequence[ModelOutputs]) -> ModelOutputs:
    """Joins the batches' outputs. The maps, whose sizes differ, become one vector."""
    *rows, maps = zip(*batches, strict=True)
    joined = [None if own[0] is None else np.concatenate(own) for own in rows]
    return ModelOutputs(*joined)._replace(anomaly_map=None if maps[0] is None else np.concatenate(maps, axis=None))


def _differences(found: np.ndarray | jax.Array, expected: np.ndarray | jax.Array) -> np.ndarray:
    """Those of values above 1, as anomalies may be, are shares of the value."""
    differences = np.abs(found - expected) / np.maximum(expected, 1)
    differences = np.where(np.isnan(found) & np.isnan(expected), 0, differences)
    return np.where(np.isnan(differences), np.inf, differences)
