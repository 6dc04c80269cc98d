"""Where in an image the evidence for a label lies, found by covering each part in turn."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy.special
from PIL import Image

from ifr_jax.backbones.preprocessing import Inputs, Preprocessing, per_input, shown_input
from ifr_jax.classifier.inspection import heat_map
from ifr_jax.classifier.labels import as_list, class_numbers
from ifr_jax.classifier.places import picture_of, with_thumbnails
from ifr_jax.classifier.predicting import Model, softmax
from ifr_jax.classifier.similarity import unit_rows
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Source
from ifr_jax.methods.registry import kind_of
from ifr_jax.pictures import KEY_INCHES, PANEL_INCHES, TITLE_INCHES, Key, caption, overlay, title
from ifr_jax.runtime.devices import chunks, pipeline

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STEPS = 8  # A cover is two of these steps wide, and moves by one.
_NUM_NEAREST = 4
_HEAT_MAP_SIDE = 224  # At a larger one, the key would be too small to read in a panel.
_KEY = Key("against", "log-odds", "for")


def draw_explanation(image: Source, models: Sequence[Model], label: Any) -> "Figure":
    """Returns a row for each model: what its backbone saw, the evidence or defects, and any nearest support images."""
    from matplotlib.figure import Figure

    if any(len(model.labels) < 2 and model.defects is None for model in models):
        raise InputError(
            "Evidence is for one class against the others, and this classifier has only one; "
            "add a second class, or judge the image by its familiarity."
        )
    wanted = [None if label is None else class_numbers(as_list([label]), model.labels).item() for model in models]
    columns = 2 + min(_NUM_NEAREST, max(model.num_images for model in models))
    row_height = TITLE_INCHES + PANEL_INCHES + KEY_INCHES
    figure = Figure(figsize=(PANEL_INCHES * columns, row_height * len(models)), layout="constrained")
    for row, model, number in zip(figure.subplots(len(models), columns, squeeze=False), models, wanted, strict=True):
        decoded = image.decoded_by(model.decoding).load()
        pixels = model.backbone.preprocessing.resize(decoded)
        (answer,) = model.answer([pixels], with_pooled=True)
        if model.defects is not None:
            answer = model.inspected(answer, model.full_image(image))
        probabilities = softmax(answer.logits)
        number = int(probabilities.argmax()) if number is None else number
        for axes in row:
            axes.set_axis_off()
        row[0].imshow(shown_input(pixels))
        title(row[0], kind_of(model.method), str(model.backbone.architecture).partition(" with ")[0])
        if answer.anomaly_map is None or (label is not None and len(model.labels) > 1):
            overlay(row[1], shown_input(pixels), evidence(model, decoded, number), _KEY)
            title(row[1], "evidence for", f"{model.labels[number]} ({probabilities[number]:.0%})")
        else:
            row[1].imshow(heat_map(decoded, answer.anomaly_map, _HEAT_MAP_SIDE))
            title(row[1], f"anomaly {answer.anomaly:.2f}", "flagged" if (answer.anomaly or 0) > 1 else "not flagged")
        _draw_nearest(row[2:], model, answer.pooled)
    return figure


def evidence(model: Model, image: Image.Image, label: int) -> np.ndarray:
    """Returns for each shown pixel [H, W] how far the label's log-odds fall, on average, when a cover includes it."""
    preprocessing = model.backbone.preprocessing
    pixels = preprocessing.resize(image)
    images = [pixels, *covered_copies(pixels, per_input(preprocessing), image.size)]
    logits = np.concatenate(list(pipeline(model.logits, chunks(images, model.embedder.batch_size))))
    odds = logits[:, label] - scipy.special.logsumexp(np.delete(logits, label, axis=1), axis=1)
    nearness = np.exp(-2 * _distances(len(shown_input(pixels))) ** 2)
    nearness /= nearness.sum(axis=0)
    return nearness.T @ (odds[0] - odds[1:]).reshape(_STEPS - 1, -1) @ nearness


def covered_copies(pixels: Inputs, preprocessings: Any, image_size: tuple[int, int]) -> list[Inputs]:
    """Returns copies of resized pixels, each with one patch covered, row by row.

    The covers tile the square that is shown. Each other member of a joint backbone loses the same parts of the image.
    """
    squares, structure = jax.tree.flatten(pixels)
    frames = [frame_of(own, image_size) for own in jax.tree.leaves(preprocessings)]
    copies = [_cover_in_turn(square, frame / frames[0]) for square, frame in zip(squares, frames, strict=True)]
    return [jax.tree.unflatten(structure, together) for together in zip(*copies, strict=True)]


def frame_of(preprocessing: Preprocessing, image_size: tuple[int, int]) -> np.ndarray:
    """Returns the shares of an image's width and height that the central square takes in."""
    kept = min(image_size) / np.array(image_size) if preprocessing.keep_aspect_ratio else np.ones(2)
    return preprocessing.crop_fraction * kept


def _cover_in_turn(square: np.ndarray, spans: np.ndarray) -> list[np.ndarray]:
    columns, rows = (_distances(len(square), span) < 1 for span in spans)
    fill = np.median(square, axis=(0, 1))
    covers = [np.outer(row, column) for row in rows for column in columns]
    return [np.where(cover[..., None], fill, square).astype(square.dtype) for cover in covers]


def _distances(size: int, span: float = 1) -> np.ndarray:
    """Returns how many steps each cover's middle is from each pixel, on a side `span` times that of the shown one."""
    own_steps = (np.arange(size) + 0.5) * _STEPS / size
    shown_steps = span * own_steps + (1 - span) * _STEPS / 2
    return np.abs(shown_steps - np.arange(1, _STEPS)[:, None])


def nearest_rows(model: Model, pooled: np.ndarray | None) -> np.ndarray:
    """Returns the numbers of the labelled images, from the one nearest to a pooled vector."""
    return np.argsort(-unit_rows(model.vectors) @ pooled)


def _draw_nearest(panels: Sequence["Axes"], model: Model, pooled: np.ndarray | None) -> None:
    """Shows the labelled images nearest to a pooled vector, each with its class, and its folder and file if known."""
    nearest = with_thumbnails(model, nearest_rows(model, pooled)[: len(panels)].tolist())
    for rank, (axes, example) in enumerate(zip(panels, nearest, strict=False), start=1):
        if picture := picture_of(example):
            axes.imshow(picture, interpolation="bilinear")
        else:
            axes.set_aspect("equal")
            axes.text(0.5, 0.5, "not on this\nmachine", ha="center", va="center", color="grey")
        title(axes, f"nearest {rank}", str(example.label))
        if picture and example.path:
            caption(axes, "/".join(PurePath(example.path).parts[-2:]))
