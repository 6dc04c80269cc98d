"""Fine-tuning the backbone on the support."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import adam, follow
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits, cross_entropy
from ifr_jax.core.readouts import IMAGES
from ifr_jax.core.shapes import Features, Images
from ifr_jax.core.support import Support
from ifr_jax.core.tuning import (
    Weights,
    backbone_of,
    blocking,
    embed_in_blocks,
    embed_tuned,
    find_layers,
    weights_in,
    with_weights,
)
from ifr_jax.errors import InputError
from ifr_jax.fields import static, weights
from ifr_jax.methods import lora
from ifr_jax.methods.distortion import distort
from ifr_jax.methods.registry import register
from ifr_jax.runtime.blocks import sum_over_blocks

_NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.LayerNorm, nnx.RMSNorm)


class FinetuneState(NamedTuple):
    """The parameters that changed, and the classifier."""

    weights: Weights
    prototypes: Prototypes


@register("finetune")
class Finetune(Method):
    """Fine-tuning, `finetune`, which trains the backbone itself on the support.

    It is the last stage of [Pushing the Limits of Simple Pipelines for Few-Shot
    Learning](https://arxiv.org/abs/2204.07305) (PMF; Hu et al., CVPR 2022).

        logit_k(x) = 10 cos(f(x), mean of f over class k)

    Adam trains the backbone f on the cross-entropy of distorted support images against the means of the clean ones.
    Batch norms keep their statistics.

    Attributes:
        learning_rate: Results depend on it. The authors choose among 0, 1e-4, 1e-3 and 1e-2 on validation episodes.
            Default: `0.0001`.
        tuned: "all" trains every parameter, as in the paper, and "norms" only those of the norms. "lora" changes every
            kernel by a matrix of low rank, which ends folded into it. Default: `"all"`.
        rank: The rank of those changes. Default: `4`.
        augment: Whether to distort the images by colour, a shift and a mirror, drawn anew at each step. Default:
            `True`.
        num_steps: The number of Adam steps. Default: `40`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, load_backbone, methods
        >>> images = np.random.default_rng(0).normal(size=(2, 32, 32, 3))
        >>> method = methods.Finetune(tuned="norms", num_steps=1).for_backbone(load_backbone())
        >>> state = method.fit(Support(images, labels=[0, 1], num_classes=2))
        >>> method.predict(state, images).argmax(axis=1).tolist()
        [0, 1]
    """

    learning_rate: float = 1e-4
    tuned: str = static("all", choices=("all", "norms", "lora"))
    rank: int = static(4, minimum=1)
    augment: bool = static(True)
    num_steps: int = static(40)
    backbone: Any = weights()

    @property
    def needs(self) -> Needs:
        return Needs(IMAGES)

    def for_backbone(self, backbone: Any) -> "Finetune":
        method = self.replace(backbone=backbone)
        if not method._layers():
            raise InputError(f"This backbone has no layer for tuned={self.tuned} to change; use tuned=all.")
        return method

    def _fit(self, support: Support, key: PRNGKeyArray) -> FinetuneState:
        images, backbone = support.features, backbone_of(self)
        start_key, steps_key = jax.random.split(key)
        is_lora = self.tuned == "lora"
        start: Any = lora.start_changes(backbone, self.rank, start_key) if is_lora else weights_in(self._layers())
        apply: Callable[[Any, Any], Any] = lora.with_changes if is_lora else with_weights

        def embed(parameters: Any, images: Images) -> Float[Array, "_ E"]:
            return embed_in_blocks(apply(backbone, parameters).for_tuning(images.shape[1]), images)

        def gradient(parameters: Any, key: PRNGKeyArray) -> tuple[Any, None]:
            both = jnp.concatenate([images, distort(key, images, support.mask)]) if self.augment else images
            size = blocking(backbone.outputs, both).size
            if self.augment and size < len(both):
                return _gradient_in_blocks(embed, parameters, support, both[len(images) :], size), None
            return jax.grad(lambda parameters: _loss(embed(parameters, both), support))(parameters), None

        keys = jax.random.split(steps_key, self.num_steps)
        learned, _ = follow(gradient, start, adam(self.learning_rate), self.num_steps, keys)
        changed = lora.fold_changes(backbone, learned) if is_lora else learned
        return FinetuneState(changed, class_means(embed_tuned(backbone, changed, images), support))

    def _predict(self, learned: FinetuneState, features: Features) -> Float[Array, "Q K"]:
        return cosine_logits(embed_tuned(self.backbone, learned.weights, IMAGES.of(features)), learned.prototypes)

    def _layers(self) -> dict[Any, Any]:
        if self.tuned == "norms":
            return find_layers(self.backbone, lambda layer: isinstance(layer, _NORMS))
        return lora.layers_with_kernels(self.backbone) if self.tuned == "lora" else {(): self.backbone}


def _loss(vectors: Float[Array, "M E"], support: Support) -> Float[Array, ""]:
    """Takes the vectors of the clean images, and after them those of any distorted ones."""
    clean, distorted = vectors[: len(support.labels)], vectors[-len(support.labels) :]
    return cross_entropy(cosine_logits(distorted, class_means(clean, support)), support)


def _gradient_in_blocks(
    embed: Callable[[Any, Images], Array], parameters: Any, support: Support, distorted: Images, size: int
) -> Any:
    """Returns the gradient of `_loss`. Given the means, a distorted image's term needs no other, so it runs once."""
    present, targets = support.members.any(axis=1), support.members.T.astype(distorted.dtype) / support.mask.sum()

    def find_means(parameters: Any) -> Float[Array, "K E"]:
        return class_means(embed(parameters, support.features), support).vectors

    def loss(parameters: Any, means: Float[Array, "K E"], images: Array, targets: Array) -> Float[Array, ""]:
        logits = cosine_logits(embed(parameters, images), Prototypes(means, present))
        return optax.softmax_cross_entropy(logits, targets).sum()

    means, pull_back = jax.vjp(find_means, parameters)
    of_block = functools.partial(jax.grad(loss, argnums=(0, 1)), parameters, means)
    direct, by_means = sum_over_blocks(of_block, distorted, targets, size=size)
    return optax.tree.add(direct, *pull_back(by_means))
