"""What every method is: an immutable pytree of hyperparameters with a pure `fit` and `predict`."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.core.masking import zero_padding
from ifr_jax.core.representations import Features, Representation, num_channels
from ifr_jax.core.support import Support, checked, is_concrete, without_padding

AUGMENTATIONS = ("crop", "color_jitter", "grayscale", "flip")


class Needs(NamedTuple):
    """What a method reads of each image. Nothing more is computed, cached or moved for it."""

    representation: Representation
    num_views: int = 0
    augmentations: tuple[str, ...] = AUGMENTATIONS


class Fitted(struct.PyTreeNode):
    """What `fit` returns: a pytree of whatever the method learned, for that method alone to read."""

    learned: Any
    num_channels: int = struct.field(pytree_node=False)


class Method(struct.PyTreeNode, abc.ABC):
    """A few-shot classifier, written for one episode. Callers add `jit`, `vmap` and `grad`.

    Float fields are leaves, so they can be differentiated and a new value compiles nothing. Counts and
    switches are static. A subclass writes `_fit` and `_predict`, and receives floating-point arrays whose
    padding is zero; it must still keep padded images out of every mean and softmax.
    """

    @property
    def needs(self) -> Needs:
        """What `fit` and `predict` read."""
        return Needs(Representation.POOLED)

    @property
    def path(self) -> str | None:
        """Which computation runs, for a method that has several."""
        return None

    def for_backbone(self, backbone: object) -> "Method":
        """Returns the method with what it takes from a backbone, such as a learned temperature or the weights.

        This runs once, on the host. A setting that the user chose stays.
        """
        return self

    def specialize(self, support: Support) -> "Method":
        """Returns a method with the same logits on this support, and perhaps smaller needs.

        This runs on the host, before `jit`. It needs no views, and no more of the features than their
        moments. The support may decide the result's static structure, but not its leaves.
        """
        return self

    def fit(self, support: Support, key: jax.Array | None = None) -> Fitted:
        """Adapts to a support set, specialising first if it is concrete.

        Args:
            support: The labelled images.
            key: For methods with a random start; `jax.random.key(0)` by default.
        """
        check_hyperparameters(self)
        support = checked(support)
        method = jax.tree.map(lambda x: float(x) if isinstance(x, int) else x, self.specialize(support))
        if method.needs.num_views == 0:
            support = support.replace(views=None)
        elif support.views is None or len(support.views) == 0:
            raise InputError(
                f"{type(self).__name__} needs augmented views here; pass Support(..., views=maps) with shape "
                "[V, N, H, W, C]. Under jit, vmap or grad, a shortcut must be chosen first with specialize()."
            )
        return _fit(method, support, key)

    def predict(self, state: Fitted, features: Features) -> jax.Array:
        """Returns logits [Q, K] for query features in the support's form.

        No query affects another. One that is not finite gets NaN logits and spoils no gradient.
        """
        Representation.held_by(features)
        if num_channels(features) != state.num_channels:
            raise InputError(
                f"The queries have {num_channels(features)} channels and the support had "
                f"{state.num_channels}; embed both with one backbone, channels last."
            )
        return _predict(self, state, features)

    @abc.abstractmethod
    def _fit(self, support: Support, key: jax.Array) -> Any: ...

    @abc.abstractmethod
    def _predict(self, learned: Any, features: Features) -> jax.Array: ...


def static(default: Any) -> Any:
    """Declares a field that is part of the compiled program, not an input to it."""
    return struct.field(pytree_node=False, default=default)


def weights() -> Any:
    """Declares a field that `for_backbone` fills. It is an input to the compiled program, but no hyperparameter."""
    return struct.field(default=None, repr=False, compare=False, metadata={"weights": True})


def hyperparameters(method: Method) -> dict[str, Any]:
    """Returns the fields that a user sets, by name."""
    fields = (field for field in dataclasses.fields(method) if not field.metadata.get("weights"))
    return {field.name: getattr(method, field.name) for field in fields}


def check_augmentations(names: tuple[str, ...]) -> None:
    """Refuses anything but a tuple of known augmentations."""
    if not isinstance(names, tuple):
        raise InputError(f"augmentations must be a tuple such as ('crop', 'flip'), not {names!r}.")
    for name in names:
        check_choice("augmentation", name, AUGMENTATIONS)


def check_hyperparameters(method: Method) -> None:
    """Refuses a negative or non-finite float field.

    This cannot happen on construction, because a gradient or an `in_axes` is an instance too.
    """
    for field in dataclasses.fields(method):
        value, is_leaf = getattr(method, field.name), field.metadata.get("pytree_node", True)
        if is_leaf and not field.metadata.get("weights") and is_concrete(value):
            is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiu"
            if not (is_number and 0 <= float(value) < math.inf):
                raise InputError(f"{field.name} must be a finite number of at least 0, not {value!r}.")


def _in_precision_of(features: Features, tree: Any) -> Any:
    dtype = jnp.promote_types(jnp.result_type(*jax.tree.leaves(features)), jnp.float32)
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)


@jax.jit
def _fit(method: Method, support: Support, key: jax.Array | None) -> Fitted:
    method, features, views = _in_precision_of(support.features, (method, support.features, support.views))
    support = without_padding(support.replace(features=features, views=views))
    support = support.replace(features=method.needs.representation.of(support.features))
    learned = method._fit(support, jax.random.key(0) if key is None else key)
    return Fitted(learned, num_channels(features))


@jax.jit
def _predict(method: Method, state: Fitted, features: Features) -> jax.Array:
    method, features = _in_precision_of(features, (method, features))
    finite = jnp.stack([jnp.isfinite(x).all(axis=range(1, x.ndim)) for x in jax.tree.leaves(features)]).all(0)
    logits = method._predict(state.learned, zero_padding(features, finite))
    return jnp.where(finite[:, None], logits, jnp.nan)
