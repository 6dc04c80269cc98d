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

import array
import contextlib
import functools
import hashlib
import itertools
import json
import logging
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ifr_jax.data.dataset import Dataset, Numbering, spans
from ifr_jax.data.metadata import without_orientation
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage import files
from ifr_jax.storage.cache_folder import INDEXES, own_folder
from ifr_jax.storage.files import Location, as_path

SPEC = "dataset_spec.json"
_META_DATASETS = (
    *("ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd", "quickdraw", "fungi", "vgg_flower"),
    *("traffic_sign", "mscoco", "mnist", "cifar10", "cifar100"),
)
"""The benchmark's names for its datasets, in the order of its tables."""
_SPLITS = ("TRAIN", "VALID", "TEST")
_REMEDY = "copy the file again, or convert the dataset again"
_INDEX_VERSION = 1

# A TFRecord is its payload's length (8 bytes), a checksum of that (4), the payload, and a checksum of that (4).
_HEADER = struct.Struct("<8sI")
_CHECKSUM_SIZE = 4
_CHECKSUM_MASK = 0xA282EAD8
_FRAME_SIZE = _HEADER.size + _CHECKSUM_SIZE

Example = Mapping[str, Any]
"""Features by name. Each has a `bytes_list`, a `float_list` and an `int64_list`, which hold `value`s."""

_log = logging.getLogger(__name__)


class Spec(NamedTuple):
    """One split of a specification. Classes are in the order of their ids; see `Dataset` for the rest."""

    name: str
    class_sizes: Mapping[str, int]
    class_files: Sequence[str]
    groups: Mapping[str, range]
    nodes: Mapping[str, Sequence[int]]


def open_records(folder: Location, split: str, cache_dir: Path | None) -> Dataset:
    """Reads the spec and checks that the split's files are there. A file is indexed when it is first read."""
    spec = read_spec(as_path(folder) / SPEC, split)
    found, sizes = files.list_files(folder), list(spec.class_sizes.values())
    paths = [str(as_path(folder) / name) for name in spec.class_files]
    titles = [
        f"{path}, class {label} of dataset {spec.name}" for path, label in zip(paths, spec.class_sizes, strict=True)
    ]
    for name, size, title in zip(spec.class_files, sizes, titles, strict=True):
        if size and not (name in found and found[name].size):
            cause = f"the spec says {size:,} images, but it is {'empty' if name in found else 'missing'}"
            raise InputError(f"Cannot read {title} ({cause}); {_REMEDY}.")
    numbering, locks = Numbering(sizes), [threading.Lock() for _ in sizes]
    file_stamp = functools.cache(files.stamp)

    @functools.cache
    def record_offsets(file: files.File) -> np.ndarray:
        return cached_index(cache_dir, "offsets", [file], lambda: [offsets(file)])[0]

    def read(image: int) -> bytes:
        number, record = numbering(image)
        file = found[spec.class_files[number]]
        with explaining_damage(titles[number], _REMEDY):
            with locks[number]:  # Or each thread would index the file.
                starts = record_offsets(file)
            if len(starts) - 1 != sizes[number]:
                raise OSError(f"the spec says {sizes[number]:,} images, but it holds {len(starts) - 1:,}")
            start, stop = starts[record : record + 2].tolist()
            return without_orientation(only_bytes(parse_example(read_record(file, start, stop - start)), "image"))

    def locate(image: int) -> str:
        number, record = numbering(image)
        return f"{record} of {titles[number]}"

    def stamp(image: int) -> str | None:
        number, record = numbering(image)
        return (own := file_stamp(paths[number])) and f"record {record} of {own}"

    layout = f"the {split} classes of Meta-Dataset records"
    benchmark_name = spec.name if spec.name in _META_DATASETS else None
    fields = layout, spec.class_sizes, read, locate, spec.groups, benchmark_name, spec.nodes, stamp
    return Dataset(*fields, class_stamp=lambda number: file_stamp(paths[number]))


