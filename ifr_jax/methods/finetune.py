"""Fine-tuning the backbone on the support.

It may learn only changes of low rank to the kernels (LoRA; Hu et al., ICLR 2022). It distorts the images anew at each
step (DiffAugment; Zhao et al., 2020).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ifr_jax.core.adaptation import adam, follow
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import IMAGES, Features, Images
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits, cross_entropy
from ifr_jax.core.support import Support, keys_for
from ifr_jax.core.tuning import (
    LayerPath,
    Weights,
    backbone_of,
    blocking,
    embed_in_blocks,
    embed_tuned,
    find_layers,
    weight_name,
    weights_in,
    with_weights,
    wrap_layers,
)
from ifr_jax.errors import InputError
from ifr_jax.fields import static, weights
from ifr_jax.methods.registry import register
from ifr_jax.runtime.kernels import sum_over_blocks

_PROBABILITY = 0.9
_MAX_SHIFT = 0.125  # Of the image's side.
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
        start: Any = start_changes(backbone, self.rank, start_key) if is_lora else weights_in(self._layers())
        apply: Callable[[Any, Any], Any] = with_changes if is_lora else with_weights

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
        changed = fold_changes(backbone, learned) if is_lora else learned
        return FinetuneState(changed, class_means(embed_tuned(backbone, changed, images), support))

    def _predict(self, learned: FinetuneState, features: Features) -> Float[Array, "Q K"]:
        return cosine_logits(embed_tuned(self.backbone, learned.weights, IMAGES.of(features)), learned.prototypes)

    def _layers(self) -> dict[Any, Any]:
        if self.tuned == "norms":
            return find_layers(self.backbone, lambda layer: isinstance(layer, _NORMS))
        return layers_with_kernels(self.backbone) if self.tuned == "lora" else {(): self.backbone}


def _loss(vectors: Float[Array, "M E"], support: Support) -> Float[Array, ""]:
    """Returns the loss, given the vectors of the clean images and after them those of any distorted ones."""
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


class Distortion(NamedTuple):
    """What happens to one image: an offset of its values, two factors, and the rows and columns that it moves by."""

    brightness: Float[Array, ""]
    saturation: Float[Array, ""]
    contrast: Float[Array, ""]
    shift: Int[Array, " 2"]

    @classmethod
    def draw(cls, key: PRNGKeyArray, side: int) -> "Distortion":
        colour_key, shift_key = jax.random.split(key)
        brightness, saturation, contrast = jax.random.uniform(colour_key, (3,), jnp.float32)
        shift = jax.random.randint(shift_key, (2,), -_max_shift(side), _max_shift(side) + 1, jnp.int32)
        return cls(brightness - 0.5, 2 * saturation, contrast + 0.5, shift)

    def __call__(self, image: Float[Array, "H W C"]) -> Float[Array, "H W C"]:
        x = image + self.brightness
        grey = x.mean(axis=2, keepdims=True)
        x = grey + self.saturation * (x - grey)
        x = x.mean() + self.contrast * (x - x.mean())
        border = _max_shift(len(image))
        framed = jnp.pad(x, ((border, border), (border, border), (0, 0)))
        return jax.lax.dynamic_slice(framed, jnp.pad(border + self.shift, (0, 1)), image.shape)


def distort(key: PRNGKeyArray, images: Images, mask: Bool[Array, " N"]) -> Images:
    """Nine times in ten, distorts each image in its own way, and half the time mirrors them all."""
    choice_key, images_key = jax.random.split(key)
    is_distorted, is_mirrored = jax.random.uniform(choice_key, (2,), jnp.float32) < jnp.array([_PROBABILITY, 0.5])
    distortions = jax.vmap(Distortion.draw, (0, None))(keys_for(images_key, mask), images.shape[1])
    mirrored = jnp.where(is_mirrored, images[:, :, ::-1], images)
    return jnp.where(is_distorted, jax.vmap(Distortion.__call__)(distortions, mirrored), images)


def _max_shift(side: int) -> int:
    return int(side * _MAX_SHIFT + 0.5)


class LowRank(NamedTuple):
    """A change of down x up to a kernel. A convolution's inputs are all those of its window."""

    down: Float[Array, "inputs rank"]
    up: Float[Array, "rank outputs"]

    def added_to(self, kernel: Float[Array, "*window outputs"]) -> Float[Array, "*window outputs"]:
        return kernel + (self.down @ self.up).reshape(kernel.shape)


class LowRankDense(nnx.Module):
    """A dense layer with the change beside it, whose gradient needs none for the whole kernel."""

    def __init__(self, dense: nnx.Linear, change: LowRank) -> None:
        self.dense, self.change = dense, nnx.data(change)

    def __call__(self, x: Float[Array, "*rows C"]) -> Float[Array, "*rows D"]:
        return self.dense(x) + x @ self.change.down @ self.change.up

    @property
    def kernel(self) -> Float[Array, "C D"]:
        """For a module that reads the layer's parameters and does not call it."""
        return self.change.added_to(self.dense.kernel[...])

    @property
    def bias(self) -> Any:
        return self.dense.bias


def layers_with_kernels(network: Any) -> dict[LayerPath, Any]:
    """Returns the dense layers and the convolutions."""
    return find_layers(network, lambda layer: isinstance(layer, nnx.Linear | nnx.Conv))


def start_changes(network: Any, rank: int, key: PRNGKeyArray) -> dict[LayerPath, LowRank]:
    """Returns changes that are zero: `down` is uniform within one over the root of its inputs, and `up` is zero."""
    kernels = {path: layer.kernel[...] for path, layer in layers_with_kernels(network).items()}
    sizes = [math.prod(kernel.shape[:-1]) for kernel in kernels.values()]
    draws = jax.lax.split(jax.random.uniform(key, (sum(sizes), rank), jnp.float32, -1, 1), sizes)
    return {
        path: LowRank(draw.astype(kernel.dtype) / len(draw) ** 0.5, jnp.zeros((rank, kernel.shape[-1]), kernel.dtype))
        for (path, kernel), draw in zip(kernels.items(), draws, strict=True)
    }


def fold_changes(network: Any, changes: dict[LayerPath, LowRank]) -> Weights:
    """Returns the changed kernels."""
    layers = layers_with_kernels(network)
    return {weight_name(*path, "kernel"): change.added_to(layers[path].kernel[...]) for path, change in changes.items()}


def with_changes(network: Any, changes: dict[LayerPath, LowRank]) -> Any:
    """Returns a copy of the network that is quick to differentiate by the changes."""
    dense = find_layers(network, lambda layer: isinstance(layer, nnx.Linear))
    folded = fold_changes(network, {path: change for path, change in changes.items() if path not in dense})
    wrappers = {path: functools.partial(LowRankDense, change=changes[path]) for path in dense}
    return wrap_layers(with_weights(network, folded), wrappers)
