"""The training images of several datasets, numbered on from one to the next, as pixels or as features."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor

import numpy as np

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.core.outputs import POOLED
from ifr_jax.data.dataset import Dataset, Numbering, spans
from ifr_jax.data.images import read_pixels
from ifr_jax.data.levels import Decoding
from ifr_jax.data.sources import open_dataset
from ifr_jax.data.sources.feature_files import is_feature_file, open_feature_file
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache, Request, with_any_cache
from ifr_jax.features.decoding import DatasetSources
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.runtime.compilation import cache_folder

_KEPT_BYTES = 2**30
_CHANNELS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureDataset(Dataset):
    """A dataset with vectors [N, C] or maps [N, H, W, C] for its images, in their order."""

    features: np.ndarray


def open_examples(location: str, split: str) -> Dataset:
    """Opens images, or a file of features."""
    if not is_feature_file(location):
        return open_dataset(location, split, cache_folder())
    file = open_feature_file(location)
    return FeatureDataset(**vars(file.dataset), features=file.features[file.rows])


def embedded(name: str, dataset: Dataset, decoding: Decoding, backbone: Backbone) -> np.ndarray:
    """Returns every image's pooled vector, through the cache."""
    source, embedder = DatasetSources(dataset, decoding), Embedder(backbone)

    def embed(cache: FeatureCache) -> np.ndarray:
        store, images = FeatureStore(name, source, dataset.num_images, embedder, cache), np.arange(dataset.num_images)
        store.embed([Request(POOLED, images)])
        return store.read(images, POOLED)

    return with_any_cache(embedder.fingerprint, embed)


class Corpus:
    """Datasets, by name, and how to read each, in the same order.

    Attributes:
        spans: The numbers of each dataset's images.
        pixels: From an image's number to its resized pixels, as bytes where those are exact. The most recently
            used are kept.
    """

    def __init__(
        self, datasets: Mapping[str, Dataset], decodings: Sequence[Decoding], preprocessing: Preprocessing
    ) -> None:
        self._number(datasets)
        self._decodings, self._preprocessing = decodings, preprocessing
        image_bytes = _CHANNELS * preprocessing.image_size**2 * np.dtype(preprocessing.compact_type).itemsize
        self.pixels = functools.lru_cache(_KEPT_BYTES // image_bytes)(self._pixels)

    def _number(self, datasets: Mapping[str, Dataset]) -> None:
        self.datasets = datasets
        self.spans = spans({name: dataset.num_images for name, dataset in datasets.items()})
        self._numbering = Numbering(map(len, self.spans.values()))
        self._ends = {name: np.cumsum(_output_sizes(dataset)) for name, dataset in datasets.items()}

    def read(self, images: np.ndarray, readers: Executor) -> np.ndarray:
        """Returns the array with each image's pixels in place of its number."""
        flat = np.stack(list(readers.map(self.pixels, images.ravel().tolist())))
        return flat.reshape(*images.shape, *flat.shape[1:])

    def num_classes(self, name: str) -> int:
        return len(self._ends[name])

    def only(self) -> str:
        """Returns the name of the one dataset, for an objective that takes no more."""
        if len(self.datasets) > 1:
            raise InputError(f"This objective trains on one dataset, not {len(self.datasets)}; give one.")
        return next(iter(self.datasets))

    def sample(self, name: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of distinct random images of a dataset, and their classes within it."""
        span = self.spans[name]
        if size > len(span):
            raise InputError(f"Dataset {name} has {len(span)} images, fewer than a batch of {size}; use smaller ones.")
        images = rng.choice(len(span), size, replace=False)
        return span.start + images, np.searchsorted(self._ends[name], images, "right").astype(np.int32)

    def _pixels(self, number: int) -> np.ndarray:
        which, image = self._numbering(number)
        dataset = list(self.datasets.values())[which]
        try:
            return self._preprocessing.resize_compactly(DatasetSources(dataset, self._decodings[which])(image).load())
        except InputError as error:
            raise InputError(f"{error} The run can be resumed only if it is replaced.") from error


class FeatureCorpus(Corpus):
    """Datasets whose images are read as features, which it holds in memory."""

    def __init__(self, datasets: Mapping[str, Dataset], features: Sequence[np.ndarray]) -> None:
        if len(shapes := {own.shape[1:] for own in features}) > 1:
            raise InputError(f"The datasets have features of shapes {sorted(shapes)}; embed them with one backbone.")
        self._number(datasets)
        self.features = np.concatenate(features)

    def read(self, images: np.ndarray, readers: Executor) -> np.ndarray:
        return self.features[images]


def fingerprint(dataset: Dataset) -> str:
    """Hashes the classes' sizes and eight of the images, which must be readable; or all the features."""
    hashed = hashlib.sha256(repr(_output_sizes(dataset)).encode())
    if isinstance(dataset, FeatureDataset):
        hashed.update(repr(dataset.features.shape).encode() + dataset.features.tobytes())
        return hashed.hexdigest()
    for image in range(0, dataset.num_images, 1 + dataset.num_images // 8):
        read_pixels(data := dataset.read(image), dataset.locate(image))
        hashed.update(data)
    return hashed.hexdigest()


def _output_sizes(dataset: Dataset) -> list[int]:
    """Returns the number of images for each output of a head. An empty class folder has an output too."""
    return [int(size) for size in dataset.folder_sizes or dataset.class_sizes.values()]
