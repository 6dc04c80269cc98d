"""Task-specific adapters under CoPA's head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import LinearHead, adam, descend
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import IMAGES, Features
from ifr_jax.core.support import Support
from ifr_jax.core.tuning import (
    Weights,
    backbone_of,
    embed_in_blocks,
    embed_tuned,
    find_layers,
    first_tuned_block,
    run_frozen_part,
)
from ifr_jax.errors import InputError
from ifr_jax.fields import static, weights
from ifr_jax.methods.copa import CoPAWeights
from ifr_jax.methods.registry import register
from ifr_jax.methods.tsa import Adapters, Convolutions, can_fold_adapter, fold_adapters, start_adapters, with_adapters


class CoPATSAState(NamedTuple):
    """The kernels with their adapters folded in, and the classifier."""

    weights: Weights
    head: LinearHead


@register("copa_tsa")
class CoPATSA(Method):
    """CoPA + TSA, `copa_tsa`: Adam trains `TSA`'s adapters and `CoPA`'s two matrices on CoPA's loss.

    It is from [Mind the Gap Between Prototypes and Images in Cross-domain Finetuning](https://arxiv.org/abs/2410.12474)
    (Tian et al., NeurIPS 2024).

    The blocks before the first adapter run only once. The adapters end folded into the kernels, so prediction runs the
    same layers as the frozen backbone does.

    Attributes:
        adapter_learning_rate: The adapters' rate. The authors use 2.5e-3 for Traffic Sign, MNIST and CIFAR. Default:
            `0.0001`.
        learning_rate: The matrices' rate. The authors use 5e-3 for those datasets, and a tenth of both rates with one
            shot. Default: `0.001`.
        weight_decay: The authors use none for Traffic Sign and MNIST. Default: `0.1`.
        layers: The names of the parts of the backbone that get adapters. Name none to adapt all of it, as a network
            needs whose parts have other names than a ResNet's. Default: `("layer2", "layer3")`.
        num_steps: The number of Adam steps. Default: `40`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, load_backbone, methods
        >>> images = np.random.default_rng(0).normal(size=(2, 32, 32, 3))
        >>> method = methods.CoPATSA(num_steps=1).for_backbone(load_backbone())
        >>> state = method.fit(Support(images, labels=[0, 1], num_classes=2))
        >>> method.predict(state, images).argmax(axis=1).tolist()
        [0, 1]
    """

    adapter_learning_rate: float = 1e-4
    learning_rate: float = 1e-3
    weight_decay: float = 0.1
    layers: tuple[str, ...] = static(("layer2", "layer3"))
    num_steps: int = static(40)
    backbone: Any = weights()

    @property
    def needs(self) -> Needs:
        return Needs(IMAGES)

    def for_backbone(self, backbone: Any) -> "CoPATSA":
        adaptable = find_layers(backbone, can_fold_adapter)
        if not adaptable:
            raise InputError("CoPATSA adapts padded 3 x 3 convolutions, and this backbone has none; use 'fast'.")
        if unknown := set(self.layers) - {name for path in adaptable for name in path}:
            raise InputError(
                f"This backbone has no 3 x 3 convolution in {', '.join(sorted(unknown))}; set the layers of copa_tsa "
                "to other names, or to none to adapt it all."
            )
        return self.replace(backbone=backbone)

    def _fit(self, support: Support, key: PRNGKeyArray) -> CoPATSAState:
        images, convolutions = support.features, self._convolutions()
        quick, first = self.backbone.for_device(images.shape[1]), first_tuned_block(self.backbone, convolutions)
        hidden = run_frozen_part(quick, images, first)

        def embed(adapters: Adapters) -> Float[Array, "N E"]:
            return embed_in_blocks(with_adapters(quick, convolutions, adapters), hidden, first)

        def loss(parameters: tuple[Adapters, CoPAWeights]) -> tuple[Float[Array, ""], None]:
            adapters, matrices = parameters
            return matrices.loss(embed(adapters), support), None

        adapters = start_adapters(convolutions, images.dtype)
        identity = jnp.eye(jax.eval_shape(embed, adapters).shape[1], dtype=images.dtype)
        optimizers = {
            "adapters": adam(self.adapter_learning_rate, self.weight_decay),
            "matrices": adam(self.learning_rate, self.weight_decay),
        }
        optimizer = optax.partition(optimizers, ("adapters", "matrices"))
        (adapters, matrices), _ = descend(loss, (adapters, CoPAWeights(identity, identity)), optimizer, self.num_steps)
        return CoPATSAState(fold_adapters(convolutions, adapters), matrices.head(embed(adapters), support))

    def _predict(self, learned: CoPATSAState, features: Features) -> Float[Array, "Q K"]:
        return learned.head.logits(embed_tuned(self.backbone, learned.weights, IMAGES.of(features)))

    def _convolutions(self) -> Convolutions:
        adaptable = find_layers(backbone_of(self), can_fold_adapter)
        return {path: conv for path, conv in adaptable.items() if not self.layers or set(path) & set(self.layers)}
