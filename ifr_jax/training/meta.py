"""The query loss of an episode, and training on it: of the backbone, a method's hyperparameters, or both."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone, wrap
from ifr_jax.backbones.joint import check_trainable
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import MAPS, Features, Readout
from ifr_jax.core.support import (
    Queries,
    Support,
    is_concrete,
    masked_mean,
    validate_support,
    without_padding,
    zero_padding,
)
from ifr_jax.data.augmentation import augment
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.errors import InputError, check_choice
from ifr_jax.features.embedder import features_of
from ifr_jax.fields import setting, settings_of
from ifr_jax.methods import NCC
from ifr_jax.methods.registry import complete_method, describe_method
from ifr_jax.runtime.devices import device_policy
from ifr_jax.runtime.kernels import in_blocks
from ifr_jax.runtime.precision import callers_precision, full_precision
from ifr_jax.training.data import Corpus
from ifr_jax.training.objective import (
    Batch,
    Metrics,
    Objective,
    Outcome,
    Time,
    cosine_restarts,
    partition_by_attribute,
    sgd,
)

_RATE_FLOOR = 0.25
_MAX_GRADIENT_NORM = 1
_ADAM_EPSILON = 1e-16


@callers_precision()
def episode_loss(
    method: Method,
    backbone: nnx.Module,
    support: Support,
    query: jax.Array,
    query_labels: jax.Array,
    key: jax.Array | None = None,
) -> jax.Array:
    """Adapts to the support, and returns the mean cross-entropy of the queries.

    Gradients reach the method's hyperparameters, the backbone's weights and the pixels. A backbone's gradient includes
    its batch norms' statistics; choose among them with `nnx.split`. The backward pass recomputes each adaptation step
    and each block of images, so it keeps only the adapted weights and optimiser state of a step.

    Args:
        method: Under `grad` or `jit` it is not specialised, so IFR is dense.
        backbone: What `load_backbone` returns, or your own module with a `preprocessing`. It decides the pooling.
        support: Its features are resized pixels [N, size, size, 3] from 0 to 1, and so are any views. If the method
            needs views and the support has none, they are drawn from `key`.
        query: Such pixels [Q, size, size, 3]. The method sees them in this order, so shuffle them.
        query_labels: Integers [Q]. A negative one marks padding.
        key: By default it is `jax.random.key(0)`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from ifr_jax import Support, episode_loss, load_backbone, methods
        >>> pixels = np.random.default_rng(0).random((6, 32, 32, 3), np.float32)
        >>> support = Support(pixels[:4], labels=[0, 0, 1, 1], num_classes=2)
        >>> differentiate = jax.jit(jax.grad(episode_loss))
        >>> gradient = differentiate(methods.URL(), load_backbone(image_size=32), support, pixels[4:], np.array([0, 1]))
        >>> bool(abs(gradient.learning_rate) > 0)
        True
    """
    network, labels = wrap(backbone), jnp.asarray(query_labels)
    _check(network, support, query, labels)
    view_key, fit_key = jax.random.split(jax.random.key(0) if key is None else key)
    method, support = method.for_backbone(network), without_padding(validate_support(support))
    needs, is_real = method.needs, labels >= 0

    def embed(pixels: jax.Array, readout: Readout) -> Features:
        size = max(1, device_policy().kept_pixels // (pixels.shape[1] * pixels.shape[2]))
        return in_blocks(lambda block: features_of(network, block, [readout])[0], pixels, size)

    views = None
    if needs.num_views:
        pixels = _draw_views(view_key, support.features, needs) if support.views is None else support.views
        views = jnp.stack([embed(view, MAPS) for view in pixels])
    support = support.replace(features=embed(support.features, needs.representation), views=views)
    queries = Queries(embed(zero_padding(query, is_real), needs.representation), is_real)

    logits = method.predict(method.fit(support, fit_key, unlabelled=queries), queries.features)
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return masked_mean(errors, is_real)


def _draw_views(key: jax.Array, pixels: jax.Array, needs: Needs) -> jax.Array:
    one_view = jax.vmap(functools.partial(augment, names=needs.augmentations))
    keys = jax.random.split(key, (needs.num_views, len(pixels)))
    with full_precision():  # The views are the same at any precision.
        return jax.vmap(one_view, in_axes=(0, None))(keys, pixels)


def _check(backbone: Backbone, support: Support, query: jax.Array, labels: jax.Array) -> None:
    check_trainable(backbone)
    is_unknown = is_concrete(labels) and np.any(np.asarray(labels) >= support.num_classes)
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or is_unknown:
        raise InputError(f"query_labels must be a list of whole numbers below num_classes, {support.num_classes}.")
    for name, images, count in (("support", support.features, len(support.labels)), ("query", query, len(labels))):
        if jnp.ndim(images) != 4 or (len(images), images.shape[3]) != (count, 3):
            raise InputError(f"The {name} needs pixels of shape [{count}, size, size, 3], not {jnp.shape(images)}.")
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"The {name}'s pixels are {images.dtype}; give floats from 0 to 1.")
        backbone.architecture.check_image_size(images.shape[1])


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
        floats = [name for name, value in settings_of(self.method).items() if isinstance(value, float)]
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
        method = stored.get("method")  # The stored run may have had another objective.
        return super().complete_identity(stored) | {"method": method and complete_method(method)}

    def outcome(self, model: Any) -> Outcome:
        learned = {name: jnp.exp(model.logs[name][0]) for name in self.learn}
        backbone = model.backbone if self.train_backbone else model.frozen
        return Outcome(backbone, self.method.replace(**learned))

    def _sampler(self, name: str, dataset: Dataset, seed: int) -> Sampler:
        protocol = Protocol(f"{self.ways}way{self.shots}shot", self.ways, self.ways, self.shots, self.queries)
        return Sampler(name, dataset, protocol, seed)
