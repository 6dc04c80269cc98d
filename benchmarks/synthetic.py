"""Random backbones and made-up photographs, for measurements that download nothing."""

import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from PIL import Image

from ifr_jax.backbones.contract import Architecture, Backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.registry import create

_SEED = 0

_UNIFORM_RANGES = {"scale": (0.7, 1.3), "var": (0.7, 1.3), "gamma": (0.3, 1.0)}  # By the name of a Flax variable.
_DEVIATIONS = {"bias": 0.03, "mean": 0.03, "cls_token": 0.2, "pos_embed": 0.2, "relative_position_bias_table": 0.5}
_KERNEL_GAINS = {"conv1": 1.6, "conv2": 1.0, "proj": 0.5, "fc2": 0.5}  # By the layer's name; 1 for any other.

_COLOURS = (70, 185)  # The range of a class's mean colour.
_CLASS_CELLS, _CLASS_CONTRAST = 4, 30  # Of the smooth layout that a class's images share.
_IMAGE_CELLS, _IMAGE_CONTRAST = 8, 25  # Of the one that each has to itself.
_STRIPE_PERIODS, _STRIPE_CONTRAST = (0.03, 0.15), 20  # The periods are shares of the longer side.
_GRAIN_CONTRAST = 8
_MAX_SHIFT = 32  # In pixels, of an image's window on its class's pattern.
_JPEG_QUALITY = 90


def synthetic_backbone(architecture: Architecture, preprocessing: Preprocessing) -> Backbone:
    """Returns the network with random weights, always the same, under which activations stay of order one.

    No scale is 1 and no bias or running mean is 0, so a counterpart that leaves one out gives other outputs.
    """
    backbone = nnx.eval_shape(lambda: create(architecture, preprocessing))
    generator = np.random.default_rng(_SEED)
    for path, node in nnx.iter_graph(backbone):
        if isinstance(node, nnx.Variable):
            values = _draw_weights(generator, [str(part) for part in path], node.shape)
            node.set_value(jax.device_put(values.astype(np.float32, copy=False)))
    return backbone


def _draw_weights(generator: np.random.Generator, path: list[str], shape: tuple[int, ...]) -> np.ndarray:
    name = path[-1]
    if name in _UNIFORM_RANGES:
        return generator.uniform(*_UNIFORM_RANGES[name], shape)
    normal = generator.standard_normal(shape, np.float32)
    if name != "kernel":
        return _DEVIATIONS[name] * normal
    # A kernel that sums to zero ignores the rectifiers' positive mean, which would make all images' features alike.
    centred = normal - normal.mean(axis=tuple(range(len(shape) - 1)))
    return _KERNEL_GAINS.get(path[-2], 1.0) / math.sqrt(math.prod(shape[:-1])) * centred


def write_dataset(folder: Path | str, num_classes: int, per_class: int, size: tuple[int, int] = (500, 375)) -> None:
    """Writes a folder of JPEGs for each class, always the same, which cost about as much to decode as photographs.

    A class has its own colour, smooth layout and stripes. Each image shifts those, and adds a layout and grain.

    Args:
        folder: Made if it is missing.
        num_classes, per_class: How many folders, and how many images in each.
        size: Width and height.
    """
    width, height = size
    canvas = width + _MAX_SHIFT, height + _MAX_SHIFT
    for label in range(num_classes):
        generator = np.random.default_rng([_SEED, label])
        pattern = _class_pattern(generator, canvas)
        grain = _GRAIN_CONTRAST * generator.standard_normal((*canvas[::-1], 1), np.float32)
        class_folder = Path(folder) / f"class_{label:04d}"
        class_folder.mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            layout = _smooth_field(generator, _IMAGE_CELLS, _IMAGE_CONTRAST, size)
            pixels = _window(generator, pattern, size) + _window(generator, grain, size) + layout
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(class_folder / f"{index:05d}.jpg", quality=_JPEG_QUALITY)


def write_records(folder: Path, originals: Sequence[Path], num_classes: int, per_class: int) -> None:
    """Writes a dataset as Meta-Dataset's converter would, from copies of a few JPEGs.

    Each copy has its own bytes after the end of its image, so that the cache takes none for another.
    """
    import google_crc32c
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")

    def record(image: bytes) -> bytes:
        example = Example()
        example.features.feature["image"].bytes_list.value.append(image)
        payload = example.SerializeToString()
        return checked(len(payload).to_bytes(8, "little")) + checked(payload)

    folder.mkdir(parents=True)
    contents, labels = itertools.cycle(path.read_bytes() for path in originals), range(num_classes)
    for label in labels:
        images = (next(contents) + f"{folder.name} {label} {index}".encode() for index in range(per_class))
        (folder / f"{label}.tfrecords").write_bytes(b"".join(map(record, images)))
    spec = {
        "__class__": "DatasetSpecification",
        "name": folder.name,
        "file_pattern": "{}.tfrecords",
        "class_names": {label: f"class {label}" for label in labels},
        "images_per_class": dict.fromkeys(labels, per_class),
        "classes_per_split": {"TRAIN": 0, "VALID": 0, "TEST": num_classes},
    }
    (folder / "dataset_spec.json").write_text(json.dumps(spec))


def _class_pattern(generator: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    rows, columns = np.ogrid[: size[1], : size[0]]
    angle, period = generator.uniform(0, np.pi), generator.uniform(*_STRIPE_PERIODS) * max(size)
    stripes = _STRIPE_CONTRAST * np.sin(2 * np.pi * (rows * np.sin(angle) + columns * np.cos(angle)) / period)
    layout = _smooth_field(generator, _CLASS_CELLS, _CLASS_CONTRAST, size)
    return (generator.uniform(*_COLOURS, 3) + layout + stripes[..., None]).astype(np.float32)


def _smooth_field(generator: np.random.Generator, cells: int, contrast: float, size: tuple[int, int]) -> np.ndarray:
    """Returns a random grid of colours around zero, enlarged to [height, width, 3]."""
    grids = contrast * generator.standard_normal((3, cells, cells), np.float32)
    return np.stack([np.asarray(Image.fromarray(x).resize(size, Image.Resampling.BICUBIC)) for x in grids], axis=-1)


def _window(generator: np.random.Generator, canvas: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    left, top = generator.integers(_MAX_SHIFT, size=2, endpoint=True)
    return canvas[top : top + size[1], left : left + size[0]]
