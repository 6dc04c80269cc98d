"""Times ifr_jax against PyTorch, side by side in one run on the CPU: `make benchmark`."""

import argparse
import functools
import inspect
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import scipy.optimize
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

import ifr_jax
from benchmarks import backbones, heads
from benchmarks.backbones import torch_weights
from benchmarks.heads import Episode
from benchmarks.projection import arithmetic
from benchmarks.pytorch import methods
from benchmarks.pytorch.backbones import TorchViT
from benchmarks.timing import Row, medians, timed
from ifr_jax import Queries, Support, load_backbone
from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.method import Method
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import locate, name_sources, open_dataset
from ifr_jax.data.sources.benchmarks import DIGITS
from ifr_jax.evaluation.schedule import bucket
from ifr_jax.methods import IFR, Finetune
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.devices import in_threads, num_cores, num_threads, working_bytes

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


def compare_transductive(name: str, features: np.ndarray, episodes: np.ndarray, peak: float) -> Row:
    rival, table, targets = getattr(methods, name), torch.tensor(features), torch.tensor(LABELS)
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


def transductive_rows(dataset: str, peak: float) -> Iterator[Row]:
    embedded = ifr_jax.embed(dataset)
    episodes = draw_episodes(np.asarray(embedded.labels))
    for name, method in METHODS.items():
        if method().needs.unlabelled and name != "pyramid_pool":  # Our own method has no original to race.
            yield compare_transductive(name, embedded.features, episodes, peak)


_NUM_STEPS = 3

Network = Callable[[dict[str, Tensor], Tensor], Tensor]


def compare_finetune(name: str, backbone: Backbone, network: Network, labels: np.ndarray) -> Row:
    """PyTorch has channels last and its fused Adam, and is spared the distortion."""
    size, num_classes = backbone.preprocessing.image_size, int(labels.max()) + 1
    images = np.random.default_rng(0).normal(size=(len(labels), size, size, 3)).astype(np.float32)
    both, targets = torch.tensor(np.concatenate([images, images[:, :, ::-1]])).permute(0, 3, 1, 2), torch.tensor(labels)
    weights = {
        key: (tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor)
        for key, tensor in torch_weights(backbone).items()
    }
    optimizer = torch.optim.Adam([w.requires_grad_() for key, w in weights.items() if "running" not in key], fused=True)

    def theirs() -> None:
        for _ in range(_NUM_STEPS):
            optimizer.zero_grad()
            clean, distorted = network(weights, both).chunk(2)
            functional.cross_entropy(methods.logits_of(distorted, clean, targets, num_classes), targets).backward()
            optimizer.step()

    support = jax.device_put(Support(images, labels, num_classes))
    method, idle = (Finetune(num_steps=steps).for_backbone(backbone) for steps in (_NUM_STEPS, 0))
    program, last_pass = (jax.jit(Finetune.fit).lower(one, support).compile() for one in (method, idle))
    times = medians(theirs, lambda: program(method, support), lambda: last_pass(idle, support), repeats=3)
    note = f"Takes {working_bytes(program) / 1e9:.1f} GB"
    work = f"A `finetune` step of {name}, {len(labels)} images"
    return Row(work, times[0] / _NUM_STEPS, (times[1] - times[2]) / _NUM_STEPS, note)


def finetune_rows(episode: Episode) -> Iterator[Row]:
    resnet = inspect.unwrap(methods.resnet18)  # It is decorated to keep no gradients.
    yield compare_finetune("ResNet-18", episode.backbone, lambda w, x: resnet(w, x).mean((2, 3)), episode.labels)
    vit = load_backbone("accurate")
    design = [getattr(vit.architecture, name) for name in ("num_heads", "eps", "grid_offset")]
    yield compare_finetune("DINOv2-small", vit, lambda w, x: TorchViT(w, *design).tokens(x)[:, 0], episode.labels)


EPISODES, TIMED_STEPS = 600, 2


def baseline_seconds(episode: Episode) -> float:
    """Times the embedding, the prediction and two steps, and counts those steps for all of them."""
    inputs = (episode.maps, episode.targets, episode.views)
    predict, fitting = timed(lambda: methods.fit_ifr(*inputs, num_steps=TIMED_STEPS))
    _, predicting = timed(lambda: predict(episode.query))
    return episode.embedding_seconds + fitting * IFR().num_steps / TIMED_STEPS + predicting


def extrapolated(sizes: np.ndarray, times: Sequence[float], wanted: np.ndarray) -> float:
    """Fits a + b N + c N^2, with no negative term and the least relative error, and sums it over the wanted N."""
    terms, _ = scipy.optimize.nnls(np.vander(sizes, 3) / np.c_[times], np.ones(len(times)))
    return float(np.polyval(terms, wanted).sum())


def whole_rows(source: str) -> Iterator[Row]:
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
            command = [sys.executable, "-m", "benchmarks.timing", "evaluate", *flags]
            return timed(lambda: json.loads(subprocess.check_output(command).splitlines()[-1]))

        (first, cold), (second, warm) = run("first"), run("second")
    note = f"Compiles {first['compiled']} programs; baseline timed at {sizes[chosen].tolist()} images"
    yield Row(f"{EPISODES} standard `ifr` episodes, whole process, empty caches", theirs, cold, note)
    note = f"Compiles {second['compiled']}; {second['adapting'] / warm:.0%} adapting, {1 - useful:.0%} of it padding"
    yield Row("The same, warm caches", theirs, warm, note)


PARTS = ("embedding", "heads", "dense", "release", "tsa", "transductive", "finetune", "whole")


def peaks(size: int = 2048) -> list[float]:
    """Returns the GFLOP/s of a large float32 matrix product in PyTorch and in JAX."""
    theirs = torch.rand(size, size)
    ours = jax.device_put(theirs.numpy())
    return [2e-9 * size**3 / time for time in medians(lambda: theirs @ theirs, lambda: ours @ ours, repeats=15)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default=DIGITS, help="needs 10 classes of more than 50 images")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    episode = functools.cache(functools.partial(Episode.fixed, flags.dataset))
    peak, table = peaks(), []
    parts = {
        "embedding": backbones.rows,
        "heads": lambda: [
            *heads.shortcut(episode(10, 10)),
            *(r for n in (10, 36) for r in heads.linear(episode(10, n))),
        ],
        "dense": lambda: [*heads.dense_step(episode(10, 10), 5, 3), *heads.dense_step(episode(10, 36), 2, 1)],
        "release": lambda: heads.release(episode(10, 10)),
        "tsa": lambda: heads.tsa(episode(5, 5)),
        "transductive": lambda: transductive_rows(flags.dataset, peak[1]),
        "finetune": lambda: finetune_rows(episode(5, 5)),
        "whole": lambda: whole_rows(flags.dataset),
    }
    for part in flags.only:
        for row in parts[part]():
            print(row, file=sys.stderr)
            table.append((row.work, row.baseline, row.ours, row.baseline / row.ours, row.note))
    print(f"{flags.dataset} on {num_cores()} CPU cores, JAX {jax.__version__}, PyTorch {torch.__version__}.")
    print(f"A large matrix product reaches {peak[0]:.0f} GFLOP/s in PyTorch and {peak[1]:.0f} in JAX.\n")
    headers = ("Work", "Baseline (s)", "ifr_jax (s)", "Ratio", "")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", ".3g", ".3g", ",.2f", "")))


if __name__ == "__main__":
    main()
