"""What a training run is to do: its objective and its plan, with the optimisers that objectives share."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.method import Method
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sources import locate, name_sources
from ifr_jax.data.sources.feature_files import is_feature_file
from ifr_jax.fields import check_limits, setting
from ifr_jax.methods import NCC
from ifr_jax.runtime.precision import PRECISION, PRECISIONS
from ifr_jax.storage.formats import complete, describe
from ifr_jax.training.data import Corpus, open_examples

Metrics = dict[str, jax.Array]

TRAINED = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen")))
"""The filter for what gradients reach in a model."""

_MOMENTUM = 0.9
_MAX_INT32 = 2**31 - 1


class Batch(NamedTuple):
    """Two pytrees whose leaves are split over the devices along their first axis.

    Attributes:
        images: Numbers in the corpus, which the loop replaces by resized pixels from 0 to 1, or by features.
    """

    images: Any
    labels: Any = None


class Time(NamedTuple):
    """The number of steps taken, and their share of the whole run."""

    step: jax.Array
    progress: jax.Array


class Outcome(NamedTuple):
    """What is validated and kept of a model: a backbone, the method to use it with, and any classifier.

    A model that was trained on features has no backbone.
    """

    backbone: Backbone | None
    method: Method = NCC()
    head: nnx.Module | None = None


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """Settings, with pure functions of a model. Gradients reach all its parameters but those under `frozen`."""

    @abc.abstractmethod
    def model(self, backbone: Any, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        """Returns an NNX module that holds the backbone and whatever else is trained or kept between steps.

        With a corpus of features, the backbone is None.
        """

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
        """Fills in the default of each setting that a checkpoint's description lacks."""
        return complete(type(self), stored)

    @property
    def reads_fixed_vectors(self) -> bool:
        """Whether it needs only each image's pooled vector from a frozen backbone, which can be computed once."""
        return False

    def sizes_to_lower(self) -> str:
        """Names the fields that decide how much memory a step takes."""
        return "batch_size"

    def after_step(self, model: Any, time: Time) -> None:  # noqa: B027
        """Changes the model once the optimiser has."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does besides its objective. Without validation datasets, its result is the last backbone.

    Attributes:
        precision: Of the products in a step: "highest"; or "tf32" or "mixed", which round their inputs to TF32 or to
            bfloat16. Weights, optimiser state, norms and sums are float32 with any, and validation is at "highest".
        device_memory_gb, host_memory_gb: What validation may plan to use, as for `evaluate`.
    """

    datasets: tuple[str, ...] = ()
    num_steps: int = setting(1_000, minimum=1, maximum=_MAX_INT32)
    seed: int = setting(0, maximum=_MAX_INT32)
    checkpoint_every: int = setting(1_000, minimum=1, maximum=_MAX_INT32)
    validation_datasets: tuple[str, ...] = ()
    validation_protocol: str = "standard"
    validation_episodes: int = setting(200, minimum=1, maximum=_MAX_INT32)
    precision: str = setting(PRECISION, choices=PRECISIONS)
    device_memory_gb: float | None = None
    host_memory_gb: float | None = None

    def __post_init__(self) -> None:
        check_limits(self)

    @property
    def has_features(self) -> bool:
        """Whether it trains on files of features, and not on images."""
        return any(is_feature_file(locate(location)) for location in self.datasets)

    def open_training(self) -> dict[str, Dataset]:
        """Opens the training split of each dataset, by name."""
        return _open_split(self.datasets, "train")

    def open_validation(self) -> dict[str, Dataset]:
        """Opens the validation split of each validation dataset, by name."""
        return _open_split(self.validation_datasets, "valid") if self.validation_datasets else {}


class Run(NamedTuple):
    """What to train.

    Attributes:
        backbone: None for files of features.
        is_random: Whether the backbone starts from random weights. The seed then identifies it, and not their hash,
            since other hardware may round them otherwise.
        pooling: None stands for what the work folder began with, or in a new one for the backbone's own.
    """

    objective: Objective
    backbone: Backbone | None
    plan: Plan
    is_random: bool
    pooling: str | None = None


def _open_split(locations: Sequence[str], split: str) -> dict[str, Dataset]:
    sources = name_sources([locate(location) for location in locations])
    return {name: open_examples(location, split) for name, location in sources.items()}


def sgd(schedule: optax.Schedule, weight_decay: float, nesterov: bool = False) -> optax.GradientTransformation:
    """Returns SGD as PyTorch has it, with momentum 0.9 and the decay added to the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(schedule, _MOMENTUM, nesterov))


def cosine_restarts(rate: float, period: int, floor: float = 0.0) -> optax.Schedule:
    """Returns a rate that falls to `floor` times itself in each period."""
    cycle = optax.cosine_decay_schedule(rate, period, floor)
    return lambda step: cycle(step % period)


def partition_by_attribute(
    attribute: str, own: optax.GradientTransformation, others: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Gives the parameters under one of the model's attributes an optimiser of their own."""

    def labels(parameters: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "own" if path[0].key == attribute else "others", parameters)

    return optax.partition({"own": own, "others": others}, labels)
