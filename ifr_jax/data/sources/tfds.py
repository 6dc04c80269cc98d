"""Datasets that TensorFlow Datasets (TFDS) prepared, read without TensorFlow.

| Entry | Reads |
|---|---|
| `tfds:NAME`, `tfds:NAME/CONFIG` | The newest version in `$TFDS_DATA_DIR`, by default `~/tensorflow_datasets` |
| `tfds:NAME:3.0.1`, `tfds:NAME:3.*.*` | That version |
| `data/NAME/3.0.1` | That prepared folder |
| Any of these, then `@SPLIT` or `@SPLIT+SPLIT` | TFDS's own splits, without a preset |

Files may be `tfrecord`, `array_record` or `parquet`. The dataset needs an `Image` and a `ClassLabel` feature: those
named `image` and `label`, or the only ones of their kind. A class's images are put in order of their names, or else of
a hash of their bytes, so episodes do not depend on the format or the sharding.

With the `tensorflow` extra, a dataset that is not there yet is **downloaded and prepared on first use**. Images come
from the dataset's own address, and TFDS's bucket is never contacted. To prepare offline, and always for ImageNet, put
the original archives in `$TFDS_DATA_DIR/downloads/manual`. Prepare on one host before you start a run on several.

## Presets

These datasets get Meta-Dataset's classes and its treatment of the images.

| `tfds:` | Named | Treatment | What still differs from the records |
|---|---|---|---|
| `imagenet2012` | `ilsvrc_2012` | Sampled by the graph | It keeps the duplicates that the benchmark leaves out |
| `omniglot` | `omniglot` | Inverted; by alphabet | The order within a class |
| `caltech_birds2011` | `cu_birds` | | Classes are named by number alone |
| `dtd` | `dtd` | | Nothing known |
| `quickdraw_bitmap` | `quickdraw` | | The order within a class |
| `oxford_flowers102` | `vgg_flower` | | Nothing known |
| `coco/2017` | `mscoco` | One crop for each object | The order within a class |
| `mnist`, `cifar10`, `cifar100` | The same | Enlarged to 84 x 84 | The order within a class |

No preset has been compared image by image with the records, so results on one are not marked as the benchmark's. For
ImageNet, copy `ilsvrc_2012_dataset_spec.json` from [Meta-Dataset's
repository](https://github.com/google-research/meta-dataset) into the prepared folder. TFDS does not hold Aircraft,
Fungi or Traffic Sign.
"""

import array
import contextlib
import fnmatch
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from tqdm import tqdm

from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.sources import records
from ifr_jax.data.sources.presets import PRESETS, Classes, Preset, convert_image
from ifr_jax.errors import InputError, check_choice, first_line
from ifr_jax.storage import files
from ifr_jax.storage.cache_folder import SHARDS, own_folder
from ifr_jax.storage.files import AnyPath, Location, as_path, for_epath, is_remote

INFO, FEATURES = "dataset_info.json", "features.json"

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# TFDS's NAMESPACE:NAME is left out on purpose: resolving it would query an index in Google's bucket.
_NAME = re.compile(r"(?P<dataset>\w+)(/(?P<config>[\w.+-]+))?(:(?P<version>[0-9*]+\.[0-9*]+\.[0-9*]+))?")
_FILE_NAME_FEATURES = ("file_name", "image/filename", "id")
_DIGEST_SIZE = 8

_log = logging.getLogger(__name__)


