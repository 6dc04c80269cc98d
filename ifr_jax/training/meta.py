"""The query loss of an episode, and training on it: of the backbone, a method's fields, or both."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone, wrap
from ifr_jax.backbones.joint import check_trainable
from ifr_jax.core.method import Method, Needs, check_trained
from ifr_jax.core.outputs import IMAGES, MAPS, POOLED, Features, Outputs, Readout, is_maps, num_channels
from ifr_jax.core.support import (
    Queries,
    Support,
    is_concrete,
    masked_mean,
    validate_features,
    validate_support,
    without_padding,
    zero_padding,
)
from ifr_jax.data.augmentation import augment
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.features import lacking_input
from ifr_jax.features.embedder import features_of
from ifr_jax.fields import arrays_of, setting, settings_of
from ifr_jax.methods import NCC
from ifr_jax.methods.registry import complete_method, describe_method
from ifr_jax.runtime.devices import device_policy
from ifr_jax.runtime.kernels import in_blocks
from ifr_jax.runtime.precision import callers_precision, full_precision
from ifr_jax.storage.formats import describe
from ifr_jax.training.data import Corpus, FeatureCorpus
from ifr_jax.training.objective import (
    TRAINED,
    Batch,
    Metrics,
    Objective,
    Outcome,
    Time,
    cosine_restarts,
    partition_by_attribute,
    sgd,
)

_MAX_GRADIENT_NORM = 1
_ADAM_EPSILON = 1e-16


@callers_precision()
def episode_loss(
    method: Method,
    backbone: nnx.Module | None,
    support: Support,
    query: Features,
    query_labels: jax.Array,
    key: jax.Array | None = None,
) -> jax.Array:
    """Adapts to the support, and returns the mean cross-entropy of the queries.

    Gradients reach the method's hyperparameters and arrays, the backbone's weights, and the pixels or features. A
    backbone's gradient includes its batch norms' statistics; choose among them with `nnx.split`. The backward pass
    recomputes each adaptation step and each block of images, so it keeps only the adapted weights and optimiser state
    of a step.

    Args:
        method: Under `grad` or `jit` it is not specialised, so IFR is dense.
        backbone: What `load_backbone` returns, or your own module with a `preprocessing`. It decides the pooling.
            With None, the support and the queries are features, as `fit` and `predict` take them.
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
    labels = jnp.asarray(query_labels)
    _check_labels(labels, support.num_classes)
    view_key, fit_key = jax.random.split(jax.random.key(0) if key is None else key)
    if backbone is not None:
        _check_pixels(network := wrap(backbone), support, query, labels)
        method = method.for_backbone(network)
    elif (count := validate_features(query)) != len(labels):
        raise InputError(f"There are {count} queries and {len(labels)} query_labels; give one for each.")

    is_real = labels >= 0
    support, query = without_padding(validate_support(support)), zero_padding(query, is_real)
    if backbone is not None:
        support, query = _embed(network, method.needs, support, query, view_key)
    logits = method.predict(method.fit(support, fit_key, unlabelled=Queries(query, is_real)), query)
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return masked_mean(errors, is_real)


def _embed(network: Backbone, needs: Needs, support: Support, query: jax.Array, key: jax.Array) -> tuple[Support, Any]:
    """Returns the support and the queries with what a method reads in place of their pixels."""

    def embed(pixels: jax.Array, readout: Readout) -> Features:
        size = max(1, device_policy().kept_pixels // (pixels.shape[1] * pixels.shape[2]))
        return in_blocks(lambda block: features_of(network, block, [readout])[0], pixels, size)

    views = None
    if needs.num_views:
        pixels = _draw_views(key, support.features, needs) if support.views is None else support.views
        views = jnp.stack([embed(view, MAPS) for view in pixels])
    support = support.replace(features=embed(support.features, needs.representation), views=views)
    return support, embed(query, needs.representation)


def _draw_views(key: jax.Array, pixels: jax.Array, needs: Needs) -> jax.Array:
    one_view = jax.vmap(functools.partial(augment, names=needs.augmentations))
    keys = jax.random.split(key, (needs.num_views, len(pixels)))
    with full_precision():  # The views are the same at any precision.
        return jax.vmap(one_view, in_axes=(0, None))(keys, pixels)


def _check_labels(labels: jax.Array, num_classes: int) -> None:
    is_unknown = is_concrete(labels) and np.any(np.asarray(labels) >= num_classes)
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or is_unknown:
        raise InputError(f"query_labels must be a list of whole numbers below num_classes, {num_classes}.")


def _check_pixels(backbone: Backbone, support: Support, query: jax.Array, labels: jax.Array) -> None:
    check_trainable(backbone)
    for name, images, count in (("support", support.features, len(support.labels)), ("query", query, len(labels))):
        if jnp.ndim(images) != 4 or (len(images), images.shape[3]) != (count, 3):
            raise InputError(f"The {name} needs pixels of shape [{count}, size, size, 3], not {jnp.shape(images)}.")
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"The {name}'s pixels are {images.dtype}; give floats from 0 to 1.")
        backbone.architecture.check_image_size(images.shape[1])


