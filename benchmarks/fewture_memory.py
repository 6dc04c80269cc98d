"""Prints the peak memory of a process that runs one 50-way 10-shot episode of ViT-S/16's size through FewTURE."""

import time

import numpy as np

from benchmarks.memory import peak_gigabytes
from ifr_jax import Support
from ifr_jax.methods import FewTURE


def main() -> None:
    rng, method = np.random.default_rng(0), FewTURE()
    maps, query = (rng.standard_normal((size, 14, 14, 384), np.float32) for size in (500, 75))
    start = time.perf_counter()
    logits = method.predict(method.fit(Support(maps, np.arange(500) % 50, num_classes=50)), query)
    assert np.isfinite(logits).all()
    print(
        f"An episode of 500 support images and 75 queries peaks at {peak_gigabytes():.2f} GB, whole process, "
        f"and takes {time.perf_counter() - start:.0f} s with compilation."
    )


if __name__ == "__main__":
    main()
