"""What the evaluator asks of wherever its features come from: images and a backbone, or files."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from flax import nnx

from ifr_jax.core.readouts import Readout
from ifr_jax.data.dataset import Dataset
from ifr_jax.evaluation.variants import Lineup
from ifr_jax.features.columns import Column, Request
from ifr_jax.features.layout import Layout
from ifr_jax.storage.paths import Location


class Supply(Protocol):
    """One dataset's features. Images are known by their numbers."""

    @property
    def num_images(self) -> int: ...

    def layout(self, readout: Readout) -> Layout:
        """Returns how a row holds this readout."""

    def identify(self, images: np.ndarray) -> None:
        """Finds what `hashes` returns, and refuses an image that cannot be used."""

    def hashes(self, images: np.ndarray) -> bytes:
        """Returns a hash of each image's content, end to end, after `identify` or `provide`."""

    def provide(self, requests: Iterable[Request]) -> None:
        """Makes ready what `rows` will be asked for. Every process must call this, each with its own requests."""

    def rows(self, images: np.ndarray, column: Column) -> np.ndarray:
        """Returns the images' packed features."""

    @property
    def name_width(self) -> int:
        """The length of an embedding if the classes' names count, or else 0."""

    def name_rows(self, images: np.ndarray) -> np.ndarray:
        """Returns for each provided image its embedding, and then the vector of its class's name."""


class BackboneChoice(NamedTuple):
    """The arguments of `evaluate` that say how images become features."""

    backbone: Location | nnx.Module
    image_size: int | None
    preprocessing: Mapping[str, Any] | None
    pooling: str | None
    precision: str
    names: bool = False


class Supplied(NamedTuple):
    """A run's features, and what its experiment says of them.

    Attributes:
        supplies: By dataset.
        lineup: The methods, with what they take from any backbone.
        config: The `backbone`, `image_size` and `pooling` of the experiment's config.
        record: The experiment's entries other than its config.
    """

    supplies: Mapping[str, Supply]
    lineup: Lineup
    config: Mapping[str, Any]
    record: Mapping[str, Any]


class Supplier(Protocol):
    """All the datasets of a run, opened."""

    @property
    def datasets(self) -> Mapping[str, Dataset]: ...

    def supply(
        self, stack: contextlib.ExitStack, choice: BackboneChoice, lineup: Lineup, stored: Mapping[str, Any] | None
    ) -> Supplied:
        """Refuses a choice or a method that cannot be served. `stored` is the experiment that is resumed, if any."""
