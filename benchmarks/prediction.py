"""How `ifr predict` compares with its backbone alone, and how its memory grows: `python -m benchmarks.prediction`."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.scale import run_ifr
from ifr_jax import Classifier
from ifr_jax.methods import Representation
from ifr_jax.runtime.devices import chunks, in_threads, num_threads

_SIDE = 256


def write_photos(folder: Path, count: int) -> None:
    """Writes smooth random JPEGs into four folders."""
    rng = np.random.default_rng(count)
    for index in range(count):
        (path := folder / str(index % 4) / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).resize((_SIDE, _SIDE)).save(path)


def backbone_speed(classifier: Classifier, count: int) -> float:
    """Returns images a second for pixels that are already in memory, with as many batches in flight."""
    embedder = classifier.model_.embedder
    pixels = [np.zeros((embedder.preprocessing.image_size,) * 2 + (3,), np.float32)] * count

    def embed(batch: list[np.ndarray]) -> None:
        embedder(batch, (Representation.POOLED,))

    embed(pixels[:1])
    start = time.perf_counter()
    list(in_threads(embed, map(list, chunks(pixels, embedder.batch_size)), max(2, num_threads())))
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="fast")
    backbone = parser.parse_args().backbone
    with tempfile.TemporaryDirectory() as scratch:
        for count in (20, 1_000, 10_000):
            write_photos(Path(scratch, str(count)), count)
        classifier = Classifier(backbone=backbone).fit(f"{scratch}/20")
        classifier.save(f"{scratch}/model")
        run_ifr("predict", f"{scratch}/model", f"{scratch}/20")  # Fills the compilation cache.
        speeds = [backbone_speed(classifier, 640)]
        for count in (1_000, 10_000):
            seconds, _, megabytes = run_ifr("predict", f"{scratch}/model", f"{scratch}/{count}")
            print(f"{count:,} images: {count / seconds:.1f} a second, start-up included; peak {megabytes:.0f} MB")
            speeds.append(backbone_speed(classifier, 640))
    print("The backbone alone, before, between and after:", ", ".join(f"{speed:.1f}" for speed in speeds), "a second")


if __name__ == "__main__":
    main()
