"""The training images of several datasets, numbered on from one to the next."""

import functools
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.data.dataset import Dataset, Numbering, spans
from ifr_jax.data.images import read_pixels
from ifr_jax.data.levels import Decoding
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import source_in

_KEPT_BYTES = 2**30
_CHANNELS = 3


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
        self.datasets, self._decodings, self._preprocessing = datasets, decodings, preprocessing
        self.spans = spans({name: dataset.num_images for name, dataset in datasets.items()})
        self._numbering = Numbering(map(len, self.spans.values()))
        self._ends = {name: np.cumsum(_output_sizes(dataset)) for name, dataset in datasets.items()}
        image_bytes = _CHANNELS * preprocessing.image_size**2 * np.dtype(preprocessing.compact_type).itemsize
        self.pixels = functools.lru_cache(_KEPT_BYTES // image_bytes)(self._pixels)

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
            return self._preprocessing.resize_compactly(source_in(dataset, image, self._decodings[which]).load())
        except InputError as error:
            raise InputError(f"{error} The run can be resumed only if it is replaced.") from error


def fingerprint(dataset: Dataset) -> str:
    """Hashes the classes' sizes and eight of the images, which must be readable."""
    hashed = hashlib.sha256(repr(_output_sizes(dataset)).encode())
    for image in range(0, dataset.num_images, 1 + dataset.num_images // 8):
        read_pixels(data := dataset.read(image), dataset.locate(image))
        hashed.update(data)
    return hashed.hexdigest()


def _output_sizes(dataset: Dataset) -> list[int]:
    """Returns the number of images for each output of a head. An empty class folder has an output too."""
    return [int(size) for size in dataset.folder_sizes or dataset.class_sizes.values()]
