"""What class names add to `best` on the five tuning domains, and what they cost when they are meaningless codes."""

import argparse
import collections
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks.backbone_accuracy import DOMAINS, NUM_EPISODES, SHOTS
from ifr_jax import Support, load_backbone, methods
from ifr_jax.backbones.text_tower import text_vectors
from ifr_jax.classifier.class_names import captions
from ifr_jax.classifier.inputs import read_labelled
from ifr_jax.core.name_scores import NameScores
from ifr_jax.core.readouts import POOLED
from ifr_jax.evaluation.results import estimate
from ifr_jax.features.cache import FeatureCache, with_any_cache
from ifr_jax.features.columns import Request
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore

BACKBONE = "best"
METHODS = {"pyramid": methods.Pyramid(), "ncc": methods.NCC()}
TRUSTS = (0, 0.03, 0.05, 0.08)
NUM_QUERIES = 15

Setting = tuple[str, int, str, float]
"""A method, the shots, the kind of names and the trust in them."""


@jax.jit
def logits_of(method: methods.Method, support: Support, features: object) -> jax.Array:
    return method.predict(method.fit(support), features)


def accuracies(embedder: Embedder, domain: Path) -> Iterator[tuple[Setting, float]]:
    """Yields each setting's accuracy on each episode."""
    images, labels, _ = read_labelled(domain, None, "train")
    (classes, numbers), everything = np.unique(labels, return_inverse=True), np.arange(len(images))
    readouts = {method.needs.representation for method in METHODS.values()}

    def embed(cache: FeatureCache) -> dict:
        store = FeatureStore(domain.name, images.__getitem__, len(images), embedder, cache)
        store.embed([Request(readout, everything) for readout in readouts])
        return {readout: store.read(everything, readout) for readout in readouts}

    features, rng = with_any_cache(embedder.fingerprint, embed), np.random.default_rng(0)
    codes = [f"class {number}" for number in range(len(classes))]
    both = text_vectors(captions([*classes, *codes], True), BACKBONE, embedder.backbone)
    vectors = dict(zip(("names", "codes"), np.split(both, 2), strict=True))
    for shots in np.repeat(SHOTS, NUM_EPISODES):
        drawn = [rng.permutation(everything[numbers == k])[: shots + NUM_QUERIES] for k in range(len(classes))]
        chosen, size = np.ravel(drawn, order="F"), shots * len(classes)
        pooled, truth = features[POOLED][chosen], numbers[chosen]
        for name, method in METHODS.items():
            own = jax.tree.map(lambda x, rows=chosen: x[rows], features[method.needs.representation])
            support = Support(jax.tree.map(lambda x, end=size: x[:end], own), truth[:size], len(classes))
            logits = np.asarray(logits_of(method, support, own))
            for kind, trust in ((kind, trust) for kind in vectors for trust in TRUSTS):
                scores = NameScores.fit(vectors[kind], pooled[:size], truth[:size], logits[:size], trust)
                is_right = (logits + scores(pooled)).argmax(axis=1) == truth
                yield (name, int(shots), kind, trust), 100 * is_right[size:].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    data, embedder = parser.parse_args().data, Embedder(load_backbone(BACKBONE))
    found: dict[Setting, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for domain in DOMAINS:
        for setting, accuracy in accuracies(embedder, data / domain):
            found[setting][domain].append(accuracy)
    for setting, by_domain in sorted(found.items()):
        samples = [np.array(sample) for sample in by_domain.values()]
        each = ", ".join(f"{sample.mean():.1f}" for sample in samples)
        print("{}, {}-shot, {}, trust {}: {mean:.1f} ± {ci95:.1f}".format(*setting, **estimate(samples)), f"({each})")


if __name__ == "__main__":
    main()
