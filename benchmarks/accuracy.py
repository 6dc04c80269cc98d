"""Accuracy on whole domains, for tasks that the evaluator does not draw: `python -m benchmarks.accuracy NAME DATA`."""

import argparse
import collections
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from benchmarks import run_one_of
from benchmarks.domains import NUM_EPISODES, NUM_QUERIES, TUNING, Domain, embed_domain, format_by_domain
from benchmarks.timing import run_ifr
from ifr_jax import Support, load_backbone
from ifr_jax.backbones.text import caption, text_vectors
from ifr_jax.classifier.inputs import MAX_UNLABELLED, choose_decoding, sources
from ifr_jax.classifier.suggesting import pick
from ifr_jax.core.class_names import TRUST, NameScores
from ifr_jax.core.outputs import POOLED
from ifr_jax.features.cache import Block, FeatureCache
from ifr_jax.features.decoding import as_keys, content_hash
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import SIGNATURE
from ifr_jax.methods import Pyramid
from ifr_jax.methods.pyramid_features import STAGES, Stages
from ifr_jax.runtime.devices import chunks

FEW, MANY, MANY_OF_A_PAIR = 3, 25, 60

Figures = Iterator[tuple[str, float]]


def are_right(domain: Domain, images: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Tells of each query whether Pyramid labels it rightly."""
    classes, labels = np.unique(domain.labels[images], return_inverse=True)
    state = Pyramid().fit(Support(domain.stages_of(images), labels, len(classes)))
    return classes[np.argmax(Pyramid().predict(state, domain.stages_of(queries)), axis=1)] == domain.labels[queries]


def rare_recall(domain: Domain, classes: np.ndarray, many: int, rng: np.random.Generator) -> Figures:
    """Half the classes are rare. The even support is part of the uneven one, and the queries are the same."""
    classes, num_rare = rng.permutation(classes), len(classes) // 2
    shots = np.where(np.arange(len(classes)) < num_rare, FEW, many)
    uneven, queries = domain.draw(classes, shots, NUM_QUERIES, rng)
    even = np.concatenate([uneven[domain.labels[uneven] == k][:FEW] for k in classes])
    is_rare = np.isin(domain.labels[queries], classes[:num_rare])
    for title, images in (("even", even), ("uneven", uneven)):
        is_right = are_right(domain, images, queries)
        yield f"{title}, recall of the rare", 100 * is_right[is_rare].mean()
        yield f"{title}, recall of the rest", 100 * is_right[~is_rare].mean()


def hard_tasks(parser: argparse.ArgumentParser) -> None:
    """Pyramid on rare classes."""
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TUNING)
    parser.add_argument("--pair", nargs=2, metavar="CLASS", help=f"try these alone, {FEW} against {MANY_OF_A_PAIR}")
    flags, embedder, rng = parser.parse_args(), Embedder(load_backbone("accurate")), np.random.default_rng(0)
    domains = {name: embed_domain(embedder, flags.data / name) for name in flags.domains}

    def episode(domain: Domain) -> Figures:
        if flags.pair:
            yield from rare_recall(domain, np.array(list(map(domain.classes.index, flags.pair))), MANY_OF_A_PAIR, rng)
            return
        yield from rare_recall(domain, np.arange(len(domain.classes)), MANY, rng)

    found: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for name, domain in domains.items():
        for title, figure in (pair for _ in range(NUM_EPISODES) for pair in episode(domain)):
            found[title][name].append(figure)
    for title, by_domain in found.items():
        print(f"{title}: {format_by_domain(by_domain.values())}")


NAME_BACKBONE = "best"
NAME_SHOTS = (1, 5)

Setting = tuple[int, str, float]
"""The shots, the kind of names and the trust in them."""

_fit_names = jax.jit(NameScores.fit)


@jax.jit
def _logits(support: Support, queries: Stages) -> tuple[jax.Array, jax.Array]:
    state = Pyramid().fit(support)
    return Pyramid().predict(state, support.features), Pyramid().predict(state, queries)


def accuracies_with_names(
    domain: Domain, vectors: dict[str, np.ndarray], trusts: Sequence[float]
) -> Iterator[tuple[Setting, float]]:
    """Yields each setting's accuracy on each episode."""
    rng, classes = np.random.default_rng(0), np.arange(len(domain.classes))
    for shots in np.repeat(NAME_SHOTS, NUM_EPISODES).tolist():
        images, queries = domain.draw(classes, shots, NUM_QUERIES, rng)
        support, truth = Support(domain.stages_of(images), domain.labels[images], len(classes)), domain.labels[queries]
        own_logits, logits = _logits(support, domain.stages_of(queries))
        yield (shots, "no names", 0), 100 * np.mean(np.argmax(logits, axis=1) == truth)
        for kind, trust in ((kind, trust) for kind in vectors for trust in trusts):
            scores = _fit_names(vectors[kind], support.replace(features=domain.pooled[images]), own_logits, trust)
            yield (shots, kind, trust), 100 * np.mean(np.argmax(logits + scores(domain.pooled[queries]), 1) == truth)
    yield (0, "names", 0), 100 * np.mean(np.argmax(domain.pooled @ vectors["names"].T, axis=1) == domain.labels)


def class_names(parser: argparse.ArgumentParser) -> None:
    """What class names add to `best`, and what they cost when they are meaningless codes."""
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TUNING)
    parser.add_argument("--trusts", nargs="+", type=float, default=[TRUST])
    flags, embedder = parser.parse_args(), Embedder(load_backbone(NAME_BACKBONE))
    found: dict[Setting, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for name in flags.domains:
        domain = embed_domain(embedder, flags.data / name)
        codes = [f"class {number}" for number in range(len(domain.classes))]
        both = text_vectors(list(map(caption, [*domain.classes, *codes])), NAME_BACKBONE, embedder.backbone)
        vectors = dict(zip(("names", "codes"), np.split(both, 2), strict=True))
        for setting, accuracy in accuracies_with_names(domain, vectors, flags.trusts):
            found[setting][name].append(accuracy)
    for setting, by_domain in sorted(found.items()):
        print("{}-shot, {}, trust {}:".format(*setting), format_by_domain(by_domain.values()))


POOL_SHARE, NUM_SPLITS = 0.7, 40
LABELS_A_CLASS = (2, 5)
_NUM_PICKED, _NOISE, _WRITTEN_AT_ONCE = 100, 0.3, 1000


def accuracy_from(domain: Domain, labelled: np.ndarray, queries: np.ndarray) -> float:
    """A class that no labelled image has counts as wrong."""
    method, support = Pyramid(), Support(domain.stages_of(labelled), domain.labels[labelled], len(domain.classes))
    logits = method.predict(method.fit(support), domain.stages_of(queries))
    return 100 * float(np.mean(np.argmax(logits, axis=1) == domain.labels[queries]))


def picked_and_random(domain: Domain, count: int) -> np.ndarray:
    """Returns the accuracy with picked and with random labels [2, splits], on images outside the pool."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(NUM_SPLITS):
        pool, queries = np.split(rng.permutation(len(domain.labels)), [round(POOL_SHARE * len(domain.labels))])
        picked = np.array(pick(domain.stages_of, pool, count))
        rows.append([accuracy_from(domain, labelled, queries) for labelled in (picked, pool[:count])])
    return np.transpose(rows)


def measure_large_pool(embedder: Embedder, domain: Domain) -> None:
    """Stores noisy copies of real features for as many tiny files as are allowed, and runs the command on those."""
    rng, layout = np.random.default_rng(0), embedder.layout(STAGES)
    real = layout.pack(domain.stages)
    noise = _NOISE * real.std(axis=0)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "pool")).mkdir()
        for number in range(MAX_UNLABELLED):
            Image.frombytes("RGB", (1, 1), number.to_bytes(3)).save(folder / f"{number}.png")
        images = list(sources(folder))
        decoding = choose_decoding(images, embedder.preprocessing)
        cache = FeatureCache(Path(scratch), embedder.fingerprint)
        for some in chunks(images, _WRITTEN_AT_ONCE):
            rows = rng.choice(real, len(some)) + noise * rng.standard_normal((len(some), layout.width), np.float32)
            keys = as_keys(b"".join(content_hash(image.read(), decoding) for image in some))
            unread = (Block(kind, keys, keys) for kind in (SIGNATURE, embedder.layout(POOLED).kind))
            cache.add([Block(layout.kind, keys, rows), *unread])
        cache.close()
        os.environ["IFR_JAX_CACHE"] = scratch
        seconds, _, megabytes = run_ifr("suggest", str(folder), f"--count={_NUM_PICKED}")
    print(f"{_NUM_PICKED} of {MAX_UNLABELLED:,} embedded images: {seconds:.0f} s, peak {megabytes:,.0f} MB")


def suggesting(parser: argparse.ArgumentParser) -> None:
    """What the labels that `ifr suggest` picks gain over as many random ones; and its memory on a large pool."""
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TUNING)
    parser.add_argument("--large", action="store_true", help="measure the large pool, which takes 6 GB of disk")
    flags, embedder = parser.parse_args(), Embedder(load_backbone("accurate"))
    domains = list(map(functools.partial(embed_domain, embedder), (flags.data / name for name in flags.domains)))
    if flags.large:
        measure_large_pool(embedder, domains[0])
        return
    for size in LABELS_A_CLASS:
        picked, random = np.swapaxes(
            [picked_and_random(domain, size * len(domain.classes)) for domain in domains], 0, 1
        )
        for title, figures in (("picked", picked), ("random", random), ("gain", picked - random)):
            print(f"{size} labels a class, {title}: {format_by_domain(figures)}")


if __name__ == "__main__":
    run_one_of(hard_tasks, class_names, suggesting)
