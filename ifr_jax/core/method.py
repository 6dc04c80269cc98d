"""What every method is: an immutable pytree of hyperparameters with a pure `fit` and `predict`."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from ifr_jax.core.outputs import IMAGES, POOLED, Features, Outputs, Readout, num_channels
from ifr_jax.core.pytrees import make_distinct_pytree
from ifr_jax.core.support import (
    Queries,
    Support,
    check_channels,
    is_concrete,
    no_queries,
    validate_features,
    validate_queries,
    validate_support,
    without_padding,
    zero_padding,
)
from ifr_jax.errors import InputError
from ifr_jax.fields import arrays_of, check_limits, numbers_of
from ifr_jax.runtime.precision import callers_precision, cast_floats
from ifr_jax.storage.arrays import to_numpy

AUGMENTATIONS = ("crop", "color_jitter", "grayscale", "flip")


class Needs(NamedTuple):
    """What a method reads, as its `needs` property returns it. Nothing more is computed, cached or moved for it.

    Attributes:
        representation: The readout that gives its features: a `Representation`, or your own `Readout`.
        num_views: How many augmented copies of each support image it reads the maps of.
        augmentations: Those that the copies are made with; by default "crop", "color_jitter", "grayscale" and "flip".
        unlabelled: Whether `_fit` takes unlabelled images, as a third argument.

    Examples:
        >>> from ifr_jax import methods
        >>> methods.TIM().needs == methods.Needs(methods.Representation.POOLED, unlabelled=True)
        True
    """

    representation: Readout
    num_views: int = 0
    augmentations: tuple[str, ...] = AUGMENTATIONS
    unlabelled: bool = False


class Fitted(struct.PyTreeNode):
    """What `fit` returns: a pytree of whatever the method learned, for that method alone to read."""

    learned: Any
    num_channels: int = struct.field(pytree_node=False)


class Method(struct.PyTreeNode, abc.ABC):
    """A few-shot classifier: an immutable pytree of hyperparameters, with a pure `fit` and `predict`.

    It is written for one episode, and callers add `jit`, `vmap` and `grad`. Its float fields are leaves, so they can be
    differentiated, and a new value compiles nothing. `replace(FIELD=VALUE)` returns a changed copy. Gradients through
    many steps can explode at high rates.

    Methods compute in the features' precision, and in float32 at least. They keep an accelerator from rounding their
    products, unless you have set `jax.default_matmul_precision`.

    A subclass is a frozen dataclass. Each float field is a finite number of at least 0, and counts and switches are
    declared with `static`. It writes two functions, which run under `jit` and `vmap`.

    - `_fit(support, key)` returns any pytree of arrays. The features are in the form that `needs` names. Padded images
      are zeros with a false `support.mask`, and must be kept out of every mean and softmax. If `needs` asks for
      unlabelled images, `Queries` come as a third argument, and perhaps none of them is real.
    - `_predict(learned, features)` returns finite logits [Q, K], each row from its own query alone.

    A field of another type may hold learned arrays, of any sign: one array, or a dictionary of them. They are leaves
    too, and are stored with the method. For `ifr train` to learn them, let the field default to None, name it in
    `learned_fields`, and write `_random_start(key, num_channels, num_classes)`, which returns first values by name.

    Stored work records the class attribute `revision`, which starts at 1. Raise it when the same settings come to give
    other answers, and an unfinished run will refuse to mix the two.

    Examples:
        >>> import jax.numpy as jnp
        >>> from ifr_jax import Support, methods
        >>> class BestMatch(methods.Method):
        ...     scale: float = 1.0
        ...
        ...     def _fit(self, support, key):
        ...         return support
        ...
        ...     def _predict(self, support, features):
        ...         products = methods.Representation.POOLED.of(features) @ support.features.T
        ...         return self.scale * jnp.where(support.members, products[:, None], -1e9).max(axis=2)
        >>> state = BestMatch().fit(Support(jnp.eye(3), labels=[0, 1, 1], num_classes=2))
        >>> BestMatch().predict(state, jnp.eye(3)).argmax(axis=1).tolist()
        [0, 1, 1]
    """

    revision: ClassVar[int] = 1

    # What a classifier asks: whether to give turned and mirrored views too; the factor that calibrates the logits if
    # no image can be held out; and how much a logit's lead over the others counts in familiarity.
    reads_symmetries: ClassVar[bool] = False
    prior_scale: ClassVar[float] = 1.0
    lead_worth: ClassVar[float] = 0.0

    def __init_subclass__(cls, **options: Any) -> None:
        super(struct.PyTreeNode, cls).__init_subclass__()
        make_distinct_pytree(cls, **options)

    def __post_init__(self) -> None:
        check_limits(self)

    @property
    def needs(self) -> Needs:
        """What `fit` and `predict` read."""
        return Needs(POOLED)

    @property
    def path(self) -> str | None:
        """Which computation runs, for a method that has several."""
        return None

    @property
    def learned_fields(self) -> tuple[str, ...]:
        """The fields that `ifr train` learns unless it is told which. While one is None, the method refuses to fit."""
        return ()

    def initialised(self, key: PRNGKeyArray, num_channels: int, num_classes: int) -> "Method":
        """Returns the method with a start for training in each field of arrays that is still None.

        Args:
            key: Decides the random ones.
            num_channels: Of the features that it reads, or of the backbone's pooled ones if it reads images.
            num_classes: The ways of the episodes that it will train on.
        """
        starts = self._random_start(key, num_channels, num_classes)
        return self.replace(**{name: start for name, start in starts.items() if getattr(self, name) is None})

    def _random_start(self, key: PRNGKeyArray, num_channels: int, num_classes: int) -> dict[str, Any]:
        return {}

    def for_backbone(self, backbone: Any) -> "Method":
        """Returns the method with what it takes from a backbone, such as a learned temperature or the weights.

        This runs once, on the host. A setting that the user chose stays.
        """
        return self

    def for_training(self, num_channels: int) -> "Method":
        """Returns the method with a number in each float field that only stands for one, so that it can be learned."""
        return self

    def backbone_facts(self) -> dict[str, Any]:
        """Returns what a backbone that was trained through this method keeps, for `for_backbone` to find."""
        return {}

    def with_pool(self) -> "Method":
        """Returns the method that a classifier uses in this one's place when it is given unlabelled images."""
        return self

    def folds_at_once(self) -> Callable[[Support, Any], tuple[Fitted, Any]] | None:
        """Returns any quick function from a support and each image's fold to the state and the held-out logits.

        It reads no unlabelled images.
        """
        return None

    def stopped_after(self, num_steps: int) -> "Method | None":
        """Returns the method with this many steps, or None if it takes no more than these anyway."""
        return self.replace(num_steps=num_steps) if num_steps < getattr(self, "num_steps", 0) else None

    def specialize(self, support: Support) -> "Method":
        """Returns a method with the same logits on this support, and perhaps smaller needs.

        This runs on the host, before `jit`. It needs no views, and no more of the features than their
        moments. The support may decide the result's static structure, but not its leaves.
        """
        return self

    @callers_precision()
    def fit(self, support: Support, key: PRNGKeyArray | None = None, *, unlabelled: Queries | None = None) -> Fitted:
        """Adapts to a support set, and returns the state that `predict` takes.

        Outside `jit`, `vmap` and `grad`, it calls `specialize` first.

        Args:
            support: The labelled images.
            key: For methods with a random start. By default it is `jax.random.key(0)`.
            unlabelled: Images without labels, which only a transductive method reads.
        """
        check_hyperparameters(self)
        check_trained(self)
        support = validate_support(support)
        method = jax.tree.map(_as_float, self.specialize(support))
        if method.needs.num_views == 0:
            support = support.replace(views=None)
        else:
            _check_views(self, support)
        if not method.needs.unlabelled:
            return _fit(method, support, key, None)
        if unlabelled is None:
            return _fit(method, support, key, no_queries(support.features))
        return _fit(method, support, key, validate_queries(unlabelled, support.features))

    @callers_precision()
    def predict(self, state: Fitted, features: Features) -> Float[Array, "Q K"]:
        """Returns the logits [Q, K] of some queries, none of which affects another.

        A class with no support image gets -1e9. A query that is not finite gets NaN, and spoils no gradient.

        Args:
            state: What `fit` returned.
            features: The queries' features, in the same form as the support's.
        """
        validate_features(features)
        check_channels(features, state.num_channels)
        return _predict(self, state, features)

    @abc.abstractmethod
    def _fit(self, support: Support, key: PRNGKeyArray, *args: Any, **kwargs: Any) -> Any:
        """Returns any pytree. A method whose `needs` ask for unlabelled images takes `Queries` as a third argument."""

    @abc.abstractmethod
    def _predict(self, learned: Any, features: Features) -> Float[Array, "Q K"]:
        """Returns finite logits, each row from its own query alone."""