class PreparedDataset:
    """The metadata in a prepared dataset's `folder`: its `name`, with any config's, and its `splits` by name.

    TFDS's builders are not used to read it, since they import TensorFlow for a folder in a bucket.
    """

    def __init__(self, folder: Location) -> None:
        import tensorflow_datasets as tfds

        self.folder = as_path(folder)
        with self.reading(self.folder / INFO):
            self._info = json.loads(files.read(self.folder / INFO))
            self.name = "/".join(filter(None, (self._info["name"], self._info.get("configName"))))
            self.splits = {split["name"]: split for split in self._info["splits"]}
        with self.reading(self.folder / FEATURES):
            features = tfds.features.FeatureConnector.from_json(json.loads(files.read(self.folder / FEATURES)))
            self._features = dict(features.items())

    def __str__(self) -> str:
        return f"TFDS dataset {self.name}:{self._info.get('version')}"

    def reading(self, path: Location) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a failure is explained as damage to this file of the dataset."""
        return records.explaining_damage(path, f"copy it again, or delete {self.folder} and prepare it anew")

    def feature(self, name: str, kind: str) -> str:
        """Returns this name if a feature of this kind has it, and else that of the only feature of the kind."""
        found = [key for key, feature in self._features.items() if type(feature).__name__ == kind]
        if name not in found and len(found) != 1:
            raise InputError(
                f"{self} has the features {', '.join(self._features)}; give a dataset with one {kind} feature, "
                f"or with one named {name}."
            )
        return name if name in found else found[0]

    def label_names(self, key: str) -> list[str]:
        """Returns the names of a class label, or its numbers if it has none."""
        name = key.replace("/", "." if key in self._features else "-") + ".labels.txt"  # Else it is a nested feature.
        with self.reading(self.folder / name):
            if files.is_file(self.folder / name):
                return [line.strip() for line in files.read(self.folder / name).decode().split("\n") if line.strip()]
            return [str(label) for label in range(self._features[key].num_classes)]

    def shards(self, split: str, cache_dir: Path | None) -> dict["_Shard", int]:
        """Returns a split's files, with the number of records that each should hold."""
        check_choice(f"split of {self}:", split, self.splits)
        file_format = self._info.get("fileFormat", "tfrecord")
        check_choice(f"file format of {self}:", file_format, _FORMATS)
        with self.reading(self.folder / INFO):
            found = files.list_files(self.folder)
            counts = [int(n) for n in self.splits[split].get("shardLengths", [])]
            template = self.splits[split].get("filepathTemplate", _TEMPLATE)
            fields = {"DATASET": self._info["name"], "SPLIT": split, "FILEFORMAT": file_format}
            fields["NUM_SHARDS"] = total = f"{len(counts):05}"
            names = [
                template.format(**fields, SHARD_INDEX=f"{index:05}", SHARD_X_OF_Y=f"{index:05}-of-{total}")
                for index in range(len(counts))
            ]
        if missing := [name for name in names if name not in found]:
            with self.reading(self.folder / missing[0]):
                raise OSError("it is missing")
        if not names:
            raise InputError(f"Split {split} of {self} is empty; choose from: {', '.join(self.splits)}.")
        return {_FORMATS[file_format](found[name], cache_dir): count for name, count in zip(names, counts, strict=True)}


def open_tfds(prepared: PreparedDataset, own_splits: Sequence[str], split: str, cache_dir: Path | None) -> Dataset:
    """Reads TFDS's own splits as they are, if any are named. Otherwise reads `split`, through a preset if it has one.

    TFDS shuffles the classes together, so the first call goes through every record to index them.
    """
    preset = None if own_splits else PRESETS.get(prepared.name)
    own_splits = own_splits or (preset.splits if preset else [_own_split(prepared, split)])
    image_key = prepared.feature("image", "Image")
    label_key = preset.label if preset else prepared.feature("label", "ClassLabel")
    names = prepared.label_names(label_key)
    classes = (
        _preset_classes(preset, prepared, names, split) if preset else Classes({n: i for i, n in enumerate(names)})
    )
    counts = {shard: count for name in own_splits for shard, count in prepared.shards(name, cache_dir).items()}
    shards, labels = list(counts), list(classes.labels.values())

    sizes, in_shard, first, second, part = records.cached_index(
        cache_dir,
        (image_key, label_key, labels),
        [shard.file for shard in shards],
        lambda: _index(prepared, counts, image_key, label_key, labels),
    )
    class_sizes = {name: size for name, size in zip(classes.labels, sizes.tolist(), strict=True) if size or preset}
    if not sizes.any():
        raise InputError(
            f"{prepared} has no labelled images in {'+'.join(own_splits)}; end its name with @ and another of its "
            f"splits: {', '.join(prepared.splits)}."
        )

    def locate(image: int) -> str:
        return f"at {first[image]}:{second[image]} of {shards[in_shard[image]].file.path}"

    def read(image: int) -> bytes:
        shard = shards[in_shard[image]]
        with prepared.reading(shard.file.path):
            example = records.parse_example(shard.read(int(first[image]), int(second[image])))
            data = records.only_bytes(example, image_key)
        # TFDS's own decoder is never used: without TensorFlow it returns a 1-bit image as 0 and 1, not 0 and 255.
        return convert_image(data, locate(image), preset.change, example, int(part[image])) if preset else data

    def stamp(image: int) -> str | None:
        shard, treatment = shards[in_shard[image]], preset and f"{prepared.name} by Pillow {PIL.__version__}"
        place = f"{first[image]}:{second[image]}:{part[image]}"
        return shard.stamp and f"{image_key} at {place} of {shard.stamp}, {treatment}"

    treated = f", with Meta-Dataset's {split} classes and treatment" if preset else ""
    layout = f"{'+'.join(own_splits)} of {prepared}{treated}"
    return Dataset(layout, class_sizes, read, locate, classes.groups, nodes=classes.nodes, stamp=stamp)


