"""Scales and shifts inside a ViT, trained on a proxy-anchor loss."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ifr_jax.core.adaptation import descend, nadam
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import IMAGES, Features, Outputs
from ifr_jax.core.prototypes import Prototypes, class_means, cosine_logits, unit
from ifr_jax.core.support import EXCLUDED, Support, keys_for, masked_mean
from ifr_jax.core.tuning import (
    LayerPath,
    Weights,
    backbone_of,
    embed_in_blocks,
    embed_tuned,
    find_layers,
    run_frozen_part,
    weight_name,
    wrap_layers,
)
from ifr_jax.errors import InputError
from ifr_jax.fields import static, weights
from ifr_jax.methods.registry import register

_TUNED_IN_A_BLOCK = (("norm1",), ("attn", "qkv"), ("attn", "proj"), ("norm2",), ("mlp", "fc1"), ("mlp", "fc2"))


class DIPAState(NamedTuple):
    """The layers' parameters with their scales and shifts folded in, and the classifier."""

    weights: Weights
    prototypes: Prototypes


class Affine(NamedTuple):
    """A scale and a shift for each of a layer's outputs."""

    scale: Float[Array, " D"]
    shift: Float[Array, " D"]


class ScaledLayer(nnx.Module):
    """A layer, and then a scale and a shift. Its gradient, unlike that of a folded layer, needs none for the kernel."""

    def __init__(self, layer: Any, affine: Affine) -> None:
        self.layer, self.affine = layer, nnx.data(affine)

    def __call__(self, x: Float[Array, "*rows C"]) -> Float[Array, "*rows D"]:
        return self.layer(x) * self.affine.scale + self.affine.shift