def read_spec(path: Location, split: str) -> Spec:
    """Reads the split `train`, `valid` or `test` of a `dataset_spec.json`."""
    with explaining_damage(path, "check that it is readable, and as Meta-Dataset wrote it"):
        spec = _parse_spec(json.loads(files.read(path)), split.upper())
    if not spec.class_sizes:
        raise InputError(f"Dataset {spec.name} has no {split} classes in {path}; choose another split or dataset.")
    return spec


def _parse_spec(spec: dict[str, Any], split: str) -> Spec:
    """Reads a spec of any of the three kinds: flat, with alphabets, or with ImageNet's graph."""
    kind, names, counts = spec["__class__"], spec["class_names"], spec["images_per_class"]
    ids: Sequence[int]
    groups: Mapping[str, range] = {}
    nodes: Mapping[str, Sequence[int]] = {}
    if kind == "DatasetSpecification":
        ids = _ids_of(split, spec["classes_per_split"])
    elif kind == "BiLevelDatasetSpecification":
        ids, groups = _parse_alphabets(spec, split)
    elif kind == "HierarchicalDatasetSpecification":
        leaves, nodes = _parse_graph(spec["split_subgraphs"][split])
        id_of = {name: int(class_id) for class_id, name in names.items()}
        ids, counts = [id_of[leaf] for leaf in leaves], {str(id_of[leaf]): counts[split][leaf] for leaf in leaves}
    else:
        raise ValueError(f"its __class__, {kind!r}, is none of the three known")

    if spec["file_pattern"].count("{}") != 1:
        raise ValueError("its file_pattern does not give one file for each class")
    if not all(isinstance(counts[str(i)], int) and counts[str(i)] >= 0 for i in ids):
        raise ValueError("its images_per_class does not give one count for each class")
    labels = [names[str(i)] for i in ids]
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({i})" for label, i in zip(labels, ids, strict=True)]
    sizes = {label: counts[str(i)] for label, i in zip(labels, ids, strict=True)}
    return Spec(str(spec["name"]), sizes, [spec["file_pattern"].replace("{}", str(i)) for i in ids], groups, nodes)


def _ids_of(split: str, counts: Mapping[str, int]) -> range:
    """Returns a split's ids, given how many each split has. They run through training, validation and then test."""
    return spans({name: counts[name] for name in _SPLITS})[split]


def _parse_alphabets(spec: dict[str, Any], split: str) -> tuple[range, dict[str, range]]:
    """Returns the split's class ids, and the class numbers of each of its alphabets."""
    alphabets, sizes = _ids_of(split, spec["superclasses_per_split"]), spec["classes_per_superclass"]
    starts = [0, *itertools.accumulate(sizes[str(alphabet)] for alphabet in range(alphabets.stop))]
    groups = spans({spec["superclass_names"][str(alphabet)]: sizes[str(alphabet)] for alphabet in alphabets})
    return range(starts[alphabets.start], starts[alphabets.stop]), groups


def _parse_graph(nodes: list[dict[str, Any]]) -> tuple[list[str], dict[str, list[int]]]:
    """Returns the leaves, and the positions among them of those under each inner node, in order of WordNet id."""
    children = dict(sorted((node["wn_id"], node["children_ids"]) for node in nodes))
    leaves = [node for node in children if not children[node]]

    @functools.cache
    def under(node: str) -> frozenset[int]:  # A set, since a leaf may be reached by several paths.
        return frozenset().union(*map(under, children[node])) if children[node] else frozenset([leaves.index(node)])

    return leaves, {node: sorted(under(node)) for node in children if children[node]}


def offsets(file: files.File) -> np.ndarray:
    """Returns where each record of a TFRecord file starts, and then where the last ends. No payload is read."""
    found = array.array("q", [0])
    with files.stream(file.path) as stream:
        while found[-1] < file.size:
            stream.seek(found[-1])
            found.append(found[-1] + _record_size(stream, found[-1], file.size))
    return np.asarray(found)


