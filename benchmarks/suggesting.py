"""What the labels that `ifr suggest` picks gain over as many random ones; and its memory on a large pool."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.embedded import TUNING, Domain, embed_domain, format_by_domain
from benchmarks.scale import run_ifr
from ifr_jax import Support
from ifr_jax.classifier.examples import MAX_UNLABELLED, choose_decoding, sources
from ifr_jax.classifier.fitting import Recipe
from ifr_jax.classifier.suggesting import pick
from ifr_jax.core.outputs import POOLED
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.decoding import content_hash
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import THUMBNAIL
from ifr_jax.methods import Pyramid
from ifr_jax.methods.pyramid_features import STAGES
from ifr_jax.runtime.devices import chunks

POOL_SHARE, NUM_SPLITS = 0.7, 40
LABELS_A_CLASS = (2, 5)
_NUM_PICKED, _NOISE, _WRITTEN_AT_ONCE = 100, 0.3, 1000


def accuracy(domain: Domain, labelled: np.ndarray, queries: np.ndarray) -> float:
    """A class that no labelled image has counts as wrong."""
    method, support = Pyramid(), Support(domain.stages_of(labelled), domain.labels[labelled], len(domain.classes))
    logits = method.predict(method.fit(support), domain.stages_of(queries))
    return 100 * float(np.mean(np.argmax(logits, axis=1) == domain.labels[queries]))


def compare(domain: Domain, count: int) -> np.ndarray:
    """Returns the accuracy with picked and with random labels [2, splits], on images outside the pool."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(NUM_SPLITS):
        pool, queries = np.split(rng.permutation(len(domain.labels)), [round(POOL_SHARE * len(domain.labels))])
        picked = np.array(pick(domain.stages_of, pool, count))
        rows.append([accuracy(domain, labelled, queries) for labelled in (picked, pool[:count])])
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
            keys = [content_hash(image.read(), decoding) for image in some]
            cache.write((layout.kind, key, row.tobytes()) for key, row in zip(keys, rows, strict=True))
            cache.write((unread, key, b"") for key in keys for unread in (THUMBNAIL, embedder.layout(POOLED).kind))
        cache.close()
        os.environ["IFR_JAX_CACHE"] = scratch
        seconds, _, megabytes = run_ifr("suggest", str(folder), f"--count={_NUM_PICKED}")
    print(f"{_NUM_PICKED} of {MAX_UNLABELLED:,} embedded images: {seconds:.0f} s, peak {megabytes:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TUNING)
    parser.add_argument("--large", action="store_true", help="measure the large pool, which takes 6 GB of disk")
    flags, embedder = parser.parse_args(), Embedder(Recipe().load_backbone())
    domains = list(map(functools.partial(embed_domain, embedder), (flags.data / name for name in flags.domains)))
    if flags.large:
        measure_large_pool(embedder, domains[0])
        return
    for size in LABELS_A_CLASS:
        picked, random = np.swapaxes([compare(domain, size * len(domain.classes)) for domain in domains], 0, 1)
        for title, figures in (("picked", picked), ("random", random), ("gain", picked - random)):
            print(f"{size} labels a class, {title}: {format_by_domain(figures)}")


if __name__ == "__main__":
    main()
