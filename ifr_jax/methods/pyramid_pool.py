"""Pyramid, corrected by what it says of each unlabelled image's neighbours."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ifr_jax.core.method import Needs
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.core.support import Queries, Support, masked_mean, zero_padding
from ifr_jax.methods.pyramid import Pyramid, trust_in_labels
from ifr_jax.methods.pyramid_features import STAGES, Discriminant, Groups, Stages, join, solve
from ifr_jax.methods.registry import register
from ifr_jax.runtime.precision import full_precision

_BLOCK = 1024  # The most unlabelled images that are compared with one another, and the most labelled ones beside them.
_SUPPORT_RIDGE = 0.03
_BALANCING_ROUNDS = 3
_KEPT_SHARES = 0.5  # The most that the pool's own shares of the classes count.


@register("pyramid_pool")
class PyramidPool(Pyramid):
    """`Pyramid` with unlabelled images, `pyramid_pool`. A classifier uses it when it is given such images.

    Each unlabelled image takes the probabilities p that Pyramid gives to its neighbours, in Pyramid's own space. Ridge
    regression finds the linear function f that is near p - q on those images and near 0 on the labelled ones. Then

        logit(x) = Pyramid's logit(x) + pool_weight x f(x)

    With one image a class q is the pool's mean p, so the pool sharpens the classes' borders and favours none of them:
    later images may be of classes that it lacks. As the labels are trusted, q moves half of the way to 1/K. A
    `Classifier` also weighs the correction down to nothing, if it harms the held-out images.

    The pool is read in blocks of up to 1,024 images, whose functions are averaged, so the time is linear in its size.
    If you call `fit` yourself, shuffle a larger pool first. The method also has all of Pyramid's settings.

    Attributes:
        pool_weight: Multiplies the correction. Default: `2.8`.
        sharpness: Multiplies Pyramid's logits before they become probabilities. Default: `3.0`.
        closeness: A neighbour counts as exp(closeness x the two images' cosine). Default: `18.0`.
        pool_ridge: The regression's ridge. Default: `0.4`.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import Queries, Support, methods
        >>> support = Support(np.eye(3)[:2], labels=[0, 1], num_classes=2)
        >>> pool = np.eye(3)[[0, 1, 0, 1]] + 0.1
        >>> method = methods.PyramidPool()
        >>> state = method.fit(support, unlabelled=Queries(pool))
        >>> method.predict(state, pool).argmax(axis=1).tolist()
        [0, 1, 0, 1]
    """

    pool_weight: float = 2.8
    sharpness: float = 3.0
    closeness: float = 18.0
    pool_ridge: float = 0.4

    revision = 3

    @property
    def needs(self) -> Needs:
        return Needs(STAGES, unlabelled=True)

    def _fit(self, support: Support, key: PRNGKeyArray, unlabelled: Queries) -> Discriminant:  # type: ignore[override]
        alone = super()._fit(support, key)

        def joined(placed: Groups, mask: Bool[Array, " N"]) -> Float[Array, "N D"]:
            return zero_padding(join(placed, alone.weights), mask)

        kept = _KEPT_SHARES * trust_in_labels(self, support.members.astype(alone.weights.dtype))
        labelled, is_labelled = _take(support, _real_first(support.mask)[:_BLOCK])
        anchors = joined(alone.frame.read(labelled), is_labelled)

        def add_block(total: Float[Array, "K D"], images: Int[Array, " B"]) -> tuple[Float[Array, "K D"], None]:
            stages, mask = _take(unlabelled, images)
            placed = alone.frame.read(stages)
            guesses = jax.nn.softmax(self.sharpness * alone.logits_of_placed(placed), where=alone.present)
            targets = guesses - (1 - kept) * masked_mean(guesses, mask) - kept * alone.present / alone.present.sum()
            share = mask.sum() / jnp.maximum(unlabelled.mask.sum(), 1)
            return total + share.astype(total.dtype) * self._regress(anchors, joined(placed, mask), mask, targets), None

        start = jnp.zeros((support.num_classes, anchors.shape[1]), anchors.dtype)
        correction, _ = jax.lax.scan(add_block, start, _blocks(unlabelled.mask))
        return alone.plus(self.pool_weight / LOGIT_SCALE * correction)

    @full_precision()  # With rounded products, conjugate gradients would never reach its tolerance.
    def _regress(
        self,
        anchors: Float[Array, "N D"],
        pool: Float[Array, "B D"],
        mask: Bool[Array, " B"],
        targets: Float[Array, "B K"],
    ) -> Float[Array, "K D"]:
        """Returns the linear function that gives each image of the pool its neighbours' targets, and anchors zero."""
        z, size = jnp.vstack([anchors, pool]), len(anchors)
        gram = z @ z.T
        smoothed = _neighbours(self.closeness * gram[size:, size:], mask) @ targets
        ridges = jnp.where(jnp.arange(len(z)) < size, _SUPPORT_RIDGE, self.pool_ridge)
        return solve(lambda a: a @ gram + a * ridges, jnp.pad(smoothed.T, ((0, 0), (size, 0)))) @ z


def _real_first(mask: Bool[Array, " N"]) -> Int[Array, " N"]:
    return jnp.argsort(~mask, stable=True)


def _blocks(mask: Bool[Array, " Q"]) -> Int[Array, "blocks B"]:
    """Returns the images' numbers in the fewest equal blocks, filled out with a number past the last."""
    count = -(-len(mask) // _BLOCK)
    return jnp.pad(_real_first(mask), (0, -len(mask) % count), constant_values=len(mask)).reshape(count, -1)


def _take(source: Support | Queries, images: Int[Array, " B"]) -> tuple[Stages, Bool[Array, " B"]]:
    """Returns some images' features and mask. A number past the last reads as padding."""
    return jax.tree.map(lambda x: jnp.take(x, images, axis=0, fill_value=0), (source.features, source.mask))


def _neighbours(logits: Float[Array, "B B"], mask: Bool[Array, " B"]) -> Float[Array, "B B"]:
    """Returns how much each image listens to each other. Each is heard about equally, so that none becomes a hub."""
    is_pair = jnp.outer(mask, mask) & ~jnp.eye(len(mask), dtype=bool)
    weights = jax.nn.softmax(logits, where=is_pair)
    for axis in (0, 1) * _BALANCING_ROUNDS:
        sums = weights.sum(axis=axis, keepdims=True)
        weights /= jnp.where(sums > 0, sums, 1)
    return weights
