"""Learns Pyramid's constants by gradient descent on query loss: `python -m benchmarks.tune_pyramid DATA`."""

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.domains import SHOTS, Classes, domains
from ifr_jax import Support, load_backbone
from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Pyramid, Representation
from ifr_jax.methods.pyramid import compress, fit_discriminant
from ifr_jax.methods.pyramid_groups import Prior
from ifr_jax.runtime.threads import chunks, in_threads, num_threads

QUERIES, STEPS, POOL = 6, 200, 20


class Shape(NamedTuple):
    """A kind of episode, and how many of them a step takes from each domain."""

    ways: int
    shots: int
    per_step: int


SHAPES = (Shape(5, 1, 12), Shape(5, 4, 4), Shape(8, 10, 1))


def grams(embedder: Embedder, classes: Classes) -> np.ndarray:
    """Returns the inner products [G, images, images] of a domain's compressed groups."""

    def embed(images: Any) -> list[jax.Array]:
        pixels = [embedder.preprocessing.resize(image) for image in images]
        return list(compress(embedder(pixels, (Representation.STAGES,))[0].groups))

    batches = chunks([image for images in classes for image in images], embedder.batch_size)
    groups = map(np.concatenate, zip(*in_threads(embed, batches, num_threads()), strict=True))
    return np.stack([x @ x.T for x in groups])


def episodes(gram: np.ndarray, shape: Shape, similar: bool, rng: np.random.Generator) -> np.ndarray:
    """Returns groups [episodes, G, N + Q, N + Q]: the fewest numbers with the images' own inner products."""
    num_classes = gram.shape[1] // SHOTS
    between = gram[0].reshape(num_classes, SHOTS, num_classes, SHOTS).mean(axis=(1, 3))
    drawn = []
    for _ in range(POOL * shape.per_step):
        nearest = np.argsort(np.diag(between) - 2 * between[rng.integers(num_classes)])
        classes = (nearest if similar else rng.permutation(num_classes))[: shape.ways]
        images = np.stack([SHOTS * k + rng.permutation(SHOTS)[: shape.shots + QUERIES] for k in classes]).T.ravel()
        drawn.append(np.linalg.cholesky(gram[:, images[:, None], images] + 1e-5 * np.eye(len(images))))
    return np.array(drawn, np.float32)


def decoded(constants: dict[str, Any]) -> tuple[Pyramid, Prior]:
    return jax.tree.map(jnp.exp, constants["log_method"]), constants["prior"]


def logits_of(constants: dict[str, Any], shape: Shape, groups: jax.Array) -> jax.Array:
    size = shape.ways * shape.shots
    support = Support(None, np.arange(size) % shape.ways, shape.ways, mask=np.ones(size, bool))
    # These groups keep the images' inner products but not their channels, so there are none to standardise.
    fitted = fit_discriminant(*decoded(constants), list(groups[:, :size]), support, standardising=0)
    return fitted.logits(list(groups[:, size:]))


def loss(constants: dict[str, Any], batches: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the penalised cross-entropy, and the accuracies [shapes, domains].

    Each shape and domain has its own temperature, so that the constants serve accuracy and not calibration.
    """
    errors, accuracies = [], []
    for shape, batch, log_scale in zip(SHAPES, batches, constants["log_scales"], strict=True):
        logits = jax.vmap(jax.vmap(functools.partial(logits_of, constants, shape)))(batch)
        targets = jax.nn.one_hot(np.arange(shape.ways * QUERIES) % shape.ways, shape.ways)
        errors.append(optax.softmax_cross_entropy(jnp.exp(log_scale)[:, None, None, None] * logits, targets).mean())
        accuracies.append((logits.argmax(axis=3) == targets.argmax(axis=1)).mean(axis=(1, 2)))
    prior = constants["prior"]
    # Low-resolution photos cannot show how much sharp ones favour the last stage, so the penalty leans that way.
    anchor = jnp.zeros_like(prior.varied).at[:2].set(jnp.array([3.0, 2.0]))
    penalty = 0.005 * jnp.sum((prior.varied - anchor) ** 2) + 0.002 * jnp.sum(prior.alike**2)
    return jnp.sum(jnp.stack(errors)) + penalty, jnp.stack(accuracies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds cifar100_train/ and omniglot_train/")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--classes", type=int, default=40, help="of each domain")
    parser.add_argument("--prior-only", action="store_true", help="keep Pyramid's own fields at their defaults")
    flags = parser.parse_args()

    rng, embedder = np.random.default_rng(0), Embedder(load_backbone(flags.backbone))
    kernels = {name: grams(embedder, classes) for name, classes in domains(flags.data, flags.classes)}
    kernels["similar photos"] = kernels["photos"]
    pools = [np.stack([episodes(kernels[name], s, "similar" in name, rng) for name in kernels]) for s in SHAPES]
    log_spread = np.mean([np.log(1 - gram.mean(axis=(1, 2))) for gram in kernels.values()])
    zeros = np.zeros(len(kernels["photos"]))
    method = Pyramid() if flags.prior_only else Pyramid(prior_strength=0.1, learning_rate=0.15)
    method = method.replace(num_steps=8)
    start = {"log_method": jax.tree.map(np.log, method), "prior": Prior(zeros, zeros, log_spread)}
    constants = jax.tree.map(jnp.float32, start | {"log_scales": np.zeros((len(SHAPES), len(kernels)))})
    optimizer = optax.chain(
        optax.adam(optax.cosine_decay_schedule(0.1, STEPS)),
        optax.freeze({"log_method": flags.prior_only, "prior": False, "log_scales": False}),
    )

    @jax.jit
    def step(constants: Any, state: Any, batches: list[jax.Array]) -> tuple[Any, Any, jax.Array]:
        gradients, accuracies = jax.grad(loss, has_aux=True)(constants, batches)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(constants, updates), state, accuracies

    state, history = optimizer.init(constants), []
    for _ in range(STEPS):
        batches = [pool[:, rng.choice(pool.shape[1], s.per_step, False)] for pool, s in zip(pools, SHAPES, strict=True)]
        constants, state, accuracies = step(constants, state, batches)
        history.append(accuracies)

    print(*jax.tree.map(lambda x: np.round(np.float64(x), 2).tolist(), decoded(constants)), sep="\n")
    print("Accuracy in the last 50 steps, on", ", ".join(kernels))
    for shape, row in zip(SHAPES, 100 * np.mean(history[-50:], axis=0), strict=True):
        print(f"{shape.ways}-way {shape.shots}-shot:", row.round(1))


if __name__ == "__main__":
    main()