def find_prepared(name: str) -> AnyPath:
    """Returns the folder of `DATASET[/CONFIG][:VERSION]` in `$TFDS_DATA_DIR`, and prepares it if it is not there."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"tfds:{name} is not a dataset's name; write tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0.")
    root = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    try:
        folder = _newest(as_path(root) / match["dataset"], match["config"], match["version"] or "*")
    except OSError as error:
        raise InputError(f"Cannot look in {root} ({files.cause(error)}); check TFDS_DATA_DIR.") from error
    return folder or _prepare(match, as_path(root))


def _newest(folder: AnyPath, config: str | None, pattern: str) -> AnyPath | None:
    """Returns the folder of the newest prepared version that matches the pattern, if there is one."""
    if config is None and files.is_file(defaults := folder / ".config" / "metadata.json"):
        with contextlib.suppress(ValueError, KeyError):
            config = json.loads(files.read(defaults))["default_config_name"]
    folder = folder / config if config else folder
    try:
        names = fnmatch.filter(files.list_names(folder), pattern)
    except FileNotFoundError:
        return None
    versions = [name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name) and files.is_file(folder / name / INFO)]
    return folder / max(versions, key=lambda name: [*map(int, name.split("."))]) if versions else None


def _prepare(name: re.Match[str], root: AnyPath) -> AnyPath:
    """Downloads and prepares a dataset, given its match of `_NAME`, and returns its folder."""
    if find_spec("tensorflow") is None:
        raise InputError(
            f"tfds:{name[0]} is not prepared in {root}; set TFDS_DATA_DIR to a folder where it is, or run "
            "`pip install 'ifr_jax[tensorflow]'`, with which it is downloaded and prepared."
        )
    import tensorflow as tf
    import tensorflow_datasets as tfds

    with contextlib.suppress(RuntimeError):  # Raised if the caller already runs TensorFlow on them.
        tf.config.set_visible_devices([], "GPU")
    # For a name that it does not know, `builder_cls` would list the community's datasets from Google's bucket.
    if name["dataset"] not in tfds.list_builders(with_community_datasets=False):
        raise InputError(
            f"tfds:{name[0]} is neither in {root} nor in TFDS's catalogue; check its name, and TFDS_DATA_DIR."
        )
    _log.info("Preparing tfds:%s in %s, once.", name[0], root)
    options = {key: name[key] for key in ("config", "version") if name[key]}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder = tfds.builder_cls(name["dataset"])(data_dir=for_epath(root), file_format="tfrecord", **options)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # Each builder fails in ways of its own: the network, a checksum, a missing package.
        raise InputError(
            f"Cannot prepare tfds:{name[0]} ({first_line(error)}); check its name or, if it cannot be downloaded, "
            f"put its archives in {root}/downloads/manual."
        ) from error
    return as_path(builder.data_dir)


def _own_split(prepared: PreparedDataset, split: str) -> str:
    """Returns TFDS's name for the split `train`, `valid` or `test`."""
    for name in prepared.splits:
        if name.lower() in SPLIT_NAMES[split]:
            return name
    raise InputError(
        f"{prepared} has no {split} split; end its name with @ and one of its splits: {', '.join(prepared.splits)}."
    )


def _preset_classes(preset: Preset, prepared: PreparedDataset, names: Sequence[str], split: str) -> Classes:
    try:
        if len(names) != preset.num_labels:
            raise ValueError
        classes = preset.choose(names, split, prepared.folder)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{prepared} has {len(names)} labels that are not the {preset.num_labels} of the stock dataset, so "
            f"Meta-Dataset's split does not fit; end its name with @{preset.splits[-1]} to read it as it is."
        ) from error
    if not classes.labels:
        raise InputError(f"Meta-Dataset's {preset.name} has no {split} classes; choose another split or dataset.")
    return classes


