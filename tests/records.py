"""Writers of small datasets in Meta-Dataset's format and in TFDS's, and a bucket to put them in."""

import collections
import io
import json
import os
import struct
from unittest import mock

import fsspec
import google_crc32c
import numpy as np
from PIL import Image

from tests.samples import encoded


def write_records(folder, test, *, valid=None, train=None, name="toy", kind="flat", graph=None):
    """Writes a Meta-Dataset records folder, and returns it.

    Args:
        folder: Made if it is not there.
        test, valid, train: For each class, by name, its encoded images or how many to make up.
        name: The spec's, such as "dtd".
        kind: "flat"; "alphabets", with classes named ALPHABET-CHARACTER; or "graph", as for ImageNet.
        graph: The children of each inner node of the test split. By default, one root is above all of a split.
    """
    splits = {"TRAIN": train or {}, "VALID": valid or {}, "TEST": test}
    if kind == "graph":
        splits = {split: dict(sorted(classes.items())) for split, classes in splits.items()}
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {}
    for class_id, (label, images) in enumerate(item for classes in splits.values() for item in classes.items()):
        images = made_up_images(images, class_id) if isinstance(images, int) else images
        (folder / f"{class_id}.tfrecords").write_bytes(b"".join(framed(example(i, class_id)) for i in images))
        sizes[label] = len(images)

    spec = {"name": name, "path": "/elsewhere", "file_pattern": "{}.tfrecords", "class_names": dict(enumerate(sizes))}
    spec["images_per_class"] = dict(enumerate(sizes.values()))
    if kind == "flat":
        spec["__class__"] = "DatasetSpecification"
        spec["classes_per_split"] = {split: len(classes) for split, classes in splits.items()}
    elif kind == "alphabets":
        alphabets = collections.Counter(label.rpartition("-")[0] for label in sizes)
        spec["__class__"] = "BiLevelDatasetSpecification"
        spec["superclasses_per_split"] = {s: len({c.rpartition("-")[0] for c in own}) for s, own in splits.items()}
        spec["superclass_names"] = dict(enumerate(alphabets))
        spec["classes_per_superclass"] = dict(enumerate(alphabets.values()))
    else:
        spec["__class__"], spec["split_subgraphs"], spec["images_per_class"] = (
            "HierarchicalDatasetSpecification",
            {},
            {},
        )
        for split, classes in splits.items():
            inner = graph if graph and split == "TEST" else {f"root of {split}": list(classes)} if classes else {}
            spec["split_subgraphs"][split] = [
                {"wn_id": n, "words": n, "children_ids": below, "parents_ids": [p for p in inner if n in inner[p]]}
                for n, below in (inner | {leaf: [] for leaf in classes}).items()
            ]
            spec["images_per_class"][split] = dict.fromkeys(inner, 0) | {leaf: sizes[leaf] for leaf in classes}
    (folder / "dataset_spec.json").write_text(json.dumps(spec))
    return folder


def made_up_images(count, seed):
    """Returns JPEGs that are a faint pattern for the seed, under noise."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 80, (8, 8, 3)) + rng.integers(0, 176, (count, 8, 8, 3))
    return [encoded(Image.fromarray(one), "JPEG", quality=95) for one in pixels.astype(np.uint8)]


def example(image, label):
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    features = {"image": {"bytes_list": {"value": [image]}}, "label": {"int64_list": {"value": [label]}}}
    return Example(features={"feature": features}).SerializeToString()


def framed(payload):
    """Returns one record of a TFRecord file."""

    def with_checksum(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", (crc // 2**15 + crc * 2**17 + 0xA282EAD8) % 2**32)

    return with_checksum(struct.pack("<Q", len(payload))) + with_checksum(payload)


def write_tfds(data_dir, name, splits, labels, *, features=None, file_format="array_record", version="1.0.0"):
    """Has TFDS prepare a dataset, and returns its folder.

    Args:
        name: `DATASET` or `DATASET/CONFIG`.
        splits: For each, a list of examples. An `image` is encoded bytes.
        labels: The names of the feature `label`, how many there are, or None for no such feature.
        features: Those besides `image` and `label`.
    """
    import tensorflow_datasets as tfds

    features = {"image": tfds.features.Image(), **(features or {})}
    if labels is not None:
        features["label"] = tfds.features.ClassLabel(**{"num_classes" if isinstance(labels, int) else "names": labels})
    dataset, _, config = name.partition("/")

    with tfds.core.registered.skip_registration():

        class Builder(tfds.core.GeneratorBasedBuilder):
            name = dataset
            VERSION = tfds.core.Version(version)
            BUILDER_CONFIGS = (tfds.core.BuilderConfig(name=config),) if config else ()

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, _):
                return {split: self._generate_examples(examples) for split, examples in splits.items()}

            def _generate_examples(self, examples):
                for key, one in enumerate(examples):
                    yield key, one | {"image": io.BytesIO(one["image"])}

    with mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
        builder = Builder(data_dir=data_dir, file_format=file_format.replace("tfrecord", "array_record"))
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2))
    folder = data_dir / name / version
    if file_format == "tfrecord":  # TFDS needs TensorFlow to write this one.
        _rewrite_as_tfrecord(folder)
    return folder


def _rewrite_as_tfrecord(folder):
    from array_record.python.array_record_module import ArrayRecordReader

    for shard in list(folder.glob("*.array_record-*")):
        payloads = ArrayRecordReader(str(shard)).read_all()
        shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(b"".join(map(framed, payloads)))
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace('"array_record"', '"tfrecord"'))


class Bucket(fsspec.AbstractFileSystem):
    """Serves a local folder as `gs://bucket`, and lists the sizes it has been asked to send."""

    protocol = "gs"
    cachable = False

    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self.sent = folder, []
        monkeypatch.setattr(fsspec, "filesystem", lambda name: self)

    def _local(self, path):
        return self.folder / self._strip_protocol(path).removeprefix("bucket").lstrip("/")

    def info(self, path, **_):
        local = self._local(path)
        kind, stat = "directory" if local.is_dir() else "file", local.stat()
        return {"name": self._strip_protocol(path), "type": kind, "size": stat.st_size, "generation": stat.st_mtime_ns}

    def ls(self, path, detail=True, **_):
        names = sorted(os.listdir(self._local(path)), reverse=True)
        entries = [self.info(f"{path}/{name}") for name in names]
        return [self.info(path), *entries] if detail else [entry["name"] for entry in entries]

    def cat_file(self, path, start=None, end=None, **_):
        data = self._local(path).read_bytes()[start:end]
        self.sent.append(len(data))
        return data

    def _open(self, path, mode="rb", **options):
        if "r" in mode:
            return super()._open(path, mode, **options)
        self._local(path).parent.mkdir(parents=True, exist_ok=True)
        return self._local(path).open(mode)

    def _rm(self, path):
        self._local(path).unlink()
