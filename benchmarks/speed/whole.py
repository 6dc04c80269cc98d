"""600 standard IFR episodes, from the start of the process to its end."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.optimize

from benchmarks import baseline
from benchmarks.projection import arithmetic
from benchmarks.speed.episode import Episode
from benchmarks.timing import Row, timed
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import locate, name_sources, open_dataset
from ifr_jax.evaluation.schedule import bucket
from ifr_jax.methods import IFR

EPISODES, TIMED_STEPS = 600, 2


def baseline_seconds(episode: Episode) -> float:
    """Times the embedding, the prediction and two steps, and counts those steps for all of them."""
    inputs = (episode.maps, episode.targets, episode.views)
    predict, fitting = timed(lambda: baseline.fit_ifr(*inputs, num_steps=TIMED_STEPS))
    _, predicting = timed(lambda: predict(episode.query))
    return episode.embedding_seconds + fitting * IFR().num_steps / TIMED_STEPS + predicting


def extrapolated(sizes: np.ndarray, times: Sequence[float], wanted: np.ndarray) -> float:
    """Fits a + b N + c N^2, with no negative term and the least relative error, and sums it over the wanted N."""
    terms, _ = scipy.optimize.nnls(np.vander(sizes, 3) / np.c_[times], np.ones(len(times)))
    return float(np.polyval(terms, wanted).sum())


def rows(source: str) -> Iterator[Row]:
    ((name, location),) = name_sources([locate(source)]).items()
    dataset = open_dataset(location)
    sampler = Sampler(name, dataset, Protocol.named("standard"), seed=0)
    drawn = sorted(map(sampler, range(EPISODES)), key=lambda episode: len(episode.support))
    sizes, chosen = (
        np.array([len(e.support) for e in drawn]),
        [EPISODES * percent // 100 for percent in (2, 15, 40, 85)],
    )
    theirs = extrapolated(sizes[chosen], [baseline_seconds(Episode(dataset, drawn[i])) for i in chosen], sizes)
    useful = sum(arithmetic(e.sizes) for e in drawn) / sum(arithmetic(bucket(e.sizes, sampler.largest)) for e in drawn)

    with tempfile.TemporaryDirectory() as folder:

        def run(workdir: str) -> tuple[dict[str, float], float]:
            keys = {"datasets": source, "methods": "ifr", "num_episodes": EPISODES, "cache_dir": f"{folder}/cache"}
            flags = [
                "--config=default",
                f"--workdir={folder}/{workdir}",
                *(f"--config.{k}={v}" for k, v in keys.items()),
            ]
            command = [sys.executable, "-m", "benchmarks.speed.watched", "evaluate", *flags]
            return timed(lambda: json.loads(subprocess.check_output(command).splitlines()[-1]))

        (first, cold), (second, warm) = run("first"), run("second")
    note = f"Compiles {first['compiled']} programs; baseline timed at {sizes[chosen].tolist()} images"
    yield Row(f"{EPISODES} standard `ifr` episodes, whole process, empty caches", theirs, cold, note)
    note = f"Compiles {second['compiled']}; {second['adapting'] / warm:.0%} adapting, {1 - useful:.0%} of it padding"
    yield Row("The same, warm caches", theirs, warm, note)
