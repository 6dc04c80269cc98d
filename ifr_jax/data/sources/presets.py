"""Meta-Dataset's classes, and its treatment of the images, for the datasets that TFDS holds."""

import collections
import dataclasses
import io
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from PIL import Image, ImageOps

from ifr_jax.data.dataset import spans
from ifr_jax.data.images import open_image
from ifr_jax.data.metadata import without_orientation
from ifr_jax.data.sources.records import Example, read_spec
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.files import AnyPath

IMAGENET_SPEC = "ilsvrc_2012_dataset_spec.json"

_JPEG_QUALITY = 75
_IMAGE_SIZE = 84
_BOX_MARGIN = 0.1  # On each side, as a share of the box's length.
_THREE_SPLITS = ("train", "validation", "test")
_SPLIT_SEED = 22
_NUM_BACKGROUND_CHARACTERS = 964  # Omniglot numbers them before those of its evaluation alphabets.
_VALID_ALPHABETS = (
    *(f"{language}_(Canadian_Aboriginal_Syllabics)" for language in ("Blackfoot", "Ojibwe", "Inuktitut")),
    *("Tagalog", "Alphabet_of_the_Magi"),
)


@dataclasses.dataclass(frozen=True)
class Classes:
    """The TFDS label of each class, by name, in order. See `Dataset` for the rest."""

    labels: Mapping[str, int]
    groups: Mapping[str, range] = dataclasses.field(default_factory=dict)
    nodes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)


_Chooser = Callable[[Sequence[str], str, AnyPath], Classes]
"""From TFDS's label names, one of the benchmark's splits and the prepared folder, to that split's classes."""

_Change = Callable[[Image.Image, Example, int], Image.Image]
"""From an RGB image, the record that holds it and the number of an object in that record, to a new image."""


@dataclasses.dataclass(frozen=True)
class Preset:
    """One dataset's recipe.

    Attributes:
        name: The benchmark's.
        num_labels: How many TFDS has.
        splits: TFDS's splits that hold the images. Those divide the images, whereas the benchmark's divide the classes.
        choose: Gives the classes of one of the benchmark's splits.
        change: What the benchmark does to each image, besides storing it as a JPEG.
        label: The feature that holds a record's label, or one for each object in it.
    """

    name: str
    num_labels: int
    splits: tuple[str, ...]
    choose: _Chooser
    change: _Change | None = None
    label: str = "label"


def convert_image(data: bytes, location: str, change: _Change | None, example: Example, part: int) -> bytes:
    """Returns the JPEG that Meta-Dataset's converter would store. An RGB JPEG with no `change` is kept as it is."""
    with open_image(data, location) as image:
        if change is None and (image.format, image.mode) == ("JPEG", "RGB"):
            return without_orientation(data)
        rgb, encoded = image.convert("RGB"), io.BytesIO()
        (change(rgb, example, part) if change else rgb).save(encoded, "JPEG", quality=_JPEG_QUALITY)
        return without_orientation(encoded.getvalue())


def _invert(image: Image.Image, *_: object) -> Image.Image:
    return ImageOps.invert(image)


def _enlarge(image: Image.Image, *_: object) -> Image.Image:
    return image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.LANCZOS)


def _crop_object(image: Image.Image, example: Example, part: int) -> Image.Image:
    """Cuts out one of COCO's boxes, enlarged by a fifth about its centre."""
    top, left, bottom, right = example["objects/bbox"].float_list.value[4 * part : 4 * part + 4]
    (x0, x1), (y0, y1) = _enlarge_span(left, right, image.width), _enlarge_span(top, bottom, image.height)
    return image.crop((x0, y0, x1, y1))


def _enlarge_span(low: float, high: float, side: int) -> tuple[int, int]:
    # TFDS keeps fractions of the side, in float32. COCO gave hundredths of a pixel, which rounding brings back.
    start, length = round(low * side, 2), round((high - low) * side, 2)
    start, length = start - _BOX_MARGIN * length, (1 + 2 * _BOX_MARGIN) * length
    return max(0, round(start - 0.5)), min(side, round(start + length - 0.5) + 1)


