"""FewTURE's pre-training, after iBOT (Zhou et al., ICLR 2022): a student predicts its own moving average."""

import dataclasses
import functools
from typing import Any

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.prototypes import inverse_length, unit
from ifr_jax.data import augmentation
from ifr_jax.errors import InputError
from ifr_jax.fields import setting
from ifr_jax.runtime.precision import full_precision
from ifr_jax.training.data import Corpus
from ifr_jax.training.objective import Batch, Metrics, Objective, Outcome, Time

_MAX_BLOCKS = 16  # Rectangles in one mask.
_STUDENT_TEMPERATURE, _TEACHER_TEMPERATURE, _PATCH_TEMPERATURE, _CENTRE_MOMENTUM = 0.1, 0.04, 0.07, 0.9


class _Network(nnx.Module):
    """A transformer, and the projection head that its class and patch tokens share."""

    def __init__(self, backbone: Backbone, hidden: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        sizes = (backbone.output_shapes().maps.shape[-1], hidden, hidden, hidden // 8, outputs)
        linear = functools.partial(nnx.Linear, kernel_init=nnx.initializers.truncated_normal(0.02), rngs=rngs)
        self.layers = nnx.List([linear(sizes[i], sizes[i + 1], use_bias=i < 3) for i in range(4)])

    def tokens(self, pixels: jax.Array, **options: Any) -> jax.Array:
        backbone: Any = self.backbone
        return backbone.tokens(backbone.preprocessing.normalise(pixels), **options)

    def project(self, tokens: jax.Array) -> jax.Array:
        first, second, third, last = self.layers
        x = third(nnx.gelu(second(nnx.gelu(first(tokens), False)), False))
        return last(unit(x)) * inverse_length(last.kernel.T)[:, 0]


def class_loss(targets: jax.Array, logits: jax.Array) -> jax.Array:
    """Returns the mean cross-entropy from the teacher's crops [2, B, D] to the student's other crops [2 + L, B, D]."""
    with full_precision():  # This product is the loss's sum.
        pairs = -jnp.einsum("tbd,sbd->ts", targets, jax.nn.log_softmax(logits)) / targets.shape[1]
    return pairs.mean(where=np.eye(2, len(logits)) == 0)


def patch_loss(targets: jax.Array, logits: jax.Array, masked: jax.Array) -> jax.Array:
    """Returns the mean over crops [M, P, D] of the cross-entropy on their masked patches [M, P]."""
    errors = jnp.where(masked, optax.softmax_cross_entropy(logits, targets), 0)
    return jnp.mean(errors.sum(axis=1) / jnp.maximum(masked.sum(axis=1), 1))


@dataclasses.dataclass(frozen=True)
class SelfSupervised(Objective):
    """Cross-entropy from teacher to student, on class tokens across crops and on masked patches. No label is read.

    Attributes:
        learning_rate: Of AdamW, for a batch of 256. It rises for the `warmup` share of the run, then falls as a cosine.
        weight_decay, final_weight_decay: Of matrices, at the start and the end.
        momentum: The teacher's at the start. It rises to 1.
        local_size, local_area: A local crop's side, and the least share of the image in it. It has at most
            `global_area`, the least that a global crop has.
        photographic: Whether crops are also flipped, recoloured, blurred and solarised.
    """

    batch_size: int = setting(512, minimum=1)
    learning_rate: float = 5e-4
    warmup: float = 10 / 1600
    weight_decay: float = 0.04
    final_weight_decay: float = 0.4
    momentum: float = 0.996
    num_outputs: int = setting(8192, minimum=2)
    hidden_width: int = setting(2048, minimum=8)
    num_local: int = 10
    local_size: int = setting(96, minimum=1)
    local_area: float = 0.05
    global_area: float = 0.4
    photographic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.local_area <= self.global_area <= 1 and self.momentum <= 1 and self.warmup < 1):
            raise InputError("These must hold: 0 < local_area <= global_area <= 1, momentum <= 1 and warmup < 1.")

    def model(self, backbone: Backbone, corpus: Corpus, rngs: nnx.Rngs) -> Any:
        if backbone.patch_width is None:
            raise InputError(f"Masked pre-training needs a ViT or Swin, not a {backbone.architecture}.")
        backbone.architecture.check_image_size(self.local_size)
        student = _Network(backbone, self.hidden_width, self.num_outputs, rngs)
        return nnx.Dict(
            student=student,
            mask_token=nnx.Param(jnp.zeros(backbone.patch_width)),
            frozen=nnx.clone(student),
            centres=nnx.BatchStat(jnp.zeros((2, self.num_outputs))),
        )

    def draw(self, corpus: Corpus, rng: np.random.Generator) -> Batch:
        return Batch(corpus.sample(corpus.only(), self.batch_size, rng)[0])

    def loss(self, model: Any, batch: Batch, key: jax.Array, time: Time) -> tuple[jax.Array, Metrics]:
        global_key, local_key, mask_key = jax.random.split(key, 3)
        count, size = batch.images.shape[:2]
        crops = functools.partial(random_crops, images=batch.images, photographic=self.photographic)
        large = crops(global_key, count=2, size=size, area=(self.global_area, 1.0))
        masked = block_masks(mask_key, len(large), size // model.student.backbone.architecture.size_step)

        def hide(patches: jax.Array) -> jax.Array:
            hidden = jax.image.resize(masked.astype(float), patches.shape[:3], "nearest") > 0
            return jnp.where(hidden[..., None], model.mask_token[...], patches)

        taught = model.frozen.project(model.frozen.tokens(large))
        logits = model.student.project(model.student.tokens(large, on_patches=hide)) / _STUDENT_TEMPERATURE
        classes = logits[:, 0]
        if self.num_local:
            small = crops(
                local_key, count=self.num_local, size=self.local_size, area=(self.local_area, self.global_area)
            )
            local = model.student.project(model.student.tokens(small)[:, 0]) / _STUDENT_TEMPERATURE
            classes = jnp.concatenate([classes, local])

        warmth = jnp.minimum(time.progress / (3 * self.warmup + 1e-9), 1)
        temperature = _TEACHER_TEMPERATURE + warmth * (_PATCH_TEMPERATURE - _TEACHER_TEMPERATURE)
        class_targets = jax.nn.softmax((taught[:, 0] - model.centres[0]) / _TEACHER_TEMPERATURE)
        patch_targets = jax.nn.softmax((taught[:, 1:] - model.centres[1]) / temperature)
        means = jnp.stack([taught[:, 0].mean(axis=0), taught[:, 1:].mean(axis=(0, 1))])
        model.centres[...] += (1 - _CENTRE_MOMENTUM) * (means - model.centres[...])
        losses = {
            "class_loss": class_loss(*(x.reshape(-1, count, self.num_outputs) for x in (class_targets, classes))),
            "patch_loss": patch_loss(patch_targets, logits[:, 1:], masked.reshape(len(masked), -1)),
        }
        return losses["class_loss"] + losses["patch_loss"], losses

    def after_step(self, model: Any, time: Time) -> None:
        share = (1 - self.momentum) * (1 + jnp.cos(jnp.pi * time.progress)) / 2
        nnx.update(model.frozen, optax.incremental_update(nnx.state(model.student), nnx.state(model.frozen), share))

    def optimizer(self, num_steps: int) -> optax.GradientTransformation:
        peak, rising = self.learning_rate * self.batch_size / 256, optax.cosine_decay_schedule(1, num_steps)
        return optax.chain(
            optax.clip_by_global_norm(3),
            optax.inject_hyperparams(optax.adamw, static_args="mask")(
                optax.warmup_cosine_decay_schedule(0, peak, int(self.warmup * num_steps), num_steps),
                weight_decay=lambda t: (
                    self.final_weight_decay + rising(t) * (self.weight_decay - self.final_weight_decay)
                ),
                mask=lambda parameters: jax.tree.map(lambda x: x.ndim > 1, parameters),
            ),
        )

    def sizes_to_lower(self) -> str:
        return "batch_size or num_local" if self.num_local else "batch_size"

    def outcome(self, model: Any) -> Outcome:
        return Outcome(model.frozen.backbone)


def random_crops(
    key: jax.Array, images: jax.Array, count: int, size: int, area: tuple[float, float], photographic: bool
) -> jax.Array:
    """Returns a crop of each image [B, H, W, 3], `count` times over: [count B, size, size, 3]."""

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        keys = iter(jax.random.split(key, 7))
        x = augmentation.crop(next(keys), image, area, size)
        if not photographic:
            return x
        x = augmentation.color_jitter(next(keys), augmentation.flip(next(keys), x), (0.4, 0.4, 0.2, 0.1), 0.8)
        x = augmentation.grayscale(next(keys), x)
        blurred = dm_pix.gaussian_blur(x, jax.random.uniform(next(keys), (), x.dtype, 0.1, 2.0), kernel_size=9)
        x = augmentation.sometimes(next(keys), 0.5, blurred, x)
        return augmentation.sometimes(next(keys), 0.1, dm_pix.solarize(x, 0.5), x)

    keys = jax.random.split(key, (count, len(images)))
    with full_precision():  # A run sees the same crops at any precision.
        crops = jax.vmap(jax.vmap(one), (0, None))(keys, images)
    return jax.lax.collapse(crops, 0, 2)


def block_masks(key: jax.Array, count: int, side: int) -> jax.Array:
    """Returns booleans [count, side, side]. Half are empty; in the rest, rectangles cover up to 10 to 50%."""

    def one(key: jax.Array) -> jax.Array:
        ratio_key, skip_key, shape_key, corner_key = jax.random.split(key, 4)
        ratio = jax.random.uniform(ratio_key, (), float, 0.1, 0.5) * jax.random.bernoulli(skip_key)
        shapes = jax.random.randint(shape_key, (_MAX_BLOCKS, 2, 1), 1, side // 3 + 2)
        offsets = jnp.arange(side) - jax.random.randint(corner_key, shapes.shape, 0, side - shapes + 1)
        rows, columns = jnp.unstack((offsets >= 0) & (offsets < shapes), axis=1)
        unions = jnp.cumsum(rows[:, :, None] & columns[:, None], axis=0) > 0
        return jnp.any(unions & (unions.mean(axis=(1, 2), keepdims=True) <= ratio), axis=0)

    return jax.vmap(one)(jax.random.split(key, count))
