"""`ifr_jax.embed` and `ifr embed`: the pooled features that the evaluator reads, as arrays or in a file."""

import dataclasses
import itertools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flax import nnx

from ifr_jax.backbones.joint import shareable_name
from ifr_jax.backbones.loading import DEFAULT_BACKBONE, as_backbone
from ifr_jax.classifier.inputs import at_most, queries
from ifr_jax.core.outputs import POOLED
from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.images import is_image_file
from ifr_jax.data.levels import Decoding
from ifr_jax.data.sources import locate, open_dataset, source_folder
from ifr_jax.data.sources.feature_files import FEATURES, LABELS, NOTES, PATHS, Notes
from ifr_jax.data.sources.folders import NoClassesError
from ifr_jax.errors import InputError, check_choice
from ifr_jax.features.cache import FeatureCache, Request, with_any_cache
from ifr_jax.features.decoding import DatasetSources, Source, decoding_for, measure_levels
from ifr_jax.features.embedder import STORED_TYPE, Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.legacy.outputs import is_features_file
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.progress import activity
from ifr_jax.storage import files
from ifr_jax.storage.arrays import NPZ, read_arrays
from ifr_jax.storage.files import Location
from ifr_jax.storage.outputs import Writer
from ifr_jax.storage.privacy import relative_to_source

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
    """Images by number, with their paths. If they have labels, these and their dataset too."""

    source: Callable[[int], Source]
    paths: np.ndarray
    labels: np.ndarray | None = None
    dataset: Dataset | None = None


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
    collection = _collect(images, split)
    embedder = Embedder(as_backbone(backbone, image_size, preprocessing, pooling))
    row = np.dtype((np.float32, (embedder.layout(POOLED).width,)))
    features = _with_vectors(collection, embedder, lambda vectors: np.fromiter(vectors, row, len(collection.paths)))
    return Embeddings(features, collection.paths, collection.labels)


def write_embeddings(
    output: Path,
    images: Any,
    backbone: str,
    image_size: int | None,
    preprocessing: Mapping[str, Any],
    pooling: str | None,
    split: str,
    overwrite: bool,
) -> dict[str, tuple[int, ...]]:
    """Writes what `embed` returns, with paths from the source's folder. Returns the arrays' shapes.

    The features are never all in memory.
    """

    def write(vectors: Iterator[np.ndarray]) -> tuple[int, ...]:
        with (
            writer.open(output) as file,
            tempfile.TemporaryFile(dir=output.resolve().parent) as scratch,
        ):
            scratch.writelines(vector.tobytes() for vector in vectors)
            scratch.flush()
            features = np.memmap(scratch, STORED_TYPE, "r").reshape(len(collection.paths), -1)
            np.savez(file, **{FEATURES: features, **names, NOTES: notes.as_array()})  # type: ignore[arg-type]
        return features.shape

    writer = dataclasses.replace(Writer.of_single_files(overwrite), is_ours=_is_replaceable)
    _check_output(output, writer)
    collection = _collect(images, split)
    embedder = Embedder(as_backbone(backbone, image_size, preprocessing, pooling))
    facts, size = embedder.backbone.facts, embedder.preprocessing.image_size
    settings = {"backbone": shareable_name(backbone), "image_size": size, "pooling": facts.pooling, "split": split}
    settings |= {"preprocessing": dict(preprocessing)} if preprocessing else {}
    notes = Notes(settings | {"weights_sha256": embedder.weights_hash}, facts.saw_imagenet)
    folder = source_folder(locate(images if isinstance(images, str) else images[0]))
    paths = collection.paths.tolist() if collection.dataset else [str(files.as_path(path)) for path in collection.paths]
    names = {PATHS: np.array([relative_to_source(path, folder) for path in paths])}
    if collection.dataset is not None:
        notes, names[LABELS] = notes.with_structure_of(collection.dataset), np.asarray(collection.labels)
    shape = _with_vectors(collection, embedder, write)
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
    source = DatasetSources(dataset, decoding_for(os.fspath(images), dataset))
    paths = np.array([dataset.locate(image) for image in range(dataset.num_images)])
    return _Collection(source, paths, np.repeat(list(dataset.class_sizes), list(dataset.class_sizes.values())), dataset)


def _is_one_image(location: str) -> bool:
    return is_image_file(location) and not files.is_folder(location)


def _without_labels(images: Any) -> _Collection:
    sources = at_most(queries(images), None, "unlabelled")
    if not sources:
        raise InputError("There are no images to embed; give some.")
    decoding = Decoding(measure_levels("images", sources.__getitem__, len(sources)))
    return _Collection(lambda image: sources[image].decoded_by(decoding), np.array([one.name for one in sources]))


def _with_vectors(collection: _Collection, embedder: Embedder, use: Callable[[Iterator[np.ndarray]], Result]) -> Result:
    """Embeds every image, and calls `use` with their vectors in order, which are read from the cache as it goes."""

    def work(cache: FeatureCache) -> Result:
        images = np.arange(len(collection.paths))
        store = FeatureStore("images", collection.source, len(images), embedder, cache)
        store.embed([Request(POOLED, images)])
        blocks = (store.read(images[start:][:_ROWS_AT_ONCE], POOLED) for start in images[::_ROWS_AT_ONCE])
        return use(itertools.chain.from_iterable(blocks))

    return with_any_cache(embedder.fingerprint, work)


def _check_output(output: Path, writer: Writer) -> None:
    """Refuses a path that cannot be written, or at which there is something that `ifr embed` did not write."""
    if output.suffix.lower() != NPZ:
        raise InputError(f"The output {output} must end in {NPZ}.")
    writer.check(output)
    with files.explaining_failure(output):
        tempfile.TemporaryFile(dir=next(filter(Path.exists, output.resolve().parents))).close()


def _is_replaceable(path: Location) -> bool:
    """Tells whether a file that has no receipt is empty, as `mktemp` makes one, or is from before receipts."""
    try:
        if not os.path.getsize(path):
            return True
        names, arrays = read_arrays(str(path), (NOTES,))
    except InputError:
        return False
    return set(names) - {LABELS} == {FEATURES, PATHS, NOTES} and is_features_file(arrays[NOTES])