def can_specialize(method: Method) -> bool:
    """Tells whether the method needs to be shown a support before it is known what it will run."""
    return type(method).specialize is not Method.specialize


def check_hyperparameters(method: Method) -> None:
    """Refuses a negative or non-finite float field, and learned arrays that are not finite.

    This cannot happen on construction, because a gradient or an `in_axes` is an instance too.
    """
    for name, value in numbers_of(method).items():
        if is_concrete(value):
            is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiu"
            if not (is_number and 0 <= float(value) < math.inf):
                raise InputError(f"{name} must be a finite number of at least 0, not {value!r}.")
    for name, arrays in arrays_of(method).items():
        if is_concrete(arrays) and not all(np.isfinite(to_numpy(leaf)).all() for leaf in jax.tree.leaves(arrays)):
            raise InputError(f"{name} holds numbers that are not finite; train it again, at a lower rate.")


def check_trained(method: Method) -> None:
    """Refuses a method that lacks arrays which it must learn."""
    if lacking := [name for name in method.learned_fields if getattr(method, name) is None]:
        config = "train_maml" if method.needs.representation == IMAGES else "meta_features"
        raise InputError(
            f"{type(method).__name__} has not learned its {' or '.join(lacking)}; train it with `ifr train --config="
            f"{config} --config.meta.method=NAME --workdir=FOLDER`, and give that folder as the method."
        )