def _index(
    prepared: PreparedDataset, counts: Mapping["_Shard", int], image_key: str, label_key: str, labels: Sequence[int]
) -> list[np.ndarray]:
    """Returns the class sizes; then for each image its shard, the two parts of its address, and its object number.

    A class's images are in order of file name if records have one, and else of a hash of their bytes.
    """
    numbers = {label: number for number, label in enumerate(labels)}
    pieces = []
    with tqdm(
        desc=f"{prepared.name}: indexing", total=sum(counts.values()), unit="record", delay=5, leave=False
    ) as bar:
        for shard_number, (shard, expected) in enumerate(counts.items()):
            keys, rows, count = [], array.array("q"), 0
            with prepared.reading(shard.file.path):
                for first, second, payload in shard.scan():
                    example = records.parse_example(payload)
                    count += 1
                    for part, label in enumerate(example[label_key].int64_list.value):
                        if label in numbers:
                            keys.append(_sort_key(example, image_key))
                            rows.extend((numbers[label], shard_number, first, second, part))
                if count != expected:
                    raise OSError(f"dataset_info.json says {expected:,} records, but it holds {count:,}")
            pieces.append([np.array(keys, bytes), *map(records.compact, np.asarray(rows).reshape(-1, 5).T)])
            bar.update(count)
    sort_keys, classes, *columns = map(np.concatenate, zip(*pieces, strict=True))
    pieces.clear()
    order = np.lexsort((sort_keys, classes))
    return [np.bincount(classes, minlength=len(labels)), *(column[order] for column in columns)]


def _sort_key(example: records.Example, image_key: str) -> bytes:
    digest = hashlib.sha256(records.only_bytes(example, image_key)).digest()[:_DIGEST_SIZE]
    for feature in _FILE_NAME_FEATURES:
        if feature in example and (names := example[feature].bytes_list.value):
            return names[0] + b"\0" + digest
    return digest


class _Shard:
    """One of a dataset's files. This class reads a TFRecord, and its subclasses the other formats.

    A record's address is two numbers: its start and size here, its row in an ArrayRecord, its group and row in Parquet.
    """

    def __init__(self, file: files.File, cache_dir: Path | None) -> None:
        self.file, self._cache_dir, self._lock = file, cache_dir, threading.Lock()

    @functools.cached_property
    def stamp(self) -> str | None:
        return files.stamp(self.file.path)

    def scan(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields each record's address and payload."""
        return records.scan_records(self.file)

    def read(self, first: int, second: int, /) -> bytes:
        return records.read_record(self.file, first, second)

    def _local_path(self) -> str:
        """Returns the file's path, or for a file in a bucket that of a copy, which is fetched on first use."""
        if not is_remote(self.file.path):
            return self.file.path
        if self._cache_dir is None:
            raise InputError(f"{self.file.path} must be copied to a local disk to be read; set cache_dir.")
        copy = own_folder(self._cache_dir / SHARDS) / records.cache_key(self.file)
        with self._lock:
            if not (copy.exists() and copy.stat().st_size == self.file.size):
                with files.stream(self.file.path) as remote, files.replacing(copy) as local:
                    shutil.copyfileobj(remote, local)
        return str(copy)


class _ArrayRecord(_Shard):
    def scan(self) -> Iterator[tuple[int, int, bytes]]:
        with self._reader("") as reader:
            for row in range(reader.num_records()):
                yield row, 0, reader.read()

    def read(self, row: int, _: int, /) -> bytes:
        with self._reader("readahead_buffer_size:0,max_parallelism:0,index_storage_option:offloaded") as reader:
            return reader.read([row])[0]

    def _reader(self, options: str) -> Any:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError as error:  # TFDS brings it only on Linux.
            raise InputError(f"Reading {self.file.path} needs a package: run `pip install array-record`.") from error

        return contextlib.closing(ArrayRecordReader(self._local_path(), options))


class _Parquet(_Shard):
    def scan(self) -> Iterator[tuple[int, int, bytes]]:
        with self._reader() as reader:
            for group in range(reader.num_row_groups):
                for row, payload in enumerate(reader.read_row_group(group, use_threads=False)["data"].to_pylist()):
                    yield group, row, payload

    def read(self, group: int, row: int, /) -> bytes:
        with self._reader() as reader:
            return reader.read_row_group(group, use_threads=False)["data"][row].as_py()

    def _reader(self) -> Any:
        from pyarrow.parquet import ParquetFile

        return ParquetFile(self._local_path())


_FORMATS = {"array_record": _ArrayRecord, "parquet": _Parquet, "tfrecord": _Shard}
