"""What the loop asks of an objective."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.method import Method
from ifr_jax.fields import check_limits
from ifr_jax.methods import NCC
from ifr_jax.storage.descriptions import complete, describe, keep_former_defaults
from ifr_jax.training.corpus import Corpus

Metrics = dict[str, jax.Array]


class Batch(NamedTuple):
    """Two pytrees whose leaves are split over the devices along their first axis.

    Attributes:
        images: Numbers in the corpus, which the loop replaces by resized pixels from 0 to 1.
    """

    images: Any
    labels: Any = None


class Time(NamedTuple):
    """The number of steps taken, and their share of the whole run."""

    step: jax.Array
    progress: jax.Array


class Outcome(NamedTuple):
    """What is validated and kept of a model: a backbone, the method to use it with, and any classifier."""

    backbone: Backbone
    method: Method = NCC()
    head: nnx.Module | None = None


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """Settings, with pure functions of a model. Gradients reach all its parameters but those under `frozen`."""

    @abc.abstractmethod
    def model(self, backbone: Backbone, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        """Returns an NNX module that holds the backbone and whatever else is trained or kept between steps."""

    @abc.abstractmethod
    def draw(self, corpus: Corpus, rng: np.random.Generator) -> Batch:
        """Chooses one step's images, for all devices."""

    @abc.abstractmethod
    def loss(self, model: Any, batch: Batch, key: jax.Array, time: Time) -> tuple[jax.Array, Metrics]:
        """Returns the loss and other scalars to log. It may change the model's statistics."""

    @abc.abstractmethod
    def optimizer(self, num_steps: int) -> optax.GradientTransformation: ...

    @abc.abstractmethod
    def outcome(self, model: Any) -> Outcome: ...

    def __post_init__(self) -> None:
        check_limits(self)

    def identity(self) -> dict[str, Any]:
        """Returns a description of the settings, which a resumed run must share."""
        return describe(self)

    def complete_identity(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what `identity` once gave, among other entries, as it would give it now."""
        return complete(type(self), stored)

    def resume(self, stored: Mapping[str, Any]) -> Self:
        """Returns the objective with any former defaults that the stored run began with."""
        return keep_former_defaults(self, stored)

    def sizes_to_lower(self) -> str:
        """Names the fields that decide how much memory a step takes."""
        return "batch_size"

    def after_step(self, model: Any, time: Time) -> None:  # noqa: B027
        """Changes the model once the optimiser has."""