def _random_split(num_train: int, num_valid: int, spelling: str = "{name}", sort: bool = True) -> _Chooser:
    """Returns the benchmark's random split of the classes, which depends on this very generator and these draws."""

    def choose(names: Sequence[str], split: str, _: AnyPath) -> Classes:
        classes = [(spelling.format(name=name, number=label + 1), label) for label, name in enumerate(names)]
        classes = sorted(classes) if sort else classes
        rng = np.random.RandomState(_SPLIT_SEED)
        seen = rng.choice(len(classes), num_train + num_valid, replace=False)
        train = rng.choice(seen, num_train, replace=False)
        chosen = {"train": train, "valid": np.setdiff1d(seen, train), "test": np.setdiff1d(range(len(classes)), seen)}
        return Classes(dict(classes[index] for index in chosen[split]))

    return choose


def _all_test(spelling: str = "{name}") -> _Chooser:
    """Returns a split in which every class is a test class."""

    def choose(names: Sequence[str], split: str, _: AnyPath) -> Classes:
        classes = sorted((spelling.format(name=name), label) for label, name in enumerate(names))
        return Classes(dict(classes) if split == "test" else {})

    return choose


def _split_by_alphabet(names: Sequence[str], split: str, _: AnyPath) -> Classes:
    alphabets: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for label, name in enumerate(names):
        alphabet, _underscore, character = name.rpartition("_")  # TFDS counts characters from 0.
        own_split = "valid" if alphabet in _VALID_ALPHABETS else "train"
        if split == (own_split if label < _NUM_BACKGROUND_CHARACTERS else "test"):
            alphabets[alphabet][f"{alphabet}-character{int(character) + 1:02}"] = label
    order = sorted(alphabets, key=_VALID_ALPHABETS.index if split == "valid" else None)
    labels = {name: label for alphabet in order for name, label in sorted(alphabets[alphabet].items())}
    return Classes(labels, groups=spans({alphabet: len(alphabets[alphabet]) for alphabet in order}))


def _split_by_wordnet(names: Sequence[str], split: str, folder: AnyPath) -> Classes:
    if not files.is_file(folder / IMAGENET_SPEC):
        raise InputError(
            f"ImageNet's split and sampling need the WordNet graph, which TFDS lacks; copy {IMAGENET_SPEC} from "
            f"github.com/google-research/meta-dataset into {folder}, or add @validation to read all classes, flat."
        )
    spec = read_spec(folder / IMAGENET_SPEC, split)
    return Classes({name: names.index(name) for name in spec.class_sizes}, nodes=spec.nodes)


PRESETS = {
    "imagenet2012": Preset("ilsvrc_2012", 1000, ("train",), _split_by_wordnet),
    "omniglot": Preset("omniglot", 1623, ("train", "test"), _split_by_alphabet, _invert),
    "caltech_birds2011": Preset("cu_birds", 200, ("train", "test"), _random_split(140, 30, "{number:03}")),
    "dtd": Preset("dtd", 47, _THREE_SPLITS, _random_split(33, 7)),
    "quickdraw_bitmap": Preset("quickdraw", 345, ("train",), _random_split(241, 52)),
    "oxford_flowers102": Preset("vgg_flower", 102, _THREE_SPLITS, _random_split(71, 15, "{number:03}.{name}")),
    "coco/2017": Preset("mscoco", 80, ("train",), _random_split(0, 40, sort=False), _crop_object, "objects/label"),
    "mnist": Preset("mnist", 10, ("test",), _all_test("class_{name}"), _enlarge),
    "cifar10": Preset("cifar10", 10, ("test",), _all_test(), _enlarge),
    "cifar100": Preset("cifar100", 100, ("test",), _all_test(), _enlarge),
}
"""By TFDS's name, with the config's where there is one."""
