"""From folders, lists, files, PIL images and arrays to images that are decoded when needed."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image

from ifr_jax.classifier.labels import as_list
from ifr_jax.data.images import from_array, from_pil
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.data.sources.folders import images_under
from ifr_jax.errors import InputError
from ifr_jax.features.originals import Source, source_in
from ifr_jax.runtime.caches import cache_folder
from ifr_jax.storage import files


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
            yield from _sources_at(os.path.expanduser(image))
        else:
            name = f"number {index}"
            to_rgb = from_pil if isinstance(image, Image.Image) else from_array
            yield Source(name, functools.partial(to_rgb, image, name))


def read_labelled(images: Any, labels: Any, split: str) -> tuple[list[Source], list[Any], str | None]:
    """Returns images and their labels. Without labels, `images` is a dataset, and this also says how it was read."""
    if labels is not None:
        labels = as_list(labels)
        found = list(sources(images))
        if len(found) != len(labels):
            raise InputError(f"There are {len(found)} images and {len(labels)} labels; give one label for each.")
        return found, labels, None
    if not isinstance(images, str | os.PathLike):
        raise InputError("The images have no labels; give those too, or a folder with a subfolder for each class.")

    dataset = open_dataset(locate(images), split, cache_folder())
    for name, size in dataset.class_sizes.items():
        if size == 0:
            raise InputError(f"Class {name} of {images} has no images; add some, or remove its folder.")

    found = [source_in(dataset, number) for number in range(dataset.num_images)]
    return found, [name for name, size in dataset.class_sizes.items() for _ in range(size)], dataset.layout


def _sources_at(path: str) -> Iterator[Source]:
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
    return Source(path, functools.partial(files.read_or_refuse, path), functools.partial(files.stamp, path))


def _refuse(error: InputError) -> Image.Image:
    raise error
