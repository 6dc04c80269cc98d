"""Learns Pyramid's constants by gradient descent on query loss: `python -m benchmarks.tune_pyramid DATA`.

Beside the five tuning domains it uses eight that are made from the training classes of CIFAR-100 and Omniglot alone.
"""

import argparse
import collections
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from benchmarks.domains import TUNING, Domain, embed_domain
from ifr_jax import Support, load_backbone
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Pyramid
from ifr_jax.methods.pyramid import LEARNED, STANDARDISING, Constants, GroupLogits, fit_hyperplanes
from ifr_jax.methods.pyramid_features import GROUPS, Frame, Stages, Standardised, join, standardise_support

Classes = list[list[Image.Image]]

SHOTS = 20
_BILINEAR = Image.Resampling.BILINEAR


def domains(data: Path, num_classes: int) -> Iterator[tuple[str, Classes]]:
    """Yields each domain's name and images, given a folder with `cifar100_train/` and `omniglot_train/`."""
    rng = np.random.default_rng(0)
    photos, characters = sorted(data.glob("cifar100_train/*")), sorted(data.glob("omniglot_train/*/*"))

    def load(folders: list[Path]) -> Classes:
        return [[Image.open(path).convert("RGB") for path in sorted(folder.iterdir())[:SHOTS]] for folder in folders]

    def some(folders: list[Path]) -> Classes:
        return load([folders[i] for i in rng.choice(len(folders), num_classes, replace=False)])

    others = [image for images in load(photos) for image in images]

    def other() -> Image.Image:
        return others[rng.integers(len(others))]

    yield "photos", some(photos)
    yield "clutter", [[_amid(i, _texture(other(), rng), rng) for i in images] for images in some(photos)]
    yield "textures", [[_texture(i, rng) for i in images] for images in some(photos)]
    yield "characters", load(characters[-num_classes:])
    yield "bold", [[_bold(i, rng) for i in images] for images in some(characters)]
    yield "badges", [[_badge(images[j % 3], other(), rng) for j in range(SHOTS)] for images in some(characters)]
    yield "recoloured", [[_recoloured(i, rng) for i in images] for images in some(photos)]
    yield "tinted", [[_tinted(i, rng) for i in images] for images in some(characters)]


