"""Task-specific adapters: a 1 x 1 convolution beside each 3 x 3 convolution of a backbone."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.adaptation import LinearHead, adadelta, descend
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import IMAGES, Features, Images
from ifr_jax.core.prototypes import support_loss
from ifr_jax.core.support import Support
from ifr_jax.core.tuning import LayerPath, Weights, backbone_of, embed_in_blocks, find_layers, weight_name, wrap_layers
from ifr_jax.errors import InputError
from ifr_jax.fields import static, weights
from ifr_jax.methods.registry import register
from ifr_jax.runtime.kernels import multiply_positions

Adapters: TypeAlias = list[Float[Array, "_inputs _outputs"]]
"""A matrix for each adapted convolution, in the order of their paths."""

Convolutions: TypeAlias = Mapping[LayerPath, nnx.Conv]

_INIT_SCALE = 1e-4
_ADAPTED_KERNEL = (3, 3)


class TSAState(NamedTuple):
    """The adapters, and the classifier."""

    adapters: Adapters
    head: LinearHead


@register("tsa")
class TSA(Method):
    """TSA, `tsa`, which learns small adapters inside a convolutional backbone.

    It is from [Cross-domain Few-shot Learning with Task-specific Adapters](https://arxiv.org/abs/2107.00358) (Li, Liu
    and Bilen, CVPR 2022).

    Each padded, ungrouped 3 x 3 `nnx.Conv` gains a 1 x 1 convolution beside it, which starts at 1e-4 times the
    identity. A backbone that has none is refused. Adadelta trains the adapters and `URL`'s matrix on URL's loss.

    To differentiate by the rates and not by the backbone's weights, call `for_backbone` inside the loss.

    Attributes:
        adapter_learning_rate: The adapters' rate. The authors use a tenth of both rates on domains that the backbone
            was trained on. Default: `0.5`.
        learning_rate: The matrix's rate. Default: `1.0`.
        num_steps: The number of Adadelta steps. Default: `40`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Support, load_backbone, methods
        >>> images = np.random.default_rng(0).normal(size=(2, 32, 32, 3))
        >>> method = methods.TSA(num_steps=1).for_backbone(load_backbone())
        >>> state = method.fit(Support(images, labels=[0, 1], num_classes=2))
        >>> method.predict(state, images).argmax(axis=1).tolist()
        [0, 1]
    """

    adapter_learning_rate: float = 0.5
    learning_rate: float = 1.0
    num_steps: int = static(40)
    backbone: Any = weights()

    @property
    def needs(self) -> Needs:
        return Needs(IMAGES)

    def for_backbone(self, backbone: Any) -> "TSA":
        if not find_layers(backbone, takes_adapter):
            raise InputError("TSA adapts padded, ungrouped 3 x 3 convolutions, and this backbone has none; use 'fast'.")
        return self.replace(backbone=backbone)

    def _fit(self, support: Support, key: PRNGKeyArray) -> TSAState:
        images, convolutions = support.features, self._convolutions()
        quick = self.backbone.for_device(images.shape[1])

        def loss(parameters: tuple[Adapters, Float[Array, "E E"]]) -> tuple[Float[Array, ""], None]:
            adapters, weight = parameters
            return support_loss(self._embed(quick, adapters, images) @ weight, support), None

        adapters = start_adapters(convolutions, images.dtype)
        width = jax.eval_shape(functools.partial(embed_in_blocks, self.backbone), images[:1]).shape[1]
        start = adapters, jnp.eye(width, dtype=images.dtype)
        rates = {"adapters": adadelta(self.adapter_learning_rate), "weight": adadelta(self.learning_rate)}
        optimizer = optax.partition(rates, ("adapters", "weight"))
        (adapters, weight), _ = descend(loss, start, optimizer, self.num_steps)
        # Outside a gradient the quick network has no forward derivative, and one pass does not repay its compilation.
        vectors = self._embed(self.backbone, adapters, images)
        return TSAState(adapters, LinearHead.of(weight, vectors, support))

    def _predict(self, learned: TSAState, features: Features) -> Float[Array, "Q K"]:
        return learned.head.logits(self._embed(self.backbone, learned.adapters, IMAGES.of(features)))

    def _embed(self, network: Any, adapters: Adapters, images: Images) -> Float[Array, "N E"]:
        return embed_in_blocks(with_adapters(network, self._convolutions(), adapters), images)

    def _convolutions(self) -> Convolutions:
        return find_layers(backbone_of(self), takes_adapter)


class AdaptedConvolution(nnx.Module):
    """A convolution, plus a 1 x 1 convolution of the same stride."""

    def __init__(self, conv: Any, adapter: Float[Array, "C D"], stride: int) -> None:
        self.conv, self.adapter, self.stride = conv, nnx.data(adapter), stride

    def __call__(self, maps: Float[Array, "N H W C"]) -> Float[Array, "N h w D"]:
        return self.conv(maps) + multiply_positions(maps, self.adapter, self.stride)


def takes_adapter(layer: Any) -> bool:
    """Tells whether this is a full 3 x 3 convolution with an output for each position that its stride reaches."""
    is_3_by_3 = isinstance(layer, nnx.Conv) and tuple(layer.kernel_size) == _ADAPTED_KERNEL
    return is_3_by_3 and layer.padding in (1, "SAME") and layer.feature_group_count == 1


def can_fold_adapter(layer: Any) -> bool:
    """Tells whether a layer's adapter can be added to its kernel's centre. With a stride, "SAME" may shift that."""
    return takes_adapter(layer) and (layer.padding == 1 or _stride(layer) == 1)


def start_adapters(convolutions: Convolutions, dtype: DTypeLike) -> Adapters:
    """Returns each convolution's first adapter, which is 1e-4 times the identity."""
    return [_INIT_SCALE * jnp.eye(conv.in_features, conv.out_features, dtype=dtype) for conv in convolutions.values()]


def with_adapters(network: Any, convolutions: Convolutions, adapters: Adapters) -> Any:
    """Returns a copy of a backbone, or of its quickest form, with the adapters in place."""
    wrappers = {
        path: functools.partial(AdaptedConvolution, adapter=adapter, stride=_stride(conv))
        for (path, conv), adapter in zip(convolutions.items(), adapters, strict=True)
    }
    return wrap_layers(network, wrappers)


def fold_adapters(convolutions: Convolutions, adapters: Adapters) -> Weights:
    """Returns each kernel with its adapter added to the centre, which gives the same maps without the adapter."""
    return {
        weight_name(*path, "kernel"): conv.kernel[...].at[1, 1].add(adapter)
        for (path, conv), adapter in zip(convolutions.items(), adapters, strict=True)
    }


def _stride(conv: nnx.Conv) -> int:
    return int(np.max(conv.strides or 1))
