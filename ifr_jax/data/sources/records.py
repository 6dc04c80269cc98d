"""Meta-Dataset's records, as its converter left them: `dataset_spec.json`, and `ID.tfrecords` for each class.

Give the folder of one dataset. Only the files of the split being read need to be there. The spec's `name`, and not the
folder's, says whether it is one of the benchmark's 13 datasets.

Under Meta-Dataset's protocols, an episode of Omniglot is drawn from one alphabet. An episode of ImageNet has the leaves
under one WordNet node with 5 to 392 of them, or a random 50 of those (5 under `1shot`). Flat protocols such as
`5way5shot` ignore both.

Images are drawn uniformly from the whole class, so Traffic Sign records that are still in the order of their video
frames need no new conversion. A JPEG's EXIF orientation is ignored, as the benchmark ignores it.

A class file that is missing, cut short or at odds with the spec is an error. Every record that is read is checked
against its checksum.
"""

import functools
import threading
from pathlib import Path

import numpy as np

from ifr_jax.data.dataset import Dataset, Numbering
from ifr_jax.data.metadata import without_orientation
from ifr_jax.data.sources import tfrecord
from ifr_jax.data.sources.indexes import cached_index
from ifr_jax.data.sources.spec import read_spec
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, as_path

SPEC = "dataset_spec.json"

_META_DATASETS = (
    *("ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd", "quickdraw", "fungi", "vgg_flower"),
    *("traffic_sign", "mscoco", "mnist", "cifar10", "cifar100"),
)
"""The benchmark's names for its datasets, in the order of its tables."""


def open_records(folder: Location, split: str, cache_dir: Path | None) -> Dataset:
    """Reads the spec and checks that the split's files are there. A file is indexed when it is first read."""
    spec = read_spec(as_path(folder) / SPEC, split)
    found = files.list_files(folder)
    classes = []
    for (label, size), name in zip(spec.class_sizes.items(), spec.class_files, strict=True):
        file = found.get(name, files.File(str(as_path(folder) / name), 0, ""))
        classes.append(_ClassFile(f"class {label} of dataset {spec.name}", file, size, cache_dir))
        if size and not file.size:
            raise classes[-1].error(
                f"the spec says {size:,} images, but it is {'empty' if name in found else 'missing'}"
            )
    numbering = Numbering(spec.class_sizes.values())

    def read(image: int) -> bytes:
        number, record = numbering(image)
        return classes[number].read(record)

    def locate(image: int) -> str:
        number, record = numbering(image)
        return f"{record} of {classes[number]}"

    def stamp(image: int) -> str | None:
        number, record = numbering(image)
        return classes[number].stamp and f"record {record} of {classes[number].stamp}"

    return Dataset(
        layout=f"the {split} classes of Meta-Dataset records",
        class_sizes=spec.class_sizes,
        read=read,
        locate=locate,
        stamp=stamp,
        groups=spec.groups,
        meta_dataset=spec.name if spec.name in _META_DATASETS else None,
        nodes=spec.nodes,
    )


class _ClassFile:
    def __init__(self, title: str, file: files.File, num_images: int, cache_dir: Path | None) -> None:
        self._title, self._file, self._num_images, self._cache_dir = title, file, num_images, cache_dir
        self._offsets: np.ndarray | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return f"{self._file.path}, {self._title}"

    @functools.cached_property
    def stamp(self) -> str | None:
        return files.stamp(self._file.path)

    def error(self, cause: str) -> InputError:
        return InputError(f"Cannot read {self} ({cause}); copy the file again, or convert the dataset again.")

    def read(self, record: int) -> bytes:
        try:
            start, stop = self._index()[record : record + 2].tolist()
            example = tfrecord.parse(tfrecord.read(self._file, start, stop - start))
            return without_orientation(tfrecord.only_bytes(example, "image"))
        except OSError as error:
            raise self.error(files.cause(error)) from error

    def _index(self) -> np.ndarray:
        with self._lock:
            if self._offsets is None:
                file = self._file
                (self._offsets,) = cached_index(self._cache_dir, "offsets", [file], lambda: [tfrecord.offsets(file)])
        if len(self._offsets) - 1 != self._num_images:
            raise self.error(f"the spec says {self._num_images:,} images, but it holds {len(self._offsets) - 1:,}")
        return self._offsets