def _recoloured(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Turns the hue by any angle, so that colour says nothing of the class."""
    hue, *rest = photo.convert("HSV").split()
    turn = int(rng.integers(256))
    return Image.merge("HSV", [hue.point(lambda value: (value + turn) % 256), *rest]).convert("RGB")


def _tinted(character: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Writes the character in any dark ink on any pale paper."""
    ink, paper = (tuple(rng.integers(low, low + 70, 3).tolist()) for low in (30, 185))
    return ImageOps.colorize(character.convert("L"), ink, paper)


def _texture(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Tiles the photo's middle with its mirror images, at any angle."""
    extra = 20 * int(rng.integers(2, 7))
    tiled = np.pad(np.asarray(photo)[6:26, 6:26], ((0, extra), (0, extra), (0, 0)), "symmetric")
    return ImageOps.crop(Image.fromarray(tiled).rotate(rng.uniform(0, 360), _BILINEAR), round(0.15 * len(tiled)))


def _amid(photo: Image.Image, background: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Fades the photo into a background that says nothing of its class."""
    side, scene = int(rng.integers(52, 80)), background.resize((84, 84), _BILINEAR)
    mask = Image.radial_gradient("L").resize((side, side)).point(lambda r: min(255, max(0, 5 * (190 - r))))
    scene.paste(photo.resize((side, side), _BILINEAR), tuple(rng.integers(0, 85 - side, 2).tolist()), mask)
    return scene


def _bold(character: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Centres the character, white on black, with a thicker pen and few pixels."""
    ink = ImageOps.invert(character)
    ink = ImageOps.expand(ImageOps.pad(ink.crop(ink.getbbox()), (80, 80)), 16)
    return ink.filter(ImageFilter.MaxFilter(int(rng.choice([3, 5, 7])))).resize((28, 28), _BILINEAR)


def _badge(character: Image.Image, photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Prints the character on a disc in front of a photo, at any brightness and sharpness."""
    side, resolution = int(rng.integers(44, 58)), int(rng.integers(12, 40))
    face = ImageOps.invert(_bold(character, rng)).resize((side, side), _BILINEAR).rotate(rng.normal(0, 6))
    disc, scene = Image.new("L", face.size), photo.resize((64, 64), _BILINEAR)
    ImageDraw.Draw(disc).ellipse((0, 0, side, side), 255)
    scene.paste(face, tuple(((64 - side) // 2 + rng.integers(-4, 5, 2)).tolist()), disc)
    small = scene.resize((resolution, resolution), _BILINEAR)
    return ImageEnhance.Brightness(small).enhance(np.exp(rng.uniform(-1.8, 0.5)))


SEES_MADE_DOMAINS = {"fast": True, "accurate": True, "best": False}
"""Whether each backbone embeds the domains made from training classes, beside the five real ones."""

NUM_MADE_CLASSES, QUERIES, STEPS, BATCHES = 24, 8, 200, 25
RATE, JITTER = 0.1, 1e-5

GUESS_PENALTY, STANDING_PENALTY = 0.05, 0.003
"""On squared moves. Five real domains are too few to learn a guess that holds elsewhere, so it stays near its start."""

SPREADS = {"four stages": (0.45, 0.18), "tokens": (0.6, 0.15)}
"""Of the last stage, on varied and on alike images. The guess starts as `VARIED` and `ALIKE` at these."""

VARIED = {
    "four stages": (3.07, 2.06, 0.26, 0.34, -0.1, -0.16, -0.21, -0.41, -0.07, 0.03, 0.16, 0.04),
    "tokens": (2.9, 3.17, -0.15, 0.16, -0.11, -0.16, -0.36, -0.06, -0.16, -0.24),
}
"""The groups' logits for photographs, which differ at every depth and are best told apart by the last blocks."""

ALIKE = {
    "four stages": (-0.21, -0.16, -0.05, 0.42, -0.37, -0.58, -0.73, -1.05, 0.02, -0.12, 1.03, 1.65),
    "tokens": (-0.55, 1.11, -0.97, 1.22, -0.43, -0.84, -1.1, 0.27, 1.6, -0.34),
}
"""The same for drawings and aligned images, whose layout in the middle blocks says more."""

CLASS_TOKEN_LEAD = 1.2
"""Over the last patches' logit, on varied images. Patches mislead on fine-grained photos, which no domain here has."""

START = Constants(
    priors={family: GroupLogits(*np.zeros((3, len(GROUPS[family])))) for family in ("four stages", "tokens")},
    lead_power=2.0,
    noise_power=1.0,
    doubt=50.0,
    least_lead=0.03,
    least_noise=0.003,
    ridge=0.1,
    freedom_power=0.4,
    noise_allowance=1.0,
    centre_allowance=0.5,
)


class Shape(NamedTuple):
    """Each class's shots in a kind of episode, and how many such a step takes from each domain that is large enough."""

    shots: tuple[int, ...]
    per_step: int

    @property
    def labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.shots)), self.shots)

    @property
    def query_labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.shots)), QUERIES)


SHAPES = {
    "1 shot": Shape((1,) * 5, 12),
    "2 shots": Shape((2,) * 5, 4),
    "5 shots": Shape((5,) * 5, 4),
    "20 shots": Shape((20,) * 5, 1),
    "3 to 25 shots": Shape((3, 3, 10, 25, 25), 1),
    "3 against 30": Shape((3, 30), 2),
    "15 classes": Shape((1, 2, 4, 8, 12) * 3, 1),
}


class Kind(NamedTuple):
    """Episodes that one compiled function serves."""

    family: str
    shape: str


class Episodes(NamedTuple):
    """The standardised groups [..., G, N + Q, N] of supports and their queries, and the groups' spreads [..., G]."""

    groups: Any
    spreads: Any


@functools.partial(jax.jit, static_argnums=0)
def _products(shape: Shape, stages: Stages, queries: Stages) -> tuple[jax.Array, jax.Array]:
    support = Support(stages, shape.labels, len(shape.shots), mask=np.ones(len(shape.labels), bool))
    frame, groups, spreads, _ = standardise_support(support, STANDARDISING)
    return jnp.stack([jnp.vstack([x, q]) @ x.T for x, q in zip(groups, frame.read(queries), strict=True)]), spreads


