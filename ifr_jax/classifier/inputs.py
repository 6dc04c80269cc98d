"""From folders, lists, files, PIL images and arrays to images that are decoded when needed, and their labels."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ifr_jax.core.errors import InputError
from ifr_jax.data.images import decode, from_array, from_pil
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.data.sources.folders import images_under
from ifr_jax.features.cache import cache_folder
from ifr_jax.storage import files

_MISSING = "Some labels are missing or NaN; label those images, or leave them out."


class Source(NamedTuple):
    """What to call an image in a message, and how to get its RGB pixels or an `InputError`."""

    name: str
    load: Callable[[], Image.Image]


def sources(images: Any) -> Iterator[Source]:
    """Yields the images of one path or PIL image, or of any sequence of paths, PIL images and arrays."""
    if isinstance(images, str | os.PathLike | Image.Image):
        images = [images]
    elif getattr(images, "ndim", 0) == 3 and images.shape[2] in (1, 3, 4):
        raise InputError(f"An array of shape {images.shape} looks like one image; give [image], a list of one.")
    elif getattr(images, "ndim", 0) == 3 and len(images) == 3:
        raise InputError(f"Shape {images.shape} may be one image or three; give a list of [H, W] or [H, W, 3] arrays.")
    elif hasattr(images, "columns") or not isinstance(images, Iterable):
        raise InputError(f"Give images as a folder, paths, PIL images or arrays, not a {type(images).__name__}.")

    for index, image in enumerate(images):
        if isinstance(image, Source):
            yield image
            continue
        if isinstance(image, str | os.PathLike):
            yield from _at(os.path.expanduser(image))
        else:
            name = f"number {index}"
            yield Source(
                name, functools.partial(from_pil if isinstance(image, Image.Image) else from_array, image, name)
            )


def labelled(images: Any, labels: Any, split: str) -> tuple[list[Source], list[Any], str | None]:
    """Returns images and their labels. Without labels, `images` is a dataset, and this also says how it was read."""
    if labels is not None:
        if (
            isinstance(labels, str | bytes | Mapping | Set)
            or not isinstance(labels, Iterable)
            or getattr(labels, "ndim", 1) != 1
        ):
            raise InputError("Give the labels as a list or a one-dimensional array, with one for each image.")
        if hasattr(labels, "isna") and labels.isna().any():
            raise InputError(_MISSING)
        found, labels = list(sources(images)), labels.tolist() if hasattr(labels, "tolist") else list(labels)
        if len(found) != len(labels):
            raise InputError(f"There are {len(found)} images and {len(labels)} labels; give one label for each.")
        return found, labels, None
    if not isinstance(images, str | os.PathLike):
        raise InputError("The images have no labels; give those too, or a folder with a subfolder for each class.")

    dataset = open_dataset(locate(images), split, cache_folder(None))
    for name, size in dataset.class_sizes.items():
        if size == 0:
            raise InputError(f"Class {name} of {images} has no images; add some, or remove its folder.")

    def load(image: int) -> Image.Image:
        return decode(dataset.read(image), dataset.locate(image))

    found = [Source(dataset.locate(i), functools.partial(load, i)) for i in range(dataset.num_images)]
    return found, [name for name, size in dataset.class_sizes.items() for _ in range(size)], dataset.layout


def encoded(labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct labels, sorted if they can be, and each label's place among them."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in labels]
    try:
        distinct = list(dict.fromkeys(labels))
    except TypeError as error:
        raise InputError(f"Labels must be hashable ({error}); use text, numbers or tuples.") from error
    if any(not isinstance(label, str) and str(label) in ("nan", "<NA>", "NaT") for label in distinct):
        raise InputError(_MISSING)
    try:
        distinct = sorted(distinct)
    except TypeError:
        distinct = sorted(distinct, key=repr)
    places = {label: place for place, label in enumerate(distinct)}
    return as_classes(distinct), np.array([places[label] for label in labels], np.int32)


def as_classes(labels: list[Any]) -> np.ndarray:
    """Returns labels as an array that gives them back unchanged. NumPy alone would turn [1, "a"] into text."""
    if {type(label) for label in labels} in ({str}, {int}, {float}, {bool}) and np.array(labels).tolist() == labels:
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def _at(path: str) -> Iterator[Source]:
    files.check_scheme(path)
    if not files.is_folder(path):
        yield _file(path)
        return
    found = None
    for found in images_under(path):
        yield Source(path, functools.partial(_refuse, found)) if isinstance(found, InputError) else _file(found)
    if found is None:
        yield Source(path, functools.partial(_refuse, InputError(f"{path} holds no images; check the path.")))


def _file(path: str) -> Source:
    return Source(path, lambda: decode(files.read_or_refuse(path), path))


def _refuse(error: InputError) -> Image.Image:
    raise error
