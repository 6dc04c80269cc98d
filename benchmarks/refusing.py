"""What `ifr predict --reject 0.05` refuses, after a fit to five images of each class."""

import argparse
import collections
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.embedded import NUM_EPISODES, NUM_QUERIES, TUNING, Domain, embed_domain, format_by_domain
from ifr_jax.classifier.fitting import Recipe
from ifr_jax.classifier.similarity import Familiarity
from ifr_jax.features.embedder import Embedder

SHARE, SHOTS, SHOTS_OF_ONE_CLASS = 0.05, 5, 20
_NUM_STRANGERS = 100


def figures(domain: Domain, strangers: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, float]]:
    """Yields percentages for one draw of the images."""

    def familiarities(labelled: np.ndarray, *groups: np.ndarray) -> list[np.ndarray]:
        familiarity = Familiarity.fit(domain.pooled[labelled], labelled)
        assert familiarity is not None
        return [np.asarray(familiarity(jnp.asarray(group))) for group in groups]

    classes = rng.permutation(len(domain.classes))
    labelled, queries = domain.draw(classes, SHOTS, NUM_QUERIES, rng)
    known, foreign = familiarities(labelled, domain.pooled[queries], rng.choice(strangers, _NUM_STRANGERS))
    yield "known images refused", 100 * np.mean(known < SHARE)
    yield "other domains' images refused", 100 * np.mean(foreign < SHARE)

    is_first = domain.labels[queries] == classes[0]
    (scores,) = familiarities(labelled[SHOTS:], domain.pooled[queries])
    yield "a held-out class refused", 100 * np.mean(scores[is_first] < SHARE)
    yield "a held-out class, AUROC", 100 * roc_auc_score(~is_first, scores)

    alone, own = domain.draw(classes[:1], SHOTS_OF_ONE_CLASS, NUM_QUERIES, rng)
    known, others = familiarities(alone, domain.pooled[own], domain.pooled[queries[~is_first]])
    yield f"one class of {SHOTS_OF_ONE_CLASS}, its own refused", 100 * np.mean(known < SHARE)
    yield f"one class of {SHOTS_OF_ONE_CLASS}, the domain's others refused", 100 * np.mean(others < SHARE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TUNING)
    parser.add_argument("--backbone", default="accurate")
    flags, rng = parser.parse_args(), np.random.default_rng(0)
    embedder = Embedder(Recipe(backbone=flags.backbone).load_backbone())
    domains = {name: embed_domain(embedder, flags.data / name) for name in flags.domains}

    found: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for name, domain in domains.items():
        strangers = np.vstack([other.pooled for other in domains.values() if other is not domain])
        for _ in range(NUM_EPISODES):
            for title, figure in figures(domain, strangers, rng):
                found[title][name].append(figure)
    for title, by_domain in found.items():
        print(f"{title}: {format_by_domain(by_domain.values())}")


if __name__ == "__main__":
    main()
