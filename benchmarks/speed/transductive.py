"""The transductive methods on 600 episodes, from features in memory to each query's label."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
import torch

import ifr_jax
from benchmarks import transductive_baseline
from benchmarks.timing import Row, medians, timed
from ifr_jax import Queries, Support
from ifr_jax.core.method import Method
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.devices import in_threads, num_threads

NUM_EPISODES, WAYS, SHOTS, QUERIES = 600, 5, 5, 15
EPISODES_A_CALL = 50
LABELS = np.repeat(np.arange(WAYS), SHOTS)

_LEAST_AGREEMENT = 0.995
_LONG_SECONDS = 5  # Work that takes longer is timed once.


@jax.jit
def label(method: Method, table: jax.Array, episodes: jax.Array) -> jax.Array:
    """Takes each episode as rows of the table: the support's, and then the queries'."""

    def label_one(rows: jax.Array) -> jax.Array:
        labelled, query = table[rows[: len(LABELS)]], table[rows[len(LABELS) :]]
        state = method.fit(Support(labelled, LABELS, WAYS), unlabelled=Queries(query))
        return method.predict(state, query).argmax(axis=1)

    return jax.lax.map(label_one, episodes)


def draw_episodes(labels: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    classes = [np.flatnonzero(labels == name) for name in np.unique(labels)]

    def draw() -> np.ndarray:
        chosen = rng.choice(len(classes), WAYS, replace=False)
        images = np.stack([rng.choice(classes[k], SHOTS + QUERIES, replace=False) for k in chosen])
        return np.concatenate([images[:, :SHOTS].ravel(), rng.permutation(images[:, SHOTS:].ravel())])

    return np.stack([draw() for _ in range(NUM_EPISODES)])


def compare(name: str, features: np.ndarray, episodes: np.ndarray, peak: float) -> Row:
    rival, table, targets = getattr(transductive_baseline, name), torch.tensor(features), torch.tensor(LABELS)
    work = functools.partial(label, METHODS[name](), jax.device_put(features))

    def theirs() -> np.ndarray:
        tasks = (table[rows].split([len(LABELS), WAYS * QUERIES]) for rows in torch.tensor(episodes))
        return np.stack([rival(support, targets, query).argmax(1).numpy() for support, query in tasks])

    def ours() -> np.ndarray:
        calls = np.split(episodes, NUM_EPISODES // EPISODES_A_CALL)
        return np.concatenate(list(in_threads(lambda call: np.asarray(work(call)), calls, num_threads())))

    _, first_call = timed(lambda: work(episodes[:EPISODES_A_CALL]))
    (expected, their_time), (found, our_time) = timed(theirs), timed(ours)
    agreement = np.mean(found == expected)
    assert agreement >= _LEAST_AGREEMENT, (name, agreement)
    if their_time < _LONG_SECONDS:
        their_time, our_time = medians(theirs, ours, repeats=5)
    share = 1e-9 * NUM_EPISODES * least_flop(name, features.shape[1]) / our_time / peak
    note = f"{agreement:.2%} of labels agree; {share:.0%} of peak; first call {first_call:.1f} s"
    return Row(f"`{name}`, {NUM_EPISODES} episodes", their_time, our_time, note)


def least_flop(name: str, channels: int) -> int:
    """Counts only the matrix products of one episode."""
    pool, size, steps = WAYS * QUERIES, WAYS * (SHOTS + QUERIES), getattr(METHODS[name](), "num_steps", 0)
    with_classes = 2 * size * channels * WAYS
    if name in ("tim", "alpha_tim"):
        return (2 * steps + 1) * with_classes
    if name in ("pt_map", "paddle"):
        return 2 * size**2 * (channels + steps * WAYS) + 2 * with_classes
    return 3 * with_classes + (2 * pool**2 * channels if name == "laplacian_shot" else 0)


def rows(dataset: str, peak: float) -> Iterator[Row]:
    embedded = ifr_jax.embed(dataset)
    episodes = draw_episodes(np.asarray(embedded.labels))
    for name, method in METHODS.items():
        if method().needs.unlabelled and name != "pyramid_pool":  # Our own method has no original to race.
            yield compare(name, embedded.features, episodes, peak)