def scan_records(file: files.File) -> Iterator[tuple[int, int, bytes]]:
    """Yields each record's start, size and payload. Damage raises an `OSError`."""
    start = 0
    with files.stream(file.path) as stream:
        while start < file.size:
            size = _record_size(stream, start, file.size)
            yield start, size, _verify_payload(stream.read(size - _HEADER.size), start)
            start += size


def read_record(file: files.File, start: int, size: int) -> bytes:
    """Returns the payload of one record. Damage raises an `OSError`."""
    return _verify_payload(files.read(file.path, start, size)[_HEADER.size :], start)


def parse_example(payload: bytes) -> Example:
    """Returns the features of a serialised `tf.train.Example`."""
    from tensorflow_datasets.proto import tf_example_generated_pb2

    try:
        return tf_example_generated_pb2.Example.FromString(payload).features.feature
    except Exception as error:  # Each of protobuf's backends has its own.
        raise OSError("a record is not a tf.train.Example") from error


def only_bytes(example: Example, name: str) -> bytes:
    """Returns a feature that is one byte string."""
    values = example[name].bytes_list.value
    if len(values) != 1:
        raise OSError(f"a record has no feature {name!r} that is one byte string")
    return values[0]


def _record_size(stream: IO[bytes], start: int, file_size: int) -> int:
    """Reads the header of the record at `start`, where the stream stands, and returns the whole record's size."""
    header = stream.read(_HEADER.size)
    if len(header) == _HEADER.size:
        length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(length):
            raise OSError(f"no uncompressed TFRecord starts at byte {start:,}")
        size = int.from_bytes(length, "little") + _FRAME_SIZE
        if start + size <= file_size:
            return size
    raise OSError(f"it is cut short, inside the record at byte {start:,}")


def _verify_payload(body: bytes, start: int) -> bytes:
    payload = body[:-_CHECKSUM_SIZE]
    if int.from_bytes(body[-_CHECKSUM_SIZE:], "little") != _checksum(payload):
        raise OSError(f"the record at byte {start:,} fails its checksum")
    return payload


def _checksum(data: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF


def cached_index(
    cache_dir: Path | None, purpose: object, sources: Sequence[files.File], build: Callable[[], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Returns the integer arrays that `build` computes from these files, from the cache folder if they are there.

    They are built again if a file has changed or the stored copy is damaged. `purpose` tells apart different indexes
    of the same files.
    """
    path = cache_dir and cache_dir / INDEXES / f"{cache_key(purpose, [source.path for source in sources])}.npz"
    if path:
        # An archive checks its members' checksums, and a damaged one raises whatever its reader trips on.
        with contextlib.suppress(Exception), open(path, "rb") as file:
            stamp, *arrays = np.load(file).values()
            if stamp == cache_key(sources):
                return arrays
    arrays = [compact(array) for array in build()]
    if path:
        try:
            own_folder(path.parent)
            with files.replacing(path) as file:
                np.savez(file, cache_key(sources), *arrays)
        except OSError as error:
            _log.warning("Cannot keep an index in %s (%s); it will be built again.", path.parent, files.cause(error))
    return arrays


def compact(array: np.ndarray) -> np.ndarray:
    """Casts non-negative integers to the smallest type that holds them."""
    return array.astype(np.min_scalar_type(array.max(initial=0)))


def cache_key(*identity: object) -> str:
    """Returns a file name for whatever these values identify."""
    return hashlib.sha256(ascii((_INDEX_VERSION, identity)).encode()).hexdigest()[:32]


@contextlib.contextmanager
def explaining_damage(what: object, remedy: str) -> Iterator[None]:
    """Turns whatever a missing, damaged or malformed file raises into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {what} ({files.cause(error)}); {remedy}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, ImportError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot read {what} ({cause}); {remedy}.") from error
