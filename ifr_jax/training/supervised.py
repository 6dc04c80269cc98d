"""Supervised pre-training, as for URL's single-domain networks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.outputs import POOLED
from ifr_jax.core.prototypes import LOGIT_SCALE, unit
from ifr_jax.data import augmentation
from ifr_jax.features.embedder import features_of
from ifr_jax.fields import setting
from ifr_jax.runtime.precision import full_precision
from ifr_jax.training.data import Corpus
from ifr_jax.training.objective import Batch, Metrics, Objective, Outcome, Time, cosine_restarts, sgd

_JITTER = (0.125, 0.2, 0.2, 0.03)


class Head(nnx.Module):
    """A linear classifier, or one by cosines with a learned scale."""

    def __init__(self, channels: int, num_classes: int, cosine: bool, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(channels, num_classes, use_bias=not cosine, rngs=rngs)
        self.gain = nnx.Param(jnp.full(1, LOGIT_SCALE)) if cosine else None

    def __call__(self, vectors: jax.Array) -> jax.Array:
        if self.gain is None:
            return self.linear(vectors)
        return self.gain[...] * unit(vectors) @ unit(self.linear.kernel.T).T


def pool(backbone: Backbone, pixels: jax.Array) -> jax.Array:
    """Returns the backbone's vectors [N, C] for pixels from 0 to 1."""
    (vectors,) = features_of(backbone, pixels, [POOLED])
    return vectors


@dataclasses.dataclass(frozen=True)
class Supervised(Objective):
    """Cross-entropy through a classifier over one dataset's classes, by SGD with cosine restarts.

    Attributes:
        restart_steps: The period of the rate's schedule.
        classifier: "cosine" or "linear".
        shift: The most pixels by which an image is moved.
        color_jitter: Whether brightness, contrast, saturation and hue vary.
    """

    batch_size: int = setting(64, minimum=2)
    learning_rate: float = 0.03
    weight_decay: float = 7e-4
    restart_steps: int = setting(48_000, minimum=1)
    classifier: str = setting("cosine", choices=("cosine", "linear"))
    shift: int = 8
    color_jitter: bool = True

    def model(self, backbone: Backbone, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        backbone.train()
        return nnx.Dict(backbone=backbone, head=self.head(backbone, corpus.num_classes(corpus.only()), rngs))

    def head(self, backbone: Backbone, num_classes: int, rngs: nnx.Rngs) -> Head:
        return Head(backbone.pooled_width(), num_classes, self.classifier == "cosine", rngs)

    def draw(self, corpus: Corpus, rng: np.random.Generator) -> Batch:
        return Batch(*corpus.sample(corpus.only(), self.batch_size, rng))

    def augment(self, key: jax.Array, pixels: jax.Array) -> jax.Array:
        def one(key: jax.Array, image: jax.Array) -> jax.Array:
            color_key, shift_key = jax.random.split(key)
            image = augmentation.color_jitter(color_key, image, _JITTER, 1.0) if self.color_jitter else image
            return augmentation.shift(shift_key, image, self.shift)

        with full_precision():  # A run sees the same images at any precision.
            return jax.vmap(one)(jax.random.split(key, len(pixels)), pixels)

    def loss(self, model: Any, batch: Batch, key: jax.Array, time: Time) -> tuple[jax.Array, Metrics]:
        logits = model.head(pool(model.backbone, self.augment(key, batch.images)))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()
        return loss, {"accuracy": jnp.mean(logits.argmax(axis=1) == batch.labels)}

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        return sgd(cosine_restarts(self.learning_rate, self.restart_steps), self.weight_decay)

    def outcome(self, model: Any) -> Outcome:
        return Outcome(model.backbone, head=model.head)
