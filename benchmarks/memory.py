"""Prints the peak memory of a process that runs one 50-way episode through dense IFR."""

import resource
import sys

import numpy as np

from ifr_jax import Support
from ifr_jax.methods import IFR


def peak_gigabytes() -> float:
    """Returns the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    size = int(sys.argv[1])
    maps, views, query = np.random.default_rng(0).random((3, 500, 6, 6, 512), np.float32)
    method = IFR(attention="dense", num_steps=2)  # Every step reuses the first one's buffers.
    state = method.fit(Support(maps[:size], np.arange(size) % 50, num_classes=50, views=views[None, :size]))
    method.predict(state, query).block_until_ready()
    peak = peak_gigabytes()
    print(f"A dense episode of {size} support images and 500 queries peaks at {peak:.2f} GB, whole process.")


if __name__ == "__main__":
    main()
