"""From folders, lists, files, PIL images and arrays to images that are decoded when needed.

The few sizes that a support is padded to, so that one more image seldom compiles anything.

From labelled images to what a method reads of them, by the same store that the evaluator uses.
"""

import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from ifr_jax.backbones.preprocessing import AnyPreprocessing, per_input
from ifr_jax.classifier.labels import as_list
from ifr_jax.classifier.predicting import Gallery, Model
from ifr_jax.core.method import Method, Needs, can_specialize
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.dataset import warn_of_alike
from ifr_jax.data.images import from_array, from_pil, has_image_extension
from ifr_jax.data.levels import Decoding
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.data.sources.folders import Skipped, count_by_extension, images_under
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, Request, requests_for, with_any_cache
from ifr_jax.features.decoding import Content, Source, measure_levels, source_in
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.progress import activity
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, standard_spelling

MAX_UNLABELLED = 100_000

_COLOURS = 3

_log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """Images and their labels; and, if they are a dataset's, how that was read."""

    images: list[Source]
    labels: list[Any]
    layout: str | None = None


def sources(images: Any) -> Iterator[Source]:
    """Yields the images of one path or PIL image, or of any sequence of paths, PIL images and arrays."""
    if isinstance(images, str | os.PathLike | Image.Image):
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
        if is_lasting and index and image is images[index - 1] and getattr(image, "is_animated", False):
            _log.warning("Image %s is the same object as the one before. Give a film's frames as an iterator.", name)
        read = functools.partial(from_pil if isinstance(image, Image.Image) else from_array, image, name)
        yield Source(name, read if is_lasting else functools.partial(_given, read()))


def queries(images: Any) -> Iterator[Source]:
    """Does the same for images without labels, whose number would tell three grey images from one in colour."""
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


def read_labelled(images: Any, labels: Any, split: str, limit: int | None = None) -> Labelled:
    """Returns images and their labels. Without labels, `images` is one dataset or several, as the log says."""
    if labels is None:
        return _read_datasets(images if isinstance(images, list | tuple) else [images], split, limit)
    labels = as_list(labels)
    found = at_most(sources(images), limit, "labelled")
    if len(found) != len(labels):
        raise InputError(f"There are {len(found)} images and {len(labels)} labels; give one label for each.")
    return Labelled(found, labels)


def _read_datasets(given: Sequence[Any], split: str, limit: int | None) -> Labelled:
    """Classes of one name, in several datasets, are one class."""
    if not (given and all(map(_may_be_dataset, given))):
        raise InputError("The images have no labels; give those too, or a folder with a subfolder for each class.")
    parts = [_read_dataset(source, split, limit) for source in given]
    images = at_most((image for part in parts for image in part.images), limit, "labelled")
    labels = [label for part in parts for label in part.labels]
    if len(parts) > 1:
        warn_of_alike(dict.fromkeys(labels), "these sources together")
    return Labelled(images, labels, " and ".join(dict.fromkeys(str(part.layout) for part in parts)))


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

    found = at_most((source_in(dataset, number) for number in range(dataset.num_images)), limit, "labelled")
    labels = [name for name, size in dataset.class_sizes.items() for _ in range(size)]
    return Labelled(found, labels, dataset.layout)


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
    """Returns the image for something that `files_at` gave. An error is named by the path that was listed."""
    if isinstance(found, InputError):
        return Source(path, functools.partial(_refuse, found))
    return Source(found, functools.partial(files.read_or_refuse, found), functools.partial(files.stamp, found))


def _given(content: Content) -> Content:
    return content


def _refuse(error: InputError) -> Content:
    raise error


_STEP, _COSTLY_STEP = 128, 16  # The second is for methods that read maps or images.
_STEP_BITS = 3  # Past those, each doubling has four sizes, so padding adds at most a quarter.


class Padded(NamedTuple):
    """Images' numbers, followed by repeats; and which are real."""

    images: np.ndarray
    mask: np.ndarray


