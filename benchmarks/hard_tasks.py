"""Pyramid on tasks that the evaluator does not draw: rare classes, and pools that hold strangers or lack classes."""

import argparse
import collections
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks.embedded import NUM_EPISODES, NUM_QUERIES, TUNING, Domain, embed_domain, format_by_domain
from ifr_jax import Queries, Support, load_backbone
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Method, Pyramid, PyramidPool
from ifr_jax.methods.pyramid_features import Stages

FEW, MANY, MANY_OF_A_PAIR = 3, 25, 60
RECIPES = {"pyramid": Pyramid()}
POOL_SHOTS = (1, 5)

Figures = Iterator[tuple[str, float]]


@jax.jit
def _predicted(method: Method, support: Support, queries: Stages, pool: Queries | None) -> jax.Array:
    return method.predict(method.fit(support, unlabelled=pool), queries).argmax(axis=1)


def are_right(
    method: Method, domain: Domain, images: np.ndarray, queries: np.ndarray, pool: Stages | None = None
) -> np.ndarray:
    """Tells of each query whether the method labels it rightly."""
    classes, labels = np.unique(domain.labels[images], return_inverse=True)
    support = Support(domain.stages_of(images), labels, len(classes))
    predicted = _predicted(method, support, domain.stages_of(queries), pool and Queries(pool))
    return classes[np.asarray(predicted)] == domain.labels[queries]


def rare_recall(domain: Domain, classes: np.ndarray, many: int, rng: np.random.Generator) -> Figures:
    """Half the classes are rare. The even support is part of the uneven one, and the queries are the same."""
    classes, num_rare = rng.permutation(classes), len(classes) // 2
    shots = np.where(np.arange(len(classes)) < num_rare, FEW, many)
    uneven, queries = domain.draw(classes, shots, NUM_QUERIES, rng)
    even = np.concatenate([uneven[domain.labels[uneven] == k][:FEW] for k in classes])
    is_rare = np.isin(domain.labels[queries], classes[:num_rare])
    for name, method in RECIPES.items():
        for title, images in (("even", even), ("uneven", uneven)):
            is_right = are_right(method, domain, images, queries)
            yield f"{name}, {title}, recall of the rare", 100 * is_right[is_rare].mean()
            yield f"{name}, {title}, recall of the rest", 100 * is_right[~is_rare].mean()


def pool_gains(domain: Domain, other: Domain, rng: np.random.Generator) -> Figures:
    """Yields the gain over Pyramid on queries that are in the pool, and on new ones that are not."""
    classes = rng.permutation(len(domain.classes))
    for shots in POOL_SHOTS:
        images, drawn = domain.draw(classes, shots, 2 * NUM_QUERIES, rng)
        queries, apart = drawn[::2], drawn[1::2]
        strangers = other.stages_of(rng.permutation(len(other.labels))[: len(queries) // 2])
        pools = {
            "the queries and a third of strangers": jax.tree.map(
                lambda *x: np.vstack(x), domain.stages_of(queries), strangers
            ),
            "other images": domain.stages_of(apart),
            "other images of half the classes": domain.stages_of(apart[: len(classes) // 2 * NUM_QUERIES]),
        }
        alone = are_right(Pyramid(), domain, images, queries).mean()
        for name, pool in pools.items():
            gain = are_right(PyramidPool(), domain, images, queries, pool).mean() - alone
            yield f"{shots}-shot, gain from a pool of {name}", 100 * gain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
        others = [other for other in domains.values() if other is not domain]
        yield from pool_gains(domain, others[rng.integers(len(others))], rng)

    found: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for name, domain in domains.items():
        for title, figure in (pair for _ in range(NUM_EPISODES) for pair in episode(domain)):
            found[title][name].append(figure)
    for title, by_domain in found.items():
        print(f"{title}: {format_by_domain(by_domain.values())}")


if __name__ == "__main__":
    main()