@register("dipa")
class DIPA(Method):
    """DIPA, `dipa`, which learns scales and shifts inside a ViT.

    It is from [Discriminative Sample-Guided and Parameter-Efficient Feature Space Adaptation for Cross-Domain Few-Shot
    Learning](https://arxiv.org/abs/2403.04492) (Perera and Halgamuge, CVPR 2024).

        f(x) = the last blocks' class tokens, joined, at unit length;   logit_k(x) = 10 cos(f(x), mean of class k)

    A scale and a shift follow each norm and dense layer of the last blocks. NAdam trains them, and a random anchor for
    each class. With s the cosine between an image and a class's anchor, the loss is the mean over classes of

        log(1 + sum over its images of exp(a (m - s))) + log(1 + sum over the others of exp(a (m + s)))

    The earlier blocks run only once, and what was learned ends folded into the layers. A ViT with no class token gives
    its one pooled vector as f.

    Attributes:
        learning_rate: The rate of the scales and shifts. Default: `0.005`.
        anchor_learning_rate: The rate of the anchors. Default: `5.0`.
        sharpness: a in the loss. Default: `32.0`.
        margin: m in the loss. Default: `0.1`.
        num_tuned: How many of the last blocks are tuned, if there are so many. The authors tune 7 on domains that the
            backbone was trained on. Default: `9`.
        num_joined: How many of the last blocks give their class token. Default: `4`.
        num_steps: The number of NAdam steps. Default: `80`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, load_backbone, methods
        >>> images = np.random.default_rng(0).normal(size=(2, 28, 28, 3))
        >>> method = methods.DIPA(num_steps=1).for_backbone(load_backbone("accurate"))
        >>> state = method.fit(Support(images, labels=[0, 1], num_classes=2))
        >>> method.predict(state, images).argmax(axis=1).tolist()
        [0, 1]
    """

    learning_rate: float = 5e-3
    anchor_learning_rate: float = 5.0
    sharpness: float = 32.0
    margin: float = 0.1
    num_tuned: int = static(9, minimum=1)
    num_joined: int = static(4, minimum=1)
    num_steps: int = static(80)
    backbone: Any = weights()

    @property
    def needs(self) -> Needs:
        return Needs(IMAGES)

    def for_backbone(self, backbone: Any) -> "DIPA":
        method = self.replace(backbone=backbone)
        if not method._layers():
            raise InputError("DIPA tunes the blocks of one ViT, and this backbone is not one; use 'accurate'.")
        return method

    def _fit(self, support: Support, key: PRNGKeyArray) -> DIPAState:
        layers, present = self._layers(), support.members.any(axis=1)
        first = max(0, len(self.backbone.blocks_in_order) - max(self.num_tuned, self.num_joined))
        tokens = run_frozen_part(self.backbone, support.features, first)

        def embed(affines: list[Affine]) -> Float[Array, "N E"]:
            wrappers = [functools.partial(ScaledLayer, affine=affine) for affine in affines]
            network = wrap_layers(self.backbone, dict(zip(layers, wrappers, strict=True)))
            return embed_in_blocks(network, tokens, first, self._join)

        def loss(parameters: tuple[list[Affine], Float[Array, "K E"]]) -> tuple[Float[Array, ""], None]:
            affines, anchors = parameters
            cosines = unit(anchors) @ embed(affines).T
            pulls = _soft_hinge(self.sharpness * (self.margin - cosines), support.members)
            pushes = _soft_hinge(self.sharpness * (self.margin + cosines), ~support.members & support.mask)
            return masked_mean(pulls + pushes, present), None

        affines = [Affine(jnp.ones_like(layer.bias[...]), jnp.zeros_like(layer.bias[...])) for layer in layers.values()]
        anchors = _random_anchors(key, present, jax.eval_shape(embed, affines).shape[1]).astype(tokens.dtype)
        optimizers = {"affines": nadam(self.learning_rate), "anchors": nadam(self.anchor_learning_rate)}
        optimizer = optax.partition(optimizers, ("affines", "anchors"))
        (affines, _), _ = descend(loss, (affines, anchors), optimizer, self.num_steps)
        return DIPAState(_fold(layers, affines), class_means(embed(affines), support))

    def _predict(self, learned: DIPAState, features: Features) -> Float[Array, "Q K"]:
        vectors = embed_tuned(self.backbone, learned.weights, IMAGES.of(features), read=self._join)
        return cosine_logits(vectors, learned.prototypes)

    def _join(self, outputs: Outputs) -> Float[Array, "N E"]:
        summaries = [stage.summary for stage in outputs.stages[-self.num_joined :] if stage.summary is not None]
        return unit(jnp.hstack(summaries))

    def _layers(self) -> dict[LayerPath, Any]:
        found = find_layers(backbone_of(self), lambda layer: isinstance(layer, nnx.Linear | nnx.LayerNorm))
        blocks = self.backbone.blocks_in_order[-self.num_tuned :]
        wanted = [(*block, *inner) for block in blocks for inner in _TUNED_IN_A_BLOCK]
        return {path: found[path] for path in wanted if path in found}


def _random_anchors(key: PRNGKeyArray, present: Bool[Array, " K"], width: int) -> Float[Array, "K E"]:
    """Draws with a variance of 2 over the number of classes, as the authors do."""
    normal = jax.vmap(lambda own: jax.random.normal(own, (width,), jnp.float32))(keys_for(key, present))
    return normal * jnp.sqrt(2 / present.sum(dtype=jnp.float32))


def _soft_hinge(excesses: Float[Array, "K N"], counts: Bool[Array, "K N"]) -> Float[Array, " K"]:
    """Returns log(1 + the sum of exp over the images that count)."""
    return jax.nn.softplus(jax.nn.logsumexp(jnp.where(counts, excesses, EXCLUDED), axis=1))


def _fold(layers: dict[LayerPath, Any], affines: list[Affine]) -> Weights:
    folded = {}
    for (path, layer), (scale, shift) in zip(layers.items(), affines, strict=True):
        factor = "kernel" if isinstance(layer, nnx.Linear) else "scale"
        folded[weight_name(*path, factor)] = getattr(layer, factor)[...] * scale
        folded[weight_name(*path, "bias")] = layer.bias[...] * scale + shift
    return folded
