"""Episodic fine-tuning through any method: of the backbone, the method's hyperparameters, or both."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.method import Method, hyperparameters
from ifr_jax.core.support import Support
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.errors import InputError, check_choice
from ifr_jax.fields import setting
from ifr_jax.methods import NCC
from ifr_jax.methods.registry import kind_of
from ifr_jax.methods.stored import KIND, complete_method, describe_method, resume_method
from ifr_jax.training.corpus import Corpus
from ifr_jax.training.episodes import episode_loss
from ifr_jax.training.objective import Batch, Metrics, Objective, Outcome, Time
from ifr_jax.training.optimizers import cosine_restarts, partition_by_attribute, sgd

_RATE_FLOOR = 0.25
_MAX_GRADIENT_NORM = 1
_ADAM_EPSILON = 1e-16


@dataclasses.dataclass(frozen=True)
class Meta(Objective):
    """The mean query loss of a batch of episodes. BatchNorm's statistics stay as they are.

    Attributes:
        learn: The method's float fields to learn, as logarithms.
        train_backbone: Whether its weights change.
        batch_size: Episodes in a step, each from a random dataset, and from one group if that has groups.
        queries: For each class.
        learning_rate: Of Nesterov SGD, for the backbone. It falls to a quarter in each `restart_steps`.
        hyperparameter_rate, hyperparameter_optimizer: "sgd" is the backbone's without decay; "adam", with
            gradients clipped at 1, suits those that are tiny in one episode and huge in the next.
    """

    method: Method = dataclasses.field(default_factory=NCC)
    learn: tuple[str, ...] = ()
    train_backbone: bool = True
    batch_size: int = setting(1, minimum=1)
    ways: int = setting(5, minimum=2)
    shots: int = setting(5, minimum=1)
    queries: int = setting(15, minimum=1)
    learning_rate: float = 2e-4
    weight_decay: float = 5e-4
    restart_steps: int = setting(5_000, minimum=1)
    hyperparameter_rate: float = 5e-3
    hyperparameter_optimizer: str = setting("sgd", choices=("sgd", "adam"))

    def __post_init__(self) -> None:
        super().__post_init__()
        floats = [name for name, value in hyperparameters(self.method).items() if isinstance(value, float)]
        for name in self.learn:
            check_choice("hyperparameter to learn", name, floats)
        if not (self.learn or self.train_backbone):
            raise InputError("There is nothing to train; name hyperparameters in learn, or set train_backbone.")

    def model(self, backbone: Backbone, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        for name, dataset in corpus.datasets.items():
            if (smallest := min(dataset.class_sizes.values())) < self.shots + self.queries:
                raise InputError(f"Dataset {name} has a class of {smallest} images; lower shots or queries.")
            try:
                self._sampler(name, dataset, 0)
            except InputError as error:
                raise InputError(f"Dataset {name} cannot fill {self.ways} ways; lower meta.ways.") from error
        num_channels = backbone.output_shapes().maps.shape[-1]
        method, logs = self.method.for_backbone(backbone).for_training(num_channels), {}
        for name in self.learn:
            if not getattr(method, name) > 0:
                raise InputError(f"{name} is learned as a logarithm, so it cannot start at 0; set it higher.")
            logs[name] = nnx.Param(jnp.log(jnp.full(1, getattr(method, name))))
        return nnx.Dict({"backbone" if self.train_backbone else "frozen": backbone, "logs": nnx.Dict(logs)})

    def draw(self, corpus: Corpus, rng: np.random.Generator) -> Batch:
        """Each row of images is a support and then its queries, shuffled. The labels are the queries'."""
        names = rng.choice(list(corpus.datasets), self.batch_size).tolist()
        episodes = [self._sampler(name, corpus.datasets[name], int(rng.integers(2**32)))(0) for name in names]
        images, labels = [], []
        for name, episode in zip(names, episodes, strict=True):
            order = rng.permutation(len(episode.query))
            images.append(corpus.spans[name].start + np.concatenate([episode.support, episode.query[order]]))
            labels.append(episode.query_labels[order])
        return Batch(np.stack(images), np.stack(labels).astype(np.int32))

    def loss(self, model: Any, batch: Batch, key: jax.Array, time: Time) -> tuple[jax.Array, Metrics]:
        backbone, method, _ = self.outcome(model)
        support_labels = np.arange(self.ways).repeat(self.shots)

        def one(pixels: jax.Array, query_labels: jax.Array, key: jax.Array) -> jax.Array:
            support, query = jnp.split(pixels, [len(support_labels)])
            return episode_loss(method, backbone, Support(support, support_labels, self.ways), query, query_labels, key)

        losses = jax.vmap(one)(batch.images, batch.labels, jax.random.split(key, self.batch_size))
        return losses.mean(), {name: getattr(method, name) for name in self.learn}

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        rate = cosine_restarts(self.learning_rate, self.restart_steps, _RATE_FLOOR)
        own_rate = cosine_restarts(self.hyperparameter_rate, self.restart_steps, _RATE_FLOOR)
        if self.hyperparameter_optimizer == "sgd":
            own = sgd(own_rate, 0.0, nesterov=True)
        else:
            own = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adam(own_rate, eps=_ADAM_EPSILON))
        return partition_by_attribute("logs", own, sgd(rate, self.weight_decay, nesterov=True))

    def sizes_to_lower(self) -> str:
        episode = "ways, shots or queries"
        return episode if self.batch_size == 1 else f"batch_size, {episode}"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"method": describe_method(self.method)}

    def complete_identity(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().complete_identity(stored) | {"method": complete_method(self._stored_method(stored))}

    def resume(self, stored: Mapping[str, Any]) -> Self:
        method = resume_method(self.method, self._stored_method(stored))
        return dataclasses.replace(super().resume(stored), method=method)

    def _stored_method(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Version 1 of the checkpoint did not record the kind, so there only the fields can tell two apart."""
        return {KIND: kind_of(self.method), **stored.get("method", {})}

    def outcome(self, model: Any) -> Outcome:
        learned = {name: jnp.exp(model.logs[name][0]) for name in self.learn}
        backbone = model.backbone if self.train_backbone else model.frozen
        return Outcome(backbone, self.method.replace(**learned))

    def _sampler(self, name: str, dataset: Dataset, seed: int) -> Sampler:
        protocol = Protocol(f"{self.ways}way{self.shots}shot", self.ways, self.ways, self.shots, self.queries)
        return Sampler(name, dataset, protocol, seed)
