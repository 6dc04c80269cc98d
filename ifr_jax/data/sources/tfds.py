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
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import PIL
from tqdm import tqdm

from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.sources import tfrecord
from ifr_jax.data.sources.indexes import cached_index, compact
from ifr_jax.data.sources.prepared import PreparedDataset
from ifr_jax.data.sources.presets import PRESETS, Classes, Preset
from ifr_jax.data.sources.shards import Shard
from ifr_jax.data.sources.treatments import convert_image
from ifr_jax.errors import InputError
from ifr_jax.storage import files

_DIGEST_SIZE = 8
_FILE_NAME_FEATURES = ("file_name", "image/filename", "id")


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

    sizes, in_shard, first, second, part = cached_index(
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
        with _explain_failure(prepared, shard):
            example = tfrecord.parse(shard.read(int(first[image]), int(second[image])))
            data = tfrecord.only_bytes(example, image_key)
        # TFDS's own decoder is never used: without TensorFlow it returns a 1-bit image as 0 and 1, not 0 and 255.
        return convert_image(data, locate(image), preset.change, example, int(part[image])) if preset else data

    def stamp(image: int) -> str | None:
        shard, treatment = shards[in_shard[image]], preset and f"{prepared.name} by Pillow {PIL.__version__}"
        place = f"{first[image]}:{second[image]}:{part[image]}"
        return shard.stamp and f"{image_key} at {place} of {shard.stamp}, {treatment}"

    treated = f", with Meta-Dataset's {split} classes and treatment" if preset else ""
    layout = f"{'+'.join(own_splits)} of {prepared}{treated}"
    return Dataset(layout, class_sizes, read, locate, classes.groups, nodes=classes.nodes, stamp=stamp)


def _own_split(prepared: PreparedDataset, split: str) -> str:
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
    prepared: PreparedDataset, counts: Mapping[Shard, int], image_key: str, label_key: str, labels: Sequence[int]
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
            with _explain_failure(prepared, shard):
                for first, second, payload in shard.scan():
                    example = tfrecord.parse(payload)
                    count += 1
                    for part, label in enumerate(example[label_key].int64_list.value):
                        if label in numbers:
                            keys.append(_sort_key(example, image_key))
                            rows.extend((numbers[label], shard_number, first, second, part))
                if count != expected:
                    raise OSError(f"dataset_info.json says {expected:,} records, but it holds {count:,}")
            pieces.append([np.array(keys, bytes), *map(compact, np.asarray(rows).reshape(-1, 5).T)])
            bar.update(count)
    sort_keys, classes, *columns = map(np.concatenate, zip(*pieces, strict=True))
    pieces.clear()
    order = np.lexsort((sort_keys, classes))
    return [np.bincount(classes, minlength=len(labels)), *(column[order] for column in columns)]


def _sort_key(example: tfrecord.Example, image_key: str) -> bytes:
    digest = hashlib.sha256(tfrecord.only_bytes(example, image_key)).digest()[:_DIGEST_SIZE]
    for feature in _FILE_NAME_FEATURES:
        if feature in example and (names := example[feature].bytes_list.value):
            return names[0] + b"\0" + digest
    return digest


@contextlib.contextmanager
def _explain_failure(prepared: PreparedDataset, shard: Shard) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise prepared.error(shard.file.path, files.cause(error)) from error
