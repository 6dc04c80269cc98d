"""URL's distillation of a teacher for each domain into one student (Li, Liu and Bilen, ICCV 2021)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.checkpoints import fill
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.registry import build
from ifr_jax.backbones.saving import read_trained, weights_hash
from ifr_jax.core.prototypes import unit
from ifr_jax.errors import InputError
from ifr_jax.runtime.precision import full_precision
from ifr_jax.storage.arrays import Tensors
from ifr_jax.storage.files import local_path
from ifr_jax.training.data import Corpus
from ifr_jax.training.objective import Batch, Metrics, Outcome, Time, cosine_restarts, partition_by_attribute
from ifr_jax.training.supervised import Head, Supervised, pool

_TEMPERATURE = 4.0
_ADAPTOR_DECAY = 5e-4
_MIN_BANDWIDTH = 1e-6


def divergence(teacher: jax.Array, student: jax.Array) -> jax.Array:
    """Returns the mean KL from the teacher's softened predictions to the student's, times the temperature squared."""
    targets, predictions = (jax.nn.log_softmax(logits / _TEMPERATURE) for logits in (teacher, student))
    return _TEMPERATURE**2 * optax.losses.kl_divergence_with_log_targets(predictions, targets).mean()


def cka(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns the centred kernel alignment of two sets of vectors [N, C], once scaled to unit length."""

    def centred_kernel(vectors: jax.Array) -> jax.Array:
        vectors = unit(vectors)
        squares = 2 - 2 * vectors @ vectors.T
        bandwidth = jax.lax.stop_gradient(jnp.median(squares[np.triu_indices(len(vectors), 1)]))
        kernel = jnp.exp(-squares / (2 * jnp.maximum(bandwidth, _MIN_BANDWIDTH)))
        centred = (kernel - kernel.mean(axis=0) - kernel.mean(axis=1, keepdims=True) + kernel.mean()).ravel()
        return unit(centred)

    with full_precision():  # Rounding would swamp the distances between near vectors.
        return centred_kernel(left) @ centred_kernel(right)


@dataclasses.dataclass(frozen=True)
class Distillation(Supervised):
    """The sum over domains of cross-entropy + w (KL + 1 - CKA), with w falling linearly to 0.

    Each tuple has an entry for each dataset, or one for all.

    Attributes:
        teachers: Work folders of supervised runs on the same datasets.
        batch_size: Multiplied by `batch_shares` for each domain.
        weights: Where w starts.
        periods: After how many restart periods w is 0.
        adaptor_rate: Of Adam, for the linear maps from the student's features to each teacher's.
    """

    teachers: tuple[str, ...] = ()
    batch_shares: tuple[int, ...] = (1,)
    weights: tuple[float, ...] = (1.0,)
    periods: tuple[float, ...] = (1.0,)
    adaptor_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(value > 0 for value in (*self.batch_shares, *self.periods)):
            raise InputError("batch_shares and periods must be above 0; to drop a teacher, set its weight to 0.")

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"teachers": [weights_hash(_read_teacher(t)[0]) for t in self.teachers]}

    def model(self, backbone: Backbone, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        count, lengths = len(corpus.datasets), set(map(len, (self.batch_shares, self.weights, self.periods)))
        if len(self.teachers) != count or not lengths <= {1, count}:
            raise InputError(f"Give {count} teachers, and 1 or {count} of batch_shares, weights and periods.")
        pairs = zip(self.teachers, corpus.datasets, strict=True)
        teachers = [_teacher(folder, corpus.num_classes(name), backbone, rngs) for folder, name in pairs]
        shapes = [(backbone.pooled_width(), teacher.backbone.pooled_width()) for teacher in teachers]
        backbone.train()
        return nnx.Dict(
            backbone=backbone,
            heads=nnx.List([self.head(backbone, corpus.num_classes(name), rngs) for name in corpus.datasets]),
            adaptors=nnx.List([nnx.Param(jnp.eye(inputs, outputs)) for inputs, outputs in shapes]),
            frozen=nnx.List(teachers),
        )

    def draw(self, corpus: Corpus, rng: np.random.Generator) -> Batch:
        sizes = self.batch_size * np.broadcast_to(self.batch_shares, len(corpus.datasets))
        return Batch(*zip(*map(corpus.sample, corpus.datasets, sizes, [rng] * len(sizes)), strict=True))

    def loss(self, model: Any, batch: Batch, key: jax.Array, time: Time) -> tuple[jax.Array, Metrics]:
        pixels, ends = self.augment(key, jnp.concatenate(batch.images)), np.cumsum(list(map(len, batch.images)))[:-1]
        domains = zip(jnp.split(pixels, ends), jnp.split(pool(model.backbone, pixels), ends), strict=True)
        terms = []
        for d, (images, vectors) in enumerate(domains):
            teacher, logits = model.frozen[d], model.heads[d](vectors)
            taught = pool(teacher.backbone, images)
            error = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels[d]).mean()
            terms.append(
                [error, divergence(teacher.head(taught), logits), cka(taught, vectors @ model.adaptors[d][...])]
            )
        errors, divergences, alignments = jnp.array(terms).T
        w = jnp.array(self.weights) * jnp.maximum(1 - time.step / (jnp.array(self.periods) * self.restart_steps), 0)
        metrics = {"cross_entropy": errors.mean(), "kl": divergences.mean(), "cka": alignments.mean()}
        return jnp.sum(errors + w * (divergences + 1 - alignments)), metrics

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        rate = cosine_restarts(self.adaptor_rate, self.restart_steps)
        adam = optax.chain(optax.add_decayed_weights(_ADAPTOR_DECAY), optax.adam(rate))
        return partition_by_attribute("adaptors", adam, super().optimizer(num_steps))

    def outcome(self, model: Any) -> Outcome:
        return Outcome(model.backbone)


def _read_teacher(folder: str) -> tuple[Backbone, Tensors]:
    """Returns a run's backbone, which pools as it did in training, and the tensors of its classifier."""
    checkpoint, head = read_trained(local_path(folder))
    return build(checkpoint), head


def _teacher(folder: str, num_classes: int, student: Backbone, rngs: nnx.Rngs) -> Any:
    backbone, tensors = _read_teacher(folder)
    if "linear.weight" not in tensors or len(tensors["linear.weight"]) != num_classes:
        raise InputError(f"Teacher {folder} has no classifier of {num_classes} classes; train it on its dataset.")
    own = student.preprocessing
    if dataclasses.replace(backbone.preprocessing, mean=own.mean, std=own.std) != own:
        raise InputError(f"Teacher {folder} resizes images otherwise than the student; give both one preprocessing.")
    fill(head := Head(backbone.pooled_width(), num_classes, "gain" in tensors, rngs), tensors)
    return nnx.Dict(backbone=backbone, head=head)
