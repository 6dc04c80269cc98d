"""What the loop asks of an objective."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.architectures import Pretrained
from ifr_jax.core.method import Method
from ifr_jax.methods import NCC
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

    backbone: Pretrained
    method: Method = NCC()
    head: nnx.Module | None = None


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """Settings, with pure functions of a model. Gradients reach all its parameters but those under `frozen`."""

    @abc.abstractmethod
    def model(self, backbone: Pretrained, corpus: Corpus, rngs: nnx.Rngs) -> Any:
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

    def identity(self) -> dict[str, Any]:
        """Returns the settings, which a resumed run must share."""
        return dataclasses.asdict(self)

    def after_step(self, model: Any, time: Time) -> None:  # noqa: B027
        """Changes the model once the optimiser has."""


def sgd(schedule: optax.Schedule, weight_decay: float, nesterov: bool = False) -> optax.GradientTransformation:
    """Returns SGD as PyTorch has it, with momentum 0.9 and the decay added to the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(schedule, 0.9, nesterov))


def cosine_restarts(rate: float, period: int, floor: float = 0.0) -> optax.Schedule:
    """Returns a rate that falls to `floor` times itself in each period."""
    cycle = optax.cosine_decay_schedule(rate, period, floor)
    return lambda step: cycle(step % period)


def apart(
    attribute: str, own: optax.GradientTransformation, others: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Gives the parameters under one of the model's attributes an optimiser of their own."""

    def labels(parameters: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "own" if path[0].key == attribute else "others", parameters)

    return optax.partition({"own": own, "others": others}, labels)
