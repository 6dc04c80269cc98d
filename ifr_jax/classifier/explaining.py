"""Where in an image the evidence for a label lies, found by covering each part in turn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special

from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.classifier.model import Model
from ifr_jax.classifier.targets import as_list, class_numbers
from ifr_jax.features.originals import Source
from ifr_jax.methods.registry import kind_of
from ifr_jax.pictures.panels import PANEL_INCHES, overlay, title
from ifr_jax.runtime.threads import chunks, pipeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STEPS = 8  # A cover is two of these steps wide, and moves by one.
_NUM_NEAREST = 4


def evidence(model: Model, pixels: np.ndarray, label: int) -> np.ndarray:
    """Returns for each pixel [H, W] how far the label's log-odds fall, on average, when a cover includes it."""
    size, fill = len(pixels), np.median(pixels, axis=(0, 1))
    distances = np.abs((np.arange(size) + 0.5) * _STEPS / size - np.arange(1, _STEPS)[:, None])
    covers = [np.outer(row < 1, column < 1) for row in distances for column in distances]
    images = [pixels, *(np.where(cover[..., None], fill, pixels).astype(pixels.dtype) for cover in covers)]
    logits = np.concatenate(list(pipeline(model.logits, chunks(images, model.embedder.batch_size))))
    odds = logits[:, label] - scipy.special.logsumexp(np.delete(logits, label, axis=1), axis=1)
    nearness = np.exp(-2 * distances**2)
    nearness /= nearness.sum(axis=0)
    return nearness.T @ (odds[0] - odds[1:]).reshape(_STEPS - 1, -1) @ nearness


def draw_explanation(image: Source, models: Sequence[Model], label: Any) -> "Figure":
    """Returns a row for each model: what its backbone saw, the evidence, and the nearest support images."""
    from matplotlib.figure import Figure

    wanted = [None if label is None else class_numbers(as_list([label]), model.labels).item() for model in models]
    columns = 2 + min(_NUM_NEAREST, max(len(model.gallery.labels) for model in models))
    figure = Figure(figsize=(PANEL_INCHES * columns, (PANEL_INCHES + 0.45) * len(models)), layout="constrained")
    for row, model, number in zip(figure.subplots(len(models), columns, squeeze=False), models, wanted, strict=True):
        pixels = as_fractions(model.pixels(image))
        probabilities = scipy.special.softmax(model.logits([pixels])[0])
        number = int(probabilities.argmax()) if number is None else number
        for axes in row:
            axes.set_axis_off()
        row[0].imshow(pixels)
        title(row[0], kind_of(model.method), str(model.backbone.architecture).partition(" with ")[0])
        overlay(row[1], pixels, evidence(model, pixels, number), percentile=100)
        title(row[1], "evidence for", f"{model.classes[number]} ({probabilities[number]:.0%})")
        thumbnails, vectors, labels = model.gallery
        nearest = np.argsort(-(vectors @ model.pooled(pixels)) / (np.linalg.norm(vectors, axis=1) + 1e-12))
        for rank, (axes, index) in enumerate(zip(row[2:], nearest, strict=False), start=1):
            axes.imshow(thumbnails[index], interpolation="bilinear")
            title(axes, f"nearest {rank}", str(model.classes[labels[index]]))
    return figure
