"""Features for use elsewhere, as arrays or in a file. They are those that the evaluator reads."""

import functools
import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flax import nnx

from ifr_jax.backbones.loading import DEFAULT_BACKBONE, as_backbone
from ifr_jax.classifier.examples import at_most, queries
from ifr_jax.core.outputs import POOLED
from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.images import is_image_file
from ifr_jax.data.levels import Decoding
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.data.sources.feature_files import FEATURES, LABELS, NOTES, PATHS, Notes
from ifr_jax.data.sources.folders import NoClassesError
from ifr_jax.errors import InputError, check_choice
from ifr_jax.features.cache import FeatureCache, Request, with_any_cache
from ifr_jax.features.decoding import Source, decoding_for, measure_levels, source_in
from ifr_jax.features.embedder import STORED_TYPE, Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.progress import activity
from ifr_jax.storage import files
from ifr_jax.storage.arrays import NPZ, Pieces, read_arrays, write_npz
from ifr_jax.storage.files import Location

_ROWS_AT_ONCE = 2048

Result = TypeVar("Result")

_log = logging.getLogger(__name__)


class Embeddings(NamedTuple):
    """What `embed` returns, with a row for each image.

    Attributes:
        features: Pooled vectors [N, D], in float32.
        paths: Text [N]. An image that was given in memory is called by its place, as "number 3".
        labels: Text [N], or None if the images have none.
    """

    features: np.ndarray
    paths: np.ndarray
    labels: np.ndarray | None


class _Collection(NamedTuple):
    """Images by number, and the dataset that they are, if they have labels."""

    source: Callable[[int], Source]
    num_images: int
    dataset: Dataset | None = None

    def paths(self) -> np.ndarray:
        return np.array([self.source(image).name for image in range(self.num_images)])

    def labels(self) -> np.ndarray | None:
        if self.dataset is None:
            return None
        return np.repeat(list(self.dataset.class_sizes), list(self.dataset.class_sizes.values()))


def embed(
    images: Any,
    backbone: Location | nnx.Module = DEFAULT_BACKBONE,
    *,
    image_size: int | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    pooling: str | None = None,
    split: str = "test",
) -> Embeddings:
    """Returns the backbone's pooled vector for each image, with the images' paths and any labels.

    These are the vectors that `evaluate` gives to methods that pool, and the two share a cache.

    Args:
        images: A dataset as for `evaluate`, or a folder of images without labels. A folder with subfolders is read as a
            dataset. It may also be a sequence of paths, PIL images and arrays, in which a folder stands for its images
            at any depth.
        backbone: What `load_backbone` takes or returns, or a Flax NNX module of your own.
        image_size: As for `load_backbone`, if the backbone is given by name.
        preprocessing: As for `load_backbone`, if the backbone is given by name.
        pooling: As for `load_backbone`.
        split: "test", "valid" or "train", for a dataset that has splits.

    Returns:
        A named tuple of `features`, `paths` and `labels`.

    Raises:
        ValueError: For input that cannot be used, such as an image that cannot be read. No image is left out.

    Examples:
        >>> import ifr_jax
        >>> features, paths, labels = ifr_jax.embed("photos", "fast")
        >>> features.shape == (len(paths), 512)
        True
    """

    def gather(pieces: Pieces) -> np.ndarray:
        features = np.empty(pieces.shape, np.float32)
        for number, run in enumerate(pieces.runs):
            features[number * _ROWS_AT_ONCE :][: len(run)] = run
        return features

    collection = _collect(images, split)
    embedder = Embedder(as_backbone(backbone, image_size, preprocessing, pooling))
    return Embeddings(_with_features(collection, embedder, gather), collection.paths(), collection.labels())


def write_embeddings(
    output: Path, images: Any, backbone: str, image_size: int | None, pooling: str | None, split: str
) -> dict[str, tuple[int, ...]]:
    """Writes what `embed` returns, without holding all the features in memory. Returns the arrays' shapes."""

    def write(pieces: Pieces) -> tuple[int, ...]:
        _check_output(output)  # Again, since embedding may have taken hours.
        with files.explaining_failure(output), files.replacing(output.resolve()) as file:
            write_npz(file, {FEATURES: pieces, **names, NOTES: notes.as_array()})
        return pieces.shape

    _check_output(output)
    collection = _collect(images, split)
    embedder = Embedder(as_backbone(backbone, image_size, None, pooling))
    facts, size = embedder.backbone.facts, embedder.preprocessing.image_size
    settings = {"backbone": backbone, "image_size": size, "pooling": facts.pooling, "split": split}
    notes, names = Notes(settings, facts.saw_imagenet), {PATHS: collection.paths()}
    if collection.dataset is not None:
        notes, names[LABELS] = notes.with_structure_of(collection.dataset), np.asarray(collection.labels())
    shape = _with_features(collection, embedder, write)
    return {FEATURES: shape} | {name: array.shape for name, array in names.items()}


def _collect(images: Any, split: str) -> _Collection:
    check_choice("split", split, SPLIT_NAMES)
    if not isinstance(images, str | os.PathLike) or _is_one_image(locate(images)):
        return _without_labels(images)
    try:
        with activity(f"listing {images}"):
            dataset = open_dataset(locate(images), split, cache_folder())
    except NoClassesError as error:
        return _without_labels(error.folder)
    _log.info("%s: %s.", images, dataset.description)
    source = functools.partial(source_in, dataset, decoding=decoding_for(os.fspath(images), dataset))
    return _Collection(source, dataset.num_images, dataset)


def _is_one_image(location: str) -> bool:
    return is_image_file(location) and not files.is_folder(location)


def _without_labels(images: Any) -> _Collection:
    sources = at_most(queries(images), None, "unlabelled")
    if not sources:
        raise InputError("There are no images to embed; give some.")
    decoding = Decoding(measure_levels("images", sources.__getitem__, len(sources)))
    return _Collection(lambda image: sources[image].decoded_by(decoding), len(sources))


def _with_features(collection: _Collection, embedder: Embedder, use: Callable[[Pieces], Result]) -> Result:
    """Embeds every image, and hands over their vectors while the cache is open."""

    def work(cache: FeatureCache) -> Result:
        images = np.arange(collection.num_images)
        store = FeatureStore("images", collection.source, len(images), embedder, cache)
        store.embed([Request(POOLED, images)])
        runs = (store.read(images[start:][:_ROWS_AT_ONCE], POOLED) for start in images[::_ROWS_AT_ONCE])
        return use(Pieces((len(images), embedder.layout(POOLED).width), STORED_TYPE, runs))

    return with_any_cache(embedder.fingerprint, work)


def _check_output(output: Path) -> None:
    """Refuses a path that cannot be written, or at which there is something that `ifr embed` did not write."""
    if output.suffix.lower() != NPZ:
        raise InputError(f"The output {output} must end in {NPZ}.")
    with files.explaining_failure(output):
        if output.exists() and not _is_replaceable(output):
            raise InputError(f"{output} exists, and is not from `ifr embed`; choose another name, or remove it.")
        tempfile.TemporaryFile(dir=next(filter(Path.exists, output.resolve().parents))).close()


def _is_replaceable(path: Path) -> bool:
    """An empty file, as `mktemp` makes, is. One to which the user has added an array is not."""
    try:
        return path.is_file() and (not path.stat().st_size or _are_own(read_arrays(str(path), ()).names))
    except InputError:
        return False


def _are_own(names: list[str]) -> bool:
    return set(names) - {LABELS} == {FEATURES, PATHS, NOTES}
