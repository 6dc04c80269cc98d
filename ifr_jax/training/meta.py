"""Episodic fine-tuning through any method: of the backbone, the method's hyperparameters, or both."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.architectures import Pretrained
from ifr_jax.core.errors import InputError, check_choice, check_integer
from ifr_jax.core.method import Method, hyperparameters
from ifr_jax.core.support import Support
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.methods import NCC, FewTURE
from ifr_jax.training.corpus import Corpus
from ifr_jax.training.episodes import episode_loss
from ifr_jax.training.objective import Batch, Metrics, Objective, Outcome, Time, apart, cosine_restarts, sgd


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
    batch_size: int = 1
    ways: int = 5
    shots: int = 5
    queries: int = 15
    learning_rate: float = 2e-4
    weight_decay: float = 5e-4
    restart_steps: int = 5_000
    hyperparameter_rate: float = 5e-3
    hyperparameter_optimizer: str = "sgd"

    def __post_init__(self) -> None:
        for name, minimum in (("batch_size", 1), ("ways", 2), ("shots", 1), ("queries", 1), ("restart_steps", 1)):
            check_integer(name, getattr(self, name), minimum)
        check_choice("hyperparameter_optimizer", self.hyperparameter_optimizer, ("sgd", "adam"))
        floats = [name for name, value in hyperparameters(self.method).items() if isinstance(value, float)]
        for name in self.learn:
            check_choice("hyperparameter to learn", name, floats)
        if not (self.learn or self.train_backbone):
            raise InputError("There is nothing to train; name hyperparameters in learn, or set train_backbone.")

    def model(self, backbone: Pretrained, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        for name, dataset in corpus.datasets.items():
            if (smallest := min(dataset.class_sizes.values())) < self.shots + self.queries:
                raise InputError(f"Dataset {name} has a class of {smallest} images; lower shots or queries.")
            try:
                self._sampler(name, dataset, 0)
            except InputError as error:
                raise InputError(f"Dataset {name} cannot fill {self.ways} ways; lower meta.ways.") from error
        method, logs = self.method.for_backbone(backbone), {}
        if isinstance(method, FewTURE) and not method.temperature:  # Which stands for this.
            method = method.replace(temperature=backbone.architecture.channels**-0.5)
        for name in self.learn:
            if not getattr(method, name) > 0:
                raise InputError(f"{name} is learned as a logarithm, so it cannot start at 0; set it higher.")
            logs[name] = nnx.Param(jnp.log(jnp.full(1, getattr(method, name))))
        return nnx.Dict({"backbone" if self.train_backbone else "frozen": backbone, "logs": nnx.Dict(logs)})

    def draw(self, corpus: Corpus, rng: np.random.Generator) -> Batch:
        rows = []
        for name in rng.choice(list(corpus.datasets), self.batch_size).tolist():
            episode = self._sampler(name, corpus.datasets[name], int(rng.integers(2**32)))(0)
            rows.append(corpus.spans[name].start + np.concatenate([episode.support, episode.query]))
        return Batch(np.stack(rows))

    def loss(self, model: Any, batch: Batch, key: jax.Array, time: Time) -> tuple[jax.Array, Metrics]:
        backbone, method, _ = self.outcome(model)
        labels, size = np.arange(self.ways), self.ways * self.shots

        def one(pixels: jax.Array, key: jax.Array) -> jax.Array:
            support = Support(pixels[:size], labels.repeat(self.shots), self.ways)
            return episode_loss(method, backbone, support, pixels[size:], jnp.repeat(labels, self.queries), key)

        losses = jax.vmap(one)(batch.images, jax.random.split(key, self.batch_size))
        return losses.mean(), {name: getattr(method, name) for name in self.learn}

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        rate, own = (
            cosine_restarts(r, self.restart_steps, 0.25) for r in (self.learning_rate, self.hyperparameter_rate)
        )
        adam = optax.chain(optax.clip_by_global_norm(1), optax.adam(own, eps=1e-16))
        logs = sgd(own, 0.0, nesterov=True) if self.hyperparameter_optimizer == "sgd" else adam
        return apart("logs", logs, sgd(rate, self.weight_decay, nesterov=True))

    def outcome(self, model: Any) -> Outcome:
        learned = {name: jnp.exp(model.logs[name][0]) for name in self.learn}
        backbone = model.backbone if self.train_backbone else model.frozen
        return Outcome(backbone, self.method.replace(**learned))

    def _sampler(self, name: str, dataset: Dataset, seed: int) -> Sampler:
        protocol = Protocol(f"{self.ways}way{self.shots}shot", self.ways, self.ways, self.shots, self.queries)
        return Sampler(name, dataset, protocol, seed)
