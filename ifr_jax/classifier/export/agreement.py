"""Compares what ONNX Runtime makes of a file with what the classifier answers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.joint_preprocessing import Inputs, stack_inputs
from ifr_jax.classifier.export.graph import IMAGES
from ifr_jax.classifier.model import Model

# The height and width of each batch, as multiples of the backbone's side: enlarged, shrunk, and one axis each way.
_SIZES = ((0.43, 0.61), (2.3, 1.7), (0.9, 1.37), (1.0, 1.0))
_BATCH_SIZE = 2
_PATTERN_SIDE = 12
_GRAIN = 8  # Levels of noise, without which a wrong filter would resize a smooth image as well as the right one.


class Answers(NamedTuple):
    """The outputs of the graph, under their names there."""

    probabilities: np.ndarray | jax.Array
    familiarity: np.ndarray | jax.Array


class Agreement(NamedTuple):
    """What the check found. The differences are the largest over its images, and infinite if only one side is NaN."""

    num_images: int
    num_same_labels: int
    probability_difference: float
    familiarity_difference: float

    def __str__(self) -> str:
        return (
            f"In ONNX Runtime, {self.num_same_labels} of {self.num_images} trial images of {len(_SIZES)} sizes got the "
            f"classifier's label. Probabilities differed by at most {self.probability_difference:.2g}, and "
            f"familiarity by {self.familiarity_difference:.2g}."
        )


def answer(model: Model, pixels: Inputs) -> Answers:
    """The function of resized pixels that is exported."""
    logits, familiarity = model.scores(pixels)
    return Answers(jax.nn.softmax(logits).astype(np.float32), familiarity.astype(np.float32))


class Trial(NamedTuple):
    """Batches of images [N, H, W, 3], each of another size, with the classifier's answers for them all."""

    batches: list[np.ndarray]
    expected: Answers

    @classmethod
    def of(cls, model: Model) -> "Trial":
        @jax.jit  # The weights are an argument, since as constants they would take long to compile.
        def answer_with(backbone: Backbone, pixels: Inputs) -> Answers:
            return answer(model.replace(backbone=backbone), pixels)

        preprocessing = model.backbone.preprocessing
        batches = _trial_batches(model.gallery.thumbnails, preprocessing.resized_side)
        resized = [[preprocessing.resize_compactly(Image.fromarray(image)) for image in batch] for batch in batches]
        return cls(batches, _joined([answer_with(model.backbone, stack_inputs(pixels)) for pixels in resized]))

    def compare(self, content: bytes) -> Agreement:
        """Runs a file's bytes."""
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = _joined([Answers(*session.run(Answers._fields, {IMAGES: batch})) for batch in self.batches])
        is_same = found.probabilities.argmax(axis=1) == self.expected.probabilities.argmax(axis=1)
        return Agreement(len(is_same), int(is_same.sum()), *map(_largest_difference, found, self.expected))


def _trial_batches(thumbnails: np.ndarray | None, side: int) -> list[np.ndarray]:
    """Makes them of thumbnails from all over the support; or if there are none, of random patterns."""
    rng, count = np.random.default_rng(0), len(_SIZES) * _BATCH_SIZE
    if thumbnails is None or not len(thumbnails):
        thumbnails = rng.integers(0, 256, (count, _PATTERN_SIDE, _PATTERN_SIDE, 3), np.uint8)
    chosen = np.linspace(0, len(thumbnails) - 1, count).round().astype(int).reshape(len(_SIZES), _BATCH_SIZE)

    def enlarge(number: int, size: tuple[float, float]) -> np.ndarray:
        height, width = (round(side * factor) for factor in size)
        smooth = np.asarray(Image.fromarray(thumbnails[number]).resize((width, height)))
        return np.clip(smooth + rng.integers(-_GRAIN, _GRAIN + 1, smooth.shape), 0, 255).astype(np.uint8)

    return [np.stack([enlarge(n, size) for n in numbers]) for numbers, size in zip(chosen, _SIZES, strict=True)]


def _joined(batches: Sequence[Answers]) -> Answers:
    return Answers(*map(np.concatenate, zip(*batches, strict=True)))


def _largest_difference(found: np.ndarray | jax.Array, expected: np.ndarray | jax.Array) -> float:
    differences = np.where(np.isnan(found) & np.isnan(expected), 0, np.abs(found - expected))
    return float(np.where(np.isnan(differences), np.inf, differences).max())