def draw_episode(domain: Domain, shape: Shape, rng: np.random.Generator) -> Episodes:
    """Returns an episode in the fewest numbers that keep every image's products with the support."""
    classes = rng.permutation(len(domain.classes))[: len(shape.shots)]
    products, spreads = _products(shape, *map(domain.stages_of, domain.draw(classes, shape.shots, QUERIES, rng)))
    size = products.shape[2]
    factors = np.linalg.cholesky(np.asarray(products, np.float64)[:, :size] + JITTER * np.eye(size))
    groups = [
        scipy.linalg.solve_triangular(f, p.T, lower=True).T for f, p in zip(factors, np.asarray(products), strict=True)
    ]
    return Episodes(np.array(groups, np.float32), np.asarray(spreads))


def embedded_domains(data: Path) -> Iterator[tuple[str, str, Domain]]:
    """Yields a backbone's name, a domain's name and its features."""
    made = dict(domains(data, NUM_MADE_CLASSES))
    for backbone, sees_made in SEES_MADE_DOMAINS.items():
        embedder = Embedder(load_backbone(backbone))
        for name in TUNING:
            yield backbone, name, embed_domain(embedder, data / name)
        for name in made if sees_made else ():
            images = [image for own in made[name] for image in own]
            yield backbone, name, embed_domain(embedder, images, np.repeat(np.arange(NUM_MADE_CLASSES), SHOTS))


def draw_all(data: Path) -> tuple[dict[Kind, Episodes], dict[Kind, list[tuple[str, str]]]]:
    """Returns episodes [domains, episodes] of each kind, and the backbone and domain of each row."""
    rng, drawn, origins = np.random.default_rng(0), collections.defaultdict(list), collections.defaultdict(list)
    for backbone, name, domain in embedded_domains(data):
        for title, shape in SHAPES.items():
            sizes = np.bincount(domain.labels)
            if len(sizes) >= len(shape.shots) and sizes.min() >= max(shape.shots) + QUERIES:
                kind = Kind(domain.stages.family, title)
                drawn[kind].append(_stack([draw_episode(domain, shape, rng) for _ in range(BATCHES * shape.per_step)]))
                origins[kind].append((backbone, name))
    return jax.device_put({kind: _stack(rows) for kind, rows in drawn.items()}), origins


def _stack(trees: list[Episodes]) -> Episodes:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def decoded(moves: Constants) -> Constants:
    """Returns the constants. Logits move by steps, and the other numbers by factors."""
    priors = {}
    for family, (varied_move, alike_move, standing) in moves.priors.items():
        varied, alike = varied_move + np.array(VARIED[family]), alike_move + np.array(ALIKE[family])
        if family == "tokens":
            varied = varied.at[:2].set(varied[:2].mean() + CLASS_TOKEN_LEAD * np.array([0.5, -0.5]))
        log_varied, log_alike = np.log(SPREADS[family])
        slope = (varied - alike) / (log_varied - log_alike)
        priors[family] = GroupLogits(varied - slope * log_varied, slope, standing)
    return jax.tree.map(lambda start, move: start * jnp.exp(move), START, moves)._replace(priors=priors)


def logits_of(constants: Constants, kind: Kind, episodes: Episodes) -> jax.Array:
    """Returns logits [domains, episodes, Q, K]."""
    labels = SHAPES[kind.shape].labels
    members = jax.nn.one_hot(labels, labels.max() + 1).T

    def of_episode(groups: jax.Array, spreads: jax.Array) -> jax.Array:
        support, queries = map(list, jnp.split(groups, [len(labels)], axis=1))
        fitted = fit_hyperplanes(
            Pyramid(), kind.family, Standardised(Frame([], []), support, spreads, members), constants
        )
        return LOGIT_SCALE * (join(queries, fitted.weights) @ fitted.directions.T + fitted.offsets)

    return jax.vmap(jax.vmap(of_episode))(*episodes)


