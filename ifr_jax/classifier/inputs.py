"""Lists the images that a user gives, as folders, datasets, files, PIL images or arrays. None is decoded yet."""

import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from ifr_jax.backbones.preprocessing import AnyPreprocessing, per_input
from ifr_jax.classifier.labels import as_list, match_added_labels
from ifr_jax.data.images import from_array, from_pil, has_image_extension
from ifr_jax.data.levels import Decoding, would_clip
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.data.sources.listing import Folder, Skipped, count_by_extension, images_under
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Content, DatasetSources, Source, measure_levels
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.progress import activity
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, standard_spelling

MAX_UNLABELLED = 100_000

_Encoded = bytes | bytearray | memoryview

_COLOURS = 3
_DRAFT_MARGIN = 4  # A reduced JPEG stays so many times as large as the resized one. At 2, probabilities moved by 0.02.

_log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """Images and their labels. If they come from a dataset, `layout` says in words how that was read.

    `unseen` are the labels of further classes, which have no image. `groups` has a hash for each image, or is empty.
    """

    images: list[Source]
    labels: list[Any]
    layout: str | None = None
    unseen: Sequence[Any] = ()
    groups: Sequence[bytes] = ()


def sources(images: Any) -> Iterator[Source]:
    """Yields the images of one path or PIL image, or of any sequence of paths, files' bytes, PIL images and arrays."""
    if isinstance(images, str | os.PathLike | Image.Image | _Encoded) or hasattr(images, "read"):
        images = [images]
    elif getattr(images, "ndim", 0) == 3 and images.shape[2] in (1, 3, 4):
        raise InputError(f"An array of shape {images.shape} looks like one image; give [image], a list of one.")
    elif hasattr(images, "columns") or not isinstance(images, Iterable):
        raise InputError(f"Give images as a folder, paths, PIL images or arrays, not a {type(images).__name__}.")

    # Anything else may give one object again with new pixels, as a camera's buffer or a film's frame is.
    is_lasting = type(images) in (list, tuple) or isinstance(images, np.ndarray)
    for index, image in enumerate(images):
        if isinstance(image, str | os.PathLike):
            yield from map(file_source, files_at(image))
            continue
        name = f"number {index}"
        if isinstance(image, _Encoded) or hasattr(image, "read"):
            yield Source(name, functools.partial(_given, _file_bytes(image, name)))
            continue
        if is_lasting and index and image is images[index - 1] and getattr(image, "is_animated", False):
            raise InputError(f"Image {name} is the same object as the one before; give a film's frames as an iterator.")
        read = functools.partial(from_pil if isinstance(image, Image.Image) else from_array, image, name)
        yield Source(name, read if is_lasting else functools.partial(_given, read()))


def _file_bytes(image: Any, name: str) -> bytes:
    """Returns the bytes of an image's file, given those or the open file, as a web framework gives an upload."""
    if hasattr(image, "seekable") and image.seekable():
        image.seek(0)  # It may have been read before, or only just written.
    content = image.read() if hasattr(image, "read") else image
    if not isinstance(content, _Encoded):
        raise InputError(f"Image {name} does not read as bytes; open it with mode 'rb', or give its bytes.")
    return bytes(content)


def queries(images: Any) -> Iterator[Source]:
    """Like `sources`, for images without labels. It warns of an array that may be one image with its channels first."""
    if getattr(images, "ndim", 0) == 3 and len(images) == _COLOURS:
        _log.warning("Shape %s is read as three grey images. Give one in colour as [H, W, 3], in a list.", images.shape)
    return sources(images)


def at_most(images: Iterable[Source], limit: int | None, kind: str) -> list[Source]:
    """Lists images, and stops to refuse them as soon as there are too many."""
    with activity(f"listing the {kind} images"):
        found = list(itertools.islice(images, None if limit is None else limit + 1))
    if limit is not None and len(found) > limit:
        raise InputError(f"There are more than {limit:,} {kind} images, which is the limit; use fewer.")
    return found


def read_unlabelled(images: Any) -> list[Source]:
    """Lists a pool of images to learn from or to choose among."""
    return at_most(queries(images), MAX_UNLABELLED, "unlabelled")


def read_labelled(images: Any, labels: Any, split: str, limit: int | None = None) -> Labelled:
    """Lists images with their labels. Without labels, `images` is one dataset or several, of which a split is read."""
    if labels is None:
        return _read_datasets(images if isinstance(images, list | tuple) else [images], split, limit)
    labels = as_list(labels)
    found = at_most(sources(images), limit, "labelled")
    if len(found) != len(labels):
        raise InputError(f"There are {len(found)} images and {len(labels)} labels; give one label for each.")
    return Labelled(found, labels)


