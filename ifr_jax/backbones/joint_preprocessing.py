"""How one image becomes the inputs of several backbones. Its pixels are then a tuple, with an array for each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError
from ifr_jax.storage.descriptions import complete

Inputs: TypeAlias = Any
"""Pixels or normalised images: an array, or for a joint backbone a tuple of them. `jax.tree.map` handles both."""


@dataclasses.dataclass(frozen=True)
class JointPreprocessing:
    """The preprocessing of each member, with the functions of one."""

    members: tuple[Preprocessing, ...]

    @property
    def image_size(self) -> int:
        """The largest of the members'."""
        return max(member.image_size for member in self.members)

    @property
    def resized_side(self) -> int:
        """The largest of the members'."""
        return max(member.resized_side for member in self.members)

    def resize(self, image: Image.Image) -> tuple[np.ndarray, ...]:
        """Turns an RGB image into each member's float32 pixels [size, size, 3] from 0 to 1."""
        return tuple(member.resize(image) for member in self.members)

    def resize_compactly(self, image: Image.Image) -> tuple[np.ndarray, ...]:
        """Returns the same pixels, each in its member's `compact_type`."""
        return tuple(member.resize_compactly(image) for member in self.members)

    def normalise(self, pixels: Inputs) -> Inputs:
        """Turns each member's resized pixels [..., 3] into its input."""
        self.check_one_for_each(pixels, "resized pixels")
        return tuple(member.normalise(own) for member, own in zip(self.members, pixels, strict=True))

    def check_one_for_each(self, inputs: Inputs, wanted: str) -> None:
        """Refuses anything but a tuple with an item for each member. An array's rows could pass for those."""
        if not (isinstance(inputs, tuple) and len(inputs) == len(self.members)):
            raise InputError(
                f"A joint backbone takes a tuple with {wanted} for each of its {len(self.members)} members; "
                "start from what its `preprocessing.resize` returns."
            )


AnyPreprocessing: TypeAlias = Preprocessing | JointPreprocessing


def per_input(preprocessing: AnyPreprocessing) -> Any:
    """Returns a pytree in the form of the backbone's inputs, with the `Preprocessing` of each array in its place."""
    return preprocessing.members if isinstance(preprocessing, JointPreprocessing) else preprocessing


def input_shapes(preprocessing: AnyPreprocessing, count: int, dtype: DTypeLike | None = None) -> Inputs:
    """Returns the shapes of a batch, by default in the types of `resize_compactly`."""

    def shape(own: Preprocessing) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, own.image_size, own.image_size, 3), dtype or own.compact_type)

    return jax.tree.map(shape, per_input(preprocessing))


def stack_inputs(images: Sequence[Inputs]) -> Inputs:
    """Makes a batch of single images."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *images)


def shown_input(pixels: Inputs) -> np.ndarray:
    """Returns the array that pictures and thumbnails show, which is the first member's."""
    return jax.tree.leaves(pixels)[0]


def complete_preprocessing(description: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored description of either kind as this release would have written it."""
    if "members" in description:
        return {"members": [complete(Preprocessing, member) for member in description["members"]]}
    return complete(Preprocessing, description)
