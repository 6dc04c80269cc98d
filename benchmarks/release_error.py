"""The error of `ifr_release`'s expansion, beside that of rounding: `python -m benchmarks.release_error`."""

import argparse

import jax
import numpy as np
from tabulate import tabulate

from benchmarks.speed.episode import Episode, channels_last
from ifr_jax.data.sources.benchmarks import DIGITS
from ifr_jax.methods import IFRRelease
from ifr_jax.runtime.precision import cast_floats, full_precision

WAYS, SHOTS = 10, 5
REFERENCE = ("dense", "float64")
CASES = (("dense", "float32"), ("auto", "float32"), ("linear", "float64"))


def logits(episode: Episode, attention: str, dtype: str) -> np.ndarray:
    method = IFRRelease(attention=attention)
    inputs = episode.support(method), channels_last(episode.query)
    with jax.enable_x64(dtype == "float64"), full_precision():
        support, query = cast_floats(inputs, dtype)
        return np.asarray(method.predict(method.fit(support), query))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default=DIGITS)
    episode = Episode.fixed(parser.parse_args().dataset, WAYS, SHOTS)

    expected = logits(episode, *REFERENCE)
    table = [(*case, np.abs(logits(episode, *case) - expected).max()) for case in CASES]
    print(tabulate(table, ("Attention", "Type", "Largest error in a logit"), tablefmt="pipe", floatfmt=".1e"))


if __name__ == "__main__":
    main()