def _read_datasets(given: Sequence[Any], split: str, limit: int | None) -> Labelled:
    """Lists several datasets as one, in which classes of the same name are one class."""
    if not (given and all(map(_may_be_dataset, given))):
        raise InputError("The images have no labels; give those too, or a folder with a subfolder for each class.")
    parts = [_read_dataset(source, split, limit) for source in given]
    images = at_most((image for part in parts for image in part.images), limit, "labelled")
    labels: list[Any] = []
    for part in parts:
        labels += match_added_labels(part.labels, list(dict.fromkeys(labels)), are_from_files=False)
    layout = " and ".join(dict.fromkeys(str(part.layout) for part in parts))
    return Labelled(images, labels, layout, [label for part in parts for label in part.unseen])


def _may_be_dataset(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and not (has_image_extension(os.fspath(source)) and files.is_file(source))


def _read_dataset(source: Location, split: str, limit: int | None) -> Labelled:
    with activity(f"listing {source}"):
        dataset = open_dataset(locate(source), split, cache_folder())
    for name, size in dataset.class_sizes.items():
        if size == 0:
            raise InputError(f"Class {name} of {source} has no images; add some, or remove it.")
    _log.info("%s: %s.", source, dataset.description)

    found = at_most(map(DatasetSources(dataset), range(dataset.num_images)), limit, "labelled")
    if not os.path.isabs(os.path.expanduser(source)):  # Images are named as their source was.
        found = [own._replace(name=os.path.relpath(own.name)) if os.path.isabs(own.name) else own for own in found]
    labels = [name for name, size in dataset.class_sizes.items() for _ in range(size)]
    return Labelled(found, labels, dataset.layout, dataset.empty_classes)


def labels_without_images(images: Any, labels: Any) -> list[Any] | None:
    """Returns the labels that come with an empty list of images, or the names of class folders that are all empty."""
    if labels is not None:
        return as_list(labels) if isinstance(images, list | tuple) and not images else None
    if not (isinstance(images, str | os.PathLike) and (folder := Path(images).expanduser()).is_dir()):
        return None
    classes = Folder(folder).folders
    return [own.name for own in classes] if classes and not any(own.files or own.folders for own in classes) else None


def files_at(path: str | os.PathLike[str]) -> Iterator[str | InputError]:
    """Yields a file, or a folder's images at any depth in name order. What cannot be listed is an error among them."""
    path = os.path.expanduser(standard_spelling(path))
    if not files.is_folder(path):
        yield path
        return
    is_empty, skipped = True, []
    for found in images_under(path):
        if isinstance(found, Skipped):
            skipped.append(found.path)
        else:
            is_empty = False
            yield found
    if skipped:
        _log.warning("In %s, files in no image format that is read are skipped: %s.", path, count_by_extension(skipped))
    if is_empty:
        yield InputError(f"{path} holds no images; check the path.")


def file_source(found: str | InputError, path: str = "") -> Source:
    """Returns the image for one item of `files_at`. For an error, it is called `path` and raises that when read."""
    if isinstance(found, InputError):
        return Source(path, functools.partial(_refuse, found))
    return Source(found, functools.partial(files.read_or_refuse, found), functools.partial(files.stamp, found))


def _given(content: Content) -> Content:
    return content


def _refuse(error: InputError) -> Content:
    raise error


def choose_decoding(
    images: Sequence[Source], preprocessing: AnyPreprocessing, earlier: Decoding | None = None
) -> Decoding:
    """Measures the levels of any images of more than 8 bits, and decides how far a large JPEG may be reduced.

    Earlier images cannot be read again, so their decoding is kept, and only gains levels for kinds that it lacks.
    """
    levels = measure_levels("images", images.__getitem__, len(images))
    if earlier is not None:
        if would_clip(earlier.levels, levels):
            raise InputError(
                f"These images need {levels[0]}, but the classifier reads {earlier.levels[0]}, and would clip them; "
                "fit again to the old and the new images together."
            )
        by_kind = {own.kind: own for own in (*levels, *earlier.levels)}
        return earlier._replace(levels=tuple(sorted(by_kind.values())))
    is_smoothed = all(own.interpolation != "aligned" for own in jax.tree.leaves(per_input(preprocessing)))
    return Decoding(levels, _DRAFT_MARGIN * preprocessing.resized_side if is_smoothed else None)