@dataclasses.dataclass(frozen=True)
class Meta(Objective):
    """The mean query loss of a batch of episodes, of images or of features.

    Attributes:
        method: Its name, or the folder of an earlier run.
        learn: The method's fields to learn: floats as logarithms, and arrays as they are. By default they are its
            `learned_fields`, and any others that hold arrays.
        train_backbone: Whether its weights change. If not, a method that pools has each image embedded once.
        batch_size: Episodes in a step, each from a random dataset, and from one group if that has groups.
        queries: For each class.
        learning_rate, weight_decay, weight_optimizer: For the backbone and the method's arrays. "sgd" is Nesterov's,
            and "adam" is AdamW.
        restart_steps, rate_floor: In each such period, the rates fall along a cosine to this share of themselves.
        hyperparameter_rate, hyperparameter_optimizer: For the floats. "sgd" is Nesterov's without decay; "adam", with
            gradients clipped at 1, suits those that are tiny in one episode and huge in the next.
        batch_statistics: Whether the backbone is in training mode, so that BatchNorm uses and keeps the statistics of
            all a step's images, as random weights need. Otherwise they stay as they are.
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
    weight_optimizer: str = setting("sgd", choices=("sgd", "adam"))
    restart_steps: int = setting(5_000, minimum=1)
    rate_floor: float = 0.25
    hyperparameter_rate: float = 5e-3
    hyperparameter_optimizer: str = setting("sgd", choices=("sgd", "adam"))
    batch_statistics: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        floats = [name for name, value in settings_of(self.method).items() if isinstance(value, float)]
        for name in self.learn:
            check_choice("hyperparameter to learn", name, dict.fromkeys([*floats, *self._usually_learned]))
        if not (self._learned or self.train_backbone):
            raise InputError("There is nothing to train; name hyperparameters in learn, or set train_backbone.")
        needs = self.method.needs
        if self.batch_statistics and (needs.num_views or needs.representation == IMAGES or not self.train_backbone):
            raise InputError("batch_statistics needs train_backbone, and a method that reads no images or views.")

    @property
    def _usually_learned(self) -> tuple[str, ...]:
        own_arrays = [name for name in arrays_of(self.method) if name in settings_of(self.method)]
        return tuple(dict.fromkeys([*self.method.learned_fields, *own_arrays]))

    @property
    def _learned(self) -> tuple[str, ...]:
        return self.learn or self._usually_learned

    @property
    def reads_fixed_vectors(self) -> bool:
        needs, reads_backbone = self.method.needs, type(self.method).for_backbone is not Method.for_backbone
        return needs.representation == POOLED and not (self.train_backbone or needs.num_views or reads_backbone)

    def model(self, backbone: Backbone | None, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        for name, dataset in corpus.datasets.items():
            if (smallest := min(dataset.class_sizes.values())) < self.shots + self.queries:
                raise InputError(f"Dataset {name} has a class of {smallest} images; lower shots or queries.")
            try:
                self._sampler(name, dataset, 0)
            except InputError as error:
                raise InputError(f"Dataset {name} cannot fill {self.ways} ways; lower meta.ways.") from error

        method = self._first_method(backbone, corpus, rngs.params())
        arrays = {name: value for name, value in arrays_of(method).items() if name in self._learned}
        logs = {}
        for name in (name for name in self._learned if name not in arrays):
            if not (getattr(method, name) or 0) > 0:
                raise InputError(f"{name} is learned as a logarithm, so it cannot start at 0; set it higher.")
            logs[name] = nnx.Param(jnp.log(jnp.full(1, getattr(method, name))))
        check_trained(self.method.replace(**arrays, **logs))
        if backbone is not None and self.batch_statistics:
            backbone.train()
        parts = {"logs": nnx.Dict(logs), "arrays": nnx.data(jax.tree.map(nnx.Param, arrays))}
        return nnx.Dict({"backbone" if self.train_backbone else "frozen": backbone, **parts})

    def _first_method(self, backbone: Backbone | None, corpus: Corpus, key: jax.Array) -> Method:
        """Returns the method with a value to start from in every field that can be learned."""
        if backbone is None:
            assert isinstance(corpus, FeatureCorpus)
            if lacking := lacking_input(self.method, corpus.features):
                raise InputError(f"This method needs {lacking}, and the datasets hold only features; give the images.")
            method, outputs = self.method, _as_outputs(corpus.features[:1])
        else:
            method, outputs = self.method.for_backbone(backbone), backbone.output_shapes()
        readout = POOLED if method.needs.representation == IMAGES else method.needs.representation
        width = num_channels(jax.eval_shape(readout.read, outputs))
        return method.for_training(outputs.maps.shape[-1]).initialised(key, width, self.ways)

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
        readout, support_labels = method.needs.representation, np.arange(self.ways).repeat(self.shots)
        images = jax.lax.collapse(batch.images, 0, 2)
        if backbone is None:
            images = readout.read(_as_outputs(images))
        elif self.batch_statistics:  # All the episodes pass through the backbone together.
            (images,) = features_of(backbone, images, [readout])

        def one(model: Any, images: Features, query_labels: jax.Array, key: jax.Array) -> jax.Array:
            backbone, method, _ = self.outcome(model)
            if self.batch_statistics:
                backbone, method = None, method.for_backbone(backbone)
            support = jax.tree.map(lambda x: x[: len(support_labels)], images)
            query = jax.tree.map(lambda x: x[len(support_labels) :], images)
            return episode_loss(method, backbone, Support(support, support_labels, self.ways), query, query_labels, key)

        by_episode = jax.tree.map(lambda x: x.reshape(self.batch_size, -1, *x.shape[1:]), images)
        episodes = by_episode, batch.labels, jax.random.split(key, self.batch_size)
        metrics = {name: getattr(method, name) for name in model.logs}
        if readout == IMAGES and device_policy().uses_cpu_kernels and jax.device_count() == 1:
            return _sum_in_turn(one, model, episodes) / self.batch_size, metrics
        return jax.vmap(functools.partial(one, model))(*episodes).mean(), metrics

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        rate = cosine_restarts(self.learning_rate, self.restart_steps, self.rate_floor)
        own_rate = cosine_restarts(self.hyperparameter_rate, self.restart_steps, self.rate_floor)
        if self.hyperparameter_optimizer == "sgd":
            own = sgd(own_rate, 0.0, nesterov=True)
        else:
            own = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adam(own_rate, eps=_ADAM_EPSILON))
        if self.weight_optimizer == "sgd":
            return partition_by_attribute("logs", own, sgd(rate, self.weight_decay, nesterov=True))
        return partition_by_attribute("logs", own, optax.adamw(rate, weight_decay=self.weight_decay))

    def sizes_to_lower(self) -> str:
        episode = "ways, shots or queries"
        return episode if self.batch_size == 1 else f"batch_size, {episode}"

    def identity(self) -> dict[str, Any]:
        return describe(settings_of(self) | {"method": describe_method(self.method)})

    def complete_identity(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        method = stored.get("method")  # The stored run may have had another objective.
        return super().complete_identity(stored) | {"method": method and complete_method(method)}

    def outcome(self, model: Any) -> Outcome:
        learned = {name: jnp.exp(model.logs[name][0]) for name in model.logs}
        arrays = jax.tree.map(lambda x: x[...], model.arrays, is_leaf=lambda x: isinstance(x, nnx.Param))
        backbone = model.backbone if self.train_backbone else model.frozen
        return Outcome(backbone, self.method.replace(**learned, **arrays))

    def _sampler(self, name: str, dataset: Dataset, seed: int) -> Sampler:
        protocol = Protocol(f"{self.ways}way{self.shots}shot", self.ways, self.ways, self.shots, self.queries)
        return Sampler(name, dataset, protocol, seed)


def _as_outputs(features: Any) -> Outputs:
    """Takes given features for a backbone's maps, and vectors for maps of one position."""
    return Outputs(features if is_maps(features) else features[:, None, None])


def _sum_in_turn(loss: Callable[..., jax.Array], model: Any, episodes: tuple[Any, ...]) -> jax.Array:
    """Sums the episodes' losses, and differentiates each before the next begins, so that it stays in a CPU's cache.

    An episode that tunes weights of its own would gain nothing from a batch.
    """
    graph, (parameters, rest) = nnx.graphdef(model), nnx.state(model, TRAINED, ...)
    fixed = jax.lax.stop_gradient(parameters)

    def add(total: Any, episode: tuple[Any, ...]) -> tuple[Any, None]:
        differentiate = jax.value_and_grad(lambda own: loss(nnx.merge(graph, own, rest, copy=True), *episode))
        return optax.tree.add(total, differentiate(fixed)), None

    zeros: Any = 0.0, optax.tree.zeros_like(fixed)
    (value, gradient), _ = jax.lax.scan(add, zeros, episodes)
    return value + optax.tree.vdot(gradient, optax.tree.sub(parameters, fixed))  # That adds 0, with this gradient.