def padded_size(count: int, needs: Needs) -> int:
    """Rounds a number of images up."""
    least = _COSTLY_STEP if needs.representation in (MAPS, IMAGES) else _STEP
    step = max(least, 2 ** count.bit_length() >> _STEP_BITS)
    return -(-count // step) * step


def pad(images: np.ndarray, needs: Needs) -> Padded:
    """Pads images' numbers for a method with these needs."""
    size = padded_size(len(images), needs)
    return Padded(np.resize(images, size), np.arange(size) < len(images))


_DRAFT_MARGIN = 4  # A drafted JPEG stays so many times as large as the resized one. At 2, probabilities moved by 0.02.


class Task(NamedTuple):
    """What a classifier is fitted to.

    Attributes:
        numbers: The class of each of the earlier model's images, and then of each of `images`.
        labels: Of the classes.
        pool: Unlabelled images.
        earlier: A model whose stored support counts too.
    """

    images: Sequence[Source]
    numbers: np.ndarray
    labels: Sequence[Any]
    pool: Sequence[Source]
    name_vectors: np.ndarray | None = None
    earlier: Model | None = None


class Embedded(NamedTuple):
    """A task as a specialised method reads it, with the support and the pool padded.

    Attributes:
        gallery: It has the thumbnails of the task's own images alone, if the earlier model has none.
    """

    method: Method
    support: Support
    pool: Queries | None
    gallery: Gallery


def choose_decoding(images: Sequence[Source], preprocessing: AnyPreprocessing) -> Decoding:
    """Measures any images of more than 8 bits, and decides how far a large JPEG may be reduced."""
    levels = measure_levels("images", images.__getitem__, len(images))
    is_smoothed = all(own.interpolation != "aligned" for own in jax.tree.leaves(per_input(preprocessing)))
    return Decoding(levels, _DRAFT_MARGIN * preprocessing.resized_side if is_smoothed else None)


def gather(task: Task, method: Method, embedder: Embedder, decoding: Decoding, seed: int) -> Embedded:
    """Embeds those of the task's images that the cache lacks."""
    return with_any_cache(embedder.fingerprint, functools.partial(_gather, task, method, embedder, decoding, seed))


def _gather(
    task: Task, method: Method, embedder: Embedder, decoding: Decoding, seed: int, cache: FeatureCache
) -> Embedded:
    sources = [source.decoded_by(decoding) for source in (*task.images, *task.pool)]
    labelled = np.arange(len(task.images))
    unlabelled = len(labelled) + np.random.default_rng(seed).permutation(len(task.pool))  # Folders group by class.
    store = FeatureStore("images", sources.__getitem__, len(sources), embedder, cache, keeps_thumbnails=True)
    shown = Request(POOLED, labelled)

    def read_support(needs: Needs) -> Support:
        own = store.read_support(labelled, task.numbers[-len(labelled) :], needs, seed)
        features = own.features
        if task.earlier is not None:
            features = _joined(needs.representation.of(task.earlier.support_features()), features)
        return Support(features, task.numbers, len(task.labels), own.views)

    if can_specialize(method):
        store.embed([shown, Request(method.needs.representation, labelled)])
        method = method.specialize(read_support(Needs(MOMENTS)))
    if task.earlier is not None and method.needs.representation != task.earlier.readouts[0]:
        raise InputError("With these images the method needs more than was kept of the earlier ones; fit to them all.")
    store.embed([shown, *requests_for(method.needs, seed, labelled, unlabelled)])

    padded_pool = pad(unlabelled, method.needs)
    pool = Queries(store.read(padded_pool.images, method.needs.representation), padded_pool.mask) if task.pool else None
    thumbnails, vectors = store.thumbnails(labelled), store.read(labelled, POOLED)
    if task.earlier is not None:
        vectors = _joined(task.earlier.gallery.vectors, vectors)
        thumbnails = thumbnails if task.earlier.is_private else _joined(task.earlier.gallery.thumbnails, thumbnails)
    support = _padded(read_support(method.needs), method.needs)
    return Embedded(method, support, pool, Gallery(thumbnails, vectors, task.numbers))


def _joined(earlier: Any, later: Any) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), earlier, later)


def _padded(support: Support, needs: Needs) -> Support:
    images, mask = pad(np.arange(len(support.labels)), needs)
    features, labels = jax.tree.map(lambda x: x[images], (support.features, support.labels))
    views = None if support.views is None else support.views[:, images]
    return Support(features, labels, support.num_classes, views, mask)
