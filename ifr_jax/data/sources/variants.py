"""Datasets that papers make from others: by a published split of the classes, as JPEG, or at several rotations."""

import dataclasses
import io
from typing import Any

import numpy as np
from PIL import Image

from ifr_jax.data.dataset import Dataset, Numbering, spans
from ifr_jax.data.images import read_pixels
from ifr_jax.data.metadata import JPEG_START
from ifr_jax.data.sources.options import SourceOptions
from ifr_jax.errors import InputError, check_choice, check_integer

_FULL_TURN = 360
_NUM_CHARACTERS = {"train": 1028, "valid": 172, "test": 423}
_VALID_ALPHABETS = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
_TEST_ALPHABETS = (
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)", "Oriya"),
    *("Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
)
_TEST_CHARACTERS = tuple(f"Gurmukhi/character{number}" for number in range(42, 46))  # The split cuts this alphabet.


def variant_of(dataset: Dataset, options: SourceOptions, split: str) -> Dataset:
    """Applies those of the three options that are given."""
    if options.preset:
        dataset = _with_preset(dataset, options.preset, split)
    if options.jpeg:
        dataset = _as_jpeg(dataset, options.jpeg)
    return _with_rotations(dataset, options.rotations) if options.rotations else dataset


def _with_preset(dataset: Dataset, preset: str, split: str) -> Dataset:
    """Returns one split's classes, in the order of their names, whichever folders they were unpacked to."""
    check_choice("preset", preset, ("vinyals",))
    images = {"/".join(name.split("/")[-2:]): span for name, span in spans(dataset.class_sizes).items()}
    images = {name: images[name] for name in sorted(images) if _split_of(name) == split}
    if len(images) != _NUM_CHARACTERS[split]:
        raise InputError(
            f"The {split} split of preset {preset} has {_NUM_CHARACTERS[split]:,} characters, and this dataset gives "
            f"{len(images):,}; give a folder that holds Omniglot's images_background and images_evaluation."
        )
    numbers = [number for span in images.values() for number in span]
    return Dataset(
        layout=f"the {split} split of Vinyals et al.",
        class_sizes={name: len(span) for name, span in images.items()},
        read=lambda image: dataset.read(numbers[image]),
        locate=lambda image: dataset.locate(numbers[image]),
        stamp=lambda image: dataset.stamp(numbers[image]),
    )


def _split_of(character: str) -> str:
    alphabet = character.partition("/")[0]
    if alphabet in _TEST_ALPHABETS or character in _TEST_CHARACTERS:
        return "test"
    return "valid" if alphabet in _VALID_ALPHABETS else "train"


def _as_jpeg(dataset: Dataset, quality: str) -> Dataset:
    check_integer("jpeg", int(quality) if quality.isdecimal() else quality, minimum=1, maximum=100)

    def read(image: int) -> bytes:
        data = dataset.read(image)
        if data.startswith(JPEG_START):
            return data
        return _encoded(_opened(data, dataset.locate(image)), "JPEG", quality=int(quality))

    def stamp(image: int) -> str | None:
        return (original := dataset.stamp(image)) and f"{original} as JPEG {quality}"

    layout = f"{dataset.layout}, as JPEG of quality {quality}"
    return dataclasses.replace(dataset, layout=layout, read=read, stamp=stamp, meta_dataset=None, class_stamp=None)


def _with_rotations(dataset: Dataset, rotations: str) -> Dataset:
    """Returns a dataset in which each class is followed by its copies, turned anticlockwise."""
    check_choice("number of rotations", rotations, ("2", "4"))
    count = int(rotations)
    angles = range(0, _FULL_TURN, _FULL_TURN // count)
    sizes = {f"{name}/rot{angle:03}": size for name, size in dataset.class_sizes.items() for angle in angles}
    numbering, originals = Numbering(sizes.values()), list(spans(dataset.class_sizes).values())

    def origin(image: int) -> tuple[int, int]:
        label, position = numbering(image)
        return originals[label // count][position], angles[label % count]

    def read(image: int) -> bytes:
        number, angle = origin(image)
        return _encoded(_opened(dataset.read(number), dataset.locate(number)).rotate(angle, expand=True), "PPM")

    def locate(image: int) -> str:
        number, angle = origin(image)
        return f"{dataset.locate(number)}, turned by {angle} degrees"

    def stamp(image: int) -> str | None:
        number, angle = origin(image)
        return (upright := dataset.stamp(number)) and f"{upright} turned by {angle}"

    def copies(classes: np.typing.ArrayLike) -> list[int]:
        return np.add.outer(np.multiply(classes, count), range(count)).ravel().tolist()

    return Dataset(
        layout=f"{dataset.layout}, at {count} rotations",
        class_sizes=sizes,
        read=read,
        locate=locate,
        groups={name: range(count * span.start, count * span.stop) for name, span in dataset.groups.items()},
        nodes={name: copies(leaves) for name, leaves in dataset.nodes.items()},
        stamp=stamp,
    )


def _opened(data: bytes, location: str) -> Image.Image:
    if not isinstance(pixels := read_pixels(data, location), Image.Image):
        raise InputError(f"Image {location} has more than 8 bits; convert it, or leave out @jpeg and @rotations.")
    return pixels


def _encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(encoded := io.BytesIO(), kind, **options)
    return encoded.getvalue()
