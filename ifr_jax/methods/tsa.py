"""Task-specific adapters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ifr_jax.core.adaptable import Adaptable, tuned
from ifr_jax.core.adaptation import adadelta, descend
from ifr_jax.core.errors import InputError, check_integer
from ifr_jax.core.linear import LinearHead
from ifr_jax.core.method import Method, Needs, static, weights
from ifr_jax.core.prototypes import support_loss
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.support import Support
from ifr_jax.core.tiles import in_blocks

_INIT_SCALE = 1e-4
_BLOCK_VALUES = 32 * 42 * 42 * 64
"""Activations are kept for this much of the stem's output at a time: 32 images, for either ResNet at its own size.
A larger support pays a second forward pass in each step."""


class _Learned(NamedTuple):
    adapters: list[jax.Array]
    head: LinearHead


class TSA(Method):
    """TSA, from "Cross-domain Few-shot Learning with Task-specific Adapters" (Li, Liu and Bilen, CVPR 2022).

    Each 3 x 3 convolution in a ResNet's blocks gains a 1 x 1 convolution beside it, started at 1e-4 times the
    identity. Adadelta trains these and URL's matrix on URL's loss, so every step runs the backbone.

    Its features are normalised images [N, size, size, 3]. `TSA()` holds only hyperparameters, and
    `TSA().for_backbone(backbone)` is ready to fit. To differentiate the former alone, make that call inside the loss.

    Attributes:
        adapter_learning_rate, learning_rate: Of the adapters and of the matrix. The authors use a tenth of each
            on domains that the backbone was trained on.
        num_steps: Adadelta steps, each on the whole support.

    Example:
        >>> from ifr_jax import load_backbone
        >>> method = TSA(num_steps=1).for_backbone(load_backbone())
        >>> images = jax.random.normal(jax.random.key(0), (2, 32, 32, 3))
        >>> method.predict(method.fit(Support(images, labels=[0, 1], num_classes=2)), images).argmax(axis=1).tolist()
        [0, 1]
    """

    adapter_learning_rate: float = 0.5
    learning_rate: float = 1.0
    num_steps: int = static(40)
    backbone: Any = weights()

    def __post_init__(self) -> None:
        check_integer("num_steps", self.num_steps, minimum=0)

    @property
    def needs(self) -> Needs:
        return Needs(Representation.IMAGES)

    def for_backbone(self, backbone: object) -> "TSA":
        if not isinstance(backbone, Adaptable):
            raise InputError(f"TSA adapts a ResNet-18, not a {type(backbone).__name__}; use timm/resnet18.a1_in1k.")
        return self.replace(backbone=backbone)

    def _fit(self, support: Support, key: jax.Array) -> _Learned:
        images = support.features
        size, quick = self._block_size(images), tuned(self.backbone, images.shape[1])
        stems = in_blocks(self.backbone.stem, images, size)

        def embed(backbone: Adaptable, adapters: list[jax.Array]) -> jax.Array:
            return in_blocks(lambda x: backbone.adapted(x, adapters).mean(axis=(1, 2)), stems, size)

        def loss(parameters: tuple[list[jax.Array], jax.Array]) -> tuple[jax.Array, None]:
            adapters, weight = parameters
            return support_loss(embed(quick, adapters) @ weight, support), None

        adapters = [_INIT_SCALE * jnp.eye(i, o, dtype=images.dtype) for i, o in self.backbone.adapter_shapes()]
        weight = jnp.eye(adapters[-1].shape[1], dtype=images.dtype)
        rates = {"adapters": adadelta(self.adapter_learning_rate), "weight": adadelta(self.learning_rate)}
        optimizer = optax.partition(rates, ("adapters", "weight"))
        (adapters, weight), _ = descend(loss, (adapters, weight), optimizer, self.num_steps)
        # Outside a gradient the tuned network has no forward derivative, and one pass does not repay its compilation.
        return _Learned(adapters, LinearHead.of(weight, embed(self.backbone, adapters), support))

    def _predict(self, learned: _Learned, features: Features) -> jax.Array:
        def embed(images: jax.Array) -> jax.Array:
            return self.backbone.adapted(self.backbone.stem(images), learned.adapters).mean(axis=(1, 2))

        images = Representation.IMAGES.of(features)
        return learned.head.logits(in_blocks(embed, images, self._block_size(images)))

    def _block_size(self, images: jax.Array) -> int:
        if self.backbone is None:
            raise InputError("TSA runs the backbone in every step; use TSA().for_backbone(backbone).")
        return max(1, _BLOCK_VALUES // jax.eval_shape(self.backbone.stem, images[:1]).size)