def _check_views(method: Method, support: Support) -> None:
    if support.views is None or len(support.views) == 0:
        raise InputError(
            f"{type(method).__name__} needs augmented views here; pass Support(..., views=maps) with shape "
            "[V, N, H, W, C]. Under jit, vmap or grad, a shortcut must be chosen first with specialize()."
        )


def _as_float(leaf: Any) -> Any:
    """Lets a rate of 1 share its compiled program with a rate of 1.0."""
    return float(leaf) if isinstance(leaf, int) else leaf


def _in_precision_of(features: Features, tree: Any) -> Any:
    """Converts every number in the tree to the features' type, or to float32 if that is wider."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, _precision_of(features)), tree)


def _method_for(features: Features, method: Method) -> Method:
    """Converts a method's numbers to the features' type. Indices and random keys among its weights stay as they are."""
    method = cast_floats(method, _precision_of(features))
    return method.replace(**_in_precision_of(features, numbers_of(method)))


def _precision_of(features: Features) -> np.dtype:
    return jnp.promote_types(jnp.result_type(*jax.tree.leaves(features)), jnp.float32)


@jax.jit
def _fit(method: Method, support: Support, key: PRNGKeyArray | None, unlabelled: Queries | None) -> Fitted:
    key = jax.random.key(0) if key is None else key
    method = _method_for(support.features, method)
    features, views = _in_precision_of(support.features, (support.features, support.views))
    readout = method.needs.representation
    support = without_padding(support.replace(features=features, views=views))
    support = support.replace(features=readout.of(support.features))
    if unlabelled is None:
        return Fitted(method._fit(support, key), num_channels(features))

    pool = zero_padding(_in_precision_of(features, unlabelled.features), unlabelled.mask)
    learned = method._fit(support, key, Queries(readout.of(pool), unlabelled.mask))
    return Fitted(learned, num_channels(features))


@jax.jit
def _predict(method: Method, state: Fitted, features: Features) -> Float[Array, "Q K"]:
    if isinstance(features, Outputs):
        features = method.needs.representation.read(features)
    method, features = _method_for(features, method), _in_precision_of(features, features)
    finite_leaves = [jnp.isfinite(x).all(axis=range(1, x.ndim)) for x in jax.tree.leaves(features)]
    is_finite = jnp.stack(finite_leaves).all(axis=0)
    features = zero_padding(features, is_finite)
    logits = method._predict(state.learned, features)
    chex.assert_shape(logits, (len(is_finite), None), custom_message="_predict must return logits [Q, K].")
    return jnp.where(is_finite[:, None], logits, jnp.nan)