def loss(parameters: Any, batches: Mapping[Kind, Episodes], is_used: Mapping[Kind, Any]) -> jax.Array:
    """Each kind and domain has its own temperature, so that the constants serve accuracy and not calibration."""
    moves, log_scales = parameters
    squares = jnp.sum(jnp.hstack([jnp.stack(own) for own in moves.priors.values()]) ** 2, axis=1)
    total = squares @ np.array([GUESS_PENALTY, GUESS_PENALTY, STANDING_PENALTY])
    for kind, episodes in batches.items():
        logits = jnp.exp(log_scales[kind])[:, None, None, None] * logits_of(decoded(moves), kind, episodes)
        targets = jax.nn.one_hot(SHAPES[kind.shape].query_labels, logits.shape[-1])
        total += optax.softmax_cross_entropy(logits, targets).mean(axis=(1, 2)).mean(where=is_used[kind])
    return total


OPTIMIZER = optax.adam(optax.cosine_decay_schedule(RATE, STEPS))


@jax.jit
def _step(parameters: Any, state: Any, drawn: Mapping[Kind, Episodes], is_used: Any, number: int) -> tuple[Any, Any]:
    batches = jax.tree.map(lambda x: x.reshape(len(x), BATCHES, -1, *x.shape[2:])[:, number % BATCHES], drawn)
    updates, state = OPTIMIZER.update(jax.grad(loss)(parameters, batches, is_used), state)
    return optax.apply_updates(parameters, updates), state


def learn(drawn: Mapping[Kind, Episodes], is_used: Mapping[Kind, np.ndarray]) -> Constants:
    """Returns the constants that suit the rows that are used."""
    parameters = jax.tree.map(lambda x: jnp.zeros(np.shape(x)), (START, is_used))
    state = OPTIMIZER.init(parameters)
    for number in range(STEPS):
        parameters, state = jax.block_until_ready(_step(parameters, state, drawn, is_used, number))
    return decoded(parameters[0])


@jax.jit
def accuracies(constants: Constants, drawn: Mapping[Kind, Episodes]) -> dict[Kind, jax.Array]:
    """Returns each row's accuracy."""
    predicted = {kind: logits_of(constants, kind, episodes).argmax(axis=3) for kind, episodes in drawn.items()}
    return {kind: 100 * (own == SHAPES[kind.shape].query_labels).mean(axis=(1, 2)) for kind, own in predicted.items()}


def print_constants(constants: Constants) -> None:
    for family, prior in constants.priors.items():
        print(f'"{family}": {GroupLogits(*map(tuple, np.array(prior, np.float64).round(2).tolist()))},')
    print(*(f"{name}={float(value):.3g}," for name, value in constants._asdict().items() if name != "priors"), sep="\n")
    difference = max(np.abs(np.subtract(own, LEARNED.priors[name])).max() for name, own in constants.priors.items())
    ratio = max(abs(found / value - 1) for found, value in zip(constants[1:], LEARNED[1:], strict=True))
    print(f"The shipped priors are within {difference:.3f} of these, and the rest within {ratio:.1%}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the five tuning domains, cifar100_train/ and omniglot_train/")
    parser.add_argument("--validate", action="store_true", help="learn again without each real domain, and test on it")
    flags = parser.parse_args()

    drawn, origins = draw_all(flags.data)
    names = {kind: np.array([name for _, name in rows]) for kind, rows in origins.items()}
    constants = learn(drawn, {kind: np.ones(len(own), bool) for kind, own in names.items()})
    print_constants(constants)
    if not flags.validate:
        return

    seen, pairs = accuracies(constants, drawn), collections.defaultdict(list)
    for left_out in TUNING:
        unseen = accuracies(learn(drawn, {kind: own != left_out for kind, own in names.items()}), drawn)
        for kind, own in names.items():
            for row in np.flatnonzero(own == left_out):
                pairs[origins[kind][row][0], kind.shape].append((seen[kind][row], unseen[kind][row]))
    print("Accuracy with the domain seen / left out: the mean, and then", ", ".join(TUNING))
    for (backbone, shape), found in sorted(pairs.items()):
        print(
            f"{backbone}, {shape}:", ", ".join("{:.1f} / {:.1f}".format(*pair) for pair in [np.mean(found, 0), *found])
        )


if __name__ == "__main__":
    main()
