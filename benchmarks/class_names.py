"""What class names add to `best` on some domains, and what they cost when they are meaningless codes."""

import argparse
import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.embedded import NUM_EPISODES, NUM_QUERIES, TUNING, Domain, embed_domain, format_by_domain
from ifr_jax import Support, load_backbone
from ifr_jax.backbones.text import caption, text_vectors
from ifr_jax.core.class_names import TRUST, NameScores
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Pyramid
from ifr_jax.methods.pyramid_features import Stages

BACKBONE = "best"
SHOTS = (1, 5)

Setting = tuple[int, str, float]
"""The shots, the kind of names and the trust in them."""

_fit_names = jax.jit(NameScores.fit)


@jax.jit
def _logits(support: Support, queries: Stages) -> tuple[jax.Array, jax.Array]:
    state = Pyramid().fit(support)
    return Pyramid().predict(state, support.features), Pyramid().predict(state, queries)


def accuracies(
    domain: Domain, vectors: dict[str, np.ndarray], trusts: Sequence[float]
) -> Iterator[tuple[Setting, float]]:
    """Yields each setting's accuracy on each episode."""
    rng, classes = np.random.default_rng(0), np.arange(len(domain.classes))
    for shots in np.repeat(SHOTS, NUM_EPISODES).tolist():
        images, queries = domain.draw(classes, shots, NUM_QUERIES, rng)
        support, truth = Support(domain.stages_of(images), domain.labels[images], len(classes)), domain.labels[queries]
        own_logits, logits = _logits(support, domain.stages_of(queries))
        yield (shots, "no names", 0), 100 * np.mean(np.argmax(logits, axis=1) == truth)
        for kind, trust in ((kind, trust) for kind in vectors for trust in trusts):
            scores = _fit_names(vectors[kind], support.replace(features=domain.pooled[images]), own_logits, trust)
            yield (shots, kind, trust), 100 * np.mean(np.argmax(logits + scores(domain.pooled[queries]), 1) == truth)
    yield (0, "names", 0), 100 * np.mean(np.argmax(domain.pooled @ vectors["names"].T, axis=1) == domain.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TUNING)
    parser.add_argument("--trusts", nargs="+", type=float, default=[TRUST])
    flags, embedder = parser.parse_args(), Embedder(load_backbone(BACKBONE))
    found: dict[Setting, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for name in flags.domains:
        domain = embed_domain(embedder, flags.data / name)
        codes = [f"class {number}" for number in range(len(domain.classes))]
        both = text_vectors(list(map(caption, [*domain.classes, *codes])), BACKBONE, embedder.backbone)
        vectors = dict(zip(("names", "codes"), np.split(both, 2), strict=True))
        for setting, accuracy in accuracies(domain, vectors, flags.trusts):
            found[setting][name].append(accuracy)
    for setting, by_domain in sorted(found.items()):
        print("{}-shot, {}, trust {}:".format(*setting), format_by_domain(by_domain.values()))


if __name__ == "__main__":
    main()
