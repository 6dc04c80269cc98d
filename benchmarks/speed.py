"""Times ifr_jax against the PyTorch baseline on real features, in one run on the CPU: `make benchmark`."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from tabulate import tabulate

import ifr_jax
from benchmarks import baseline
from benchmarks.timing import medians, seconds
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.core.method import AUGMENTATIONS, Method
from ifr_jax.data.augmentation import augment
from ifr_jax.data.digits import DIGITS
from ifr_jax.data.images import decode
from ifr_jax.data.sampler import Protocol, Sampler
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.features.execution import num_cores, num_threads
from ifr_jax.methods import IFR, URL


class Row(NamedTuple):
    """One comparison, in seconds."""

    work: str
    baseline: float
    ours: float
    compilation: float | None = None


class Episode:
    """A 10-way episode of real images, embedded by the baseline, in both libraries' layouts."""

    def __init__(self, source: str, num_support: int) -> None:
        self.protocol = f"10way{num_support // 10}shot"
        backbone, dataset = ifr_jax.load_backbone(), open_dataset(locate(source))
        episode = Sampler(source, dataset, Protocol.named(self.protocol), seed=0)(0)
        support, query = (
            np.stack([backbone.preprocessing.resize(decode(dataset.read(i), dataset.locate(i))) for i in images])
            for images in (episode.support, episode.query)
        )
        keys = jax.random.split(jax.random.key(0), num_support)
        views = jax.vmap(lambda key, image: augment(key, image, AUGMENTATIONS))(keys, support)
        weights = {name: torch.tensor(tensor) for name, tensor in to_tensors(backbone).items()}
        inputs = [np.asarray(backbone.preprocessing.normalise(jax.numpy.asarray(x))) for x in (support, views, query)]
        tensors = [torch.tensor(x).permute(0, 3, 1, 2).contiguous() for x in inputs]

        start = time.perf_counter()
        self.maps, self.views, self.query = (baseline.resnet18(weights, images) for images in tensors)
        self.embedding_seconds = time.perf_counter() - start
        self.labels = torch.tensor(episode.support_labels)

    def support(self, method: Method) -> ifr_jax.Support:
        """Returns what the evaluator would read from its cache for the method."""
        support = ifr_jax.Support(channels_last(self.maps), self.labels.numpy(), 10, channels_last(self.views)[None])
        needs = method.specialize(support).needs
        features = needs.representation.of(support.features)
        return jax.device_put(support.replace(features=features, views=support.views if needs.num_views else None))


def channels_last(maps: torch.Tensor) -> np.ndarray:
    return maps.permute(0, 2, 3, 1).contiguous().numpy()


def compilation_seconds(method: Method, support: ifr_jax.Support) -> float:
    """Returns how much longer the first `fit` takes than the second."""
    return seconds(lambda: method.fit(support)) - seconds(lambda: method.fit(support))


def published_ifr(episode: Episode, source: str, repeats: int, num_episodes: int) -> Iterator[Row]:
    method, threads, many = IFR(), num_threads(), 20
    support = episode.support(method)
    compilation = compilation_seconds(method, support)
    fitted = []

    def fit(_: int) -> Any:
        return jax.block_until_ready(method.fit(support))

    with ThreadPoolExecutor(threads) as pool:
        theirs, alone, together = medians(
            lambda: fitted.append(baseline.fit_ifr(episode.maps, episode.labels, episode.views)),
            lambda: list(map(fit, range(many))),
            lambda: list(pool.map(fit, range(many))),
            repeats=repeats,
        )
    yield Row("IFR adaptation, 100 images, one episode at a time", theirs, alone / many, compilation)
    yield Row(f"the same, {threads} episodes in flight as in the evaluator", theirs, together / many, compilation)

    start = time.perf_counter()
    logits = fitted[0](episode.query).numpy()
    whole = episode.embedding_seconds + theirs + time.perf_counter() - start
    np.testing.assert_allclose(method.predict(fit(0), channels_last(episode.query)), logits, atol=1e-3)
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            options: dict[str, Any] = {"protocol": episode.protocol, "num_episodes": num_episodes, "cache_dir": cache}
            start = time.perf_counter()
            ifr_jax.evaluate(source, "ifr", **options)
            ours = (time.perf_counter() - start) / num_episodes
            yield Row(f"a whole IFR episode, mean of {num_episodes}, {state} cache, all costs", whole, ours)


def url(episode: Episode, repeats: int) -> Iterator[Row]:
    method = URL()
    support = episode.support(method)
    compilation = compilation_seconds(method, support)
    works = (lambda: baseline.fit_url(episode.maps, episode.labels), lambda: method.fit(support))
    theirs, ours = medians(*works, repeats=5 * repeats)
    yield Row("URL adaptation, 100 images", theirs, ours, compilation)


def dense_step(episode: Episode, num_steps: int, repeats: int) -> Iterator[Row]:
    method, idle = IFR(attention="dense", num_steps=num_steps), IFR(attention="dense", num_steps=0)
    support, inputs = episode.support(method), (episode.maps, episode.labels, episode.views)
    start = time.perf_counter()
    compiled = jax.jit(IFR.fit).lower(method, support).compile()
    compilation = time.perf_counter() - start
    jax.block_until_ready(idle.fit(support))
    stepwise, fused, ours, last_pass = medians(
        lambda: baseline.fit_ifr(*inputs, num_steps=num_steps),
        lambda: baseline.fit_ifr(*inputs, num_steps=num_steps, softmax=baseline.fused_softmax),
        lambda: compiled(method, support),
        lambda: idle.fit(support),  # Our `fit` ends with a forward pass that the baseline leaves to prediction.
        repeats=repeats,
    )
    step = (ours - last_pass) / num_steps
    yield Row(f"a dense IFR step, {len(episode.labels)} images", stepwise / num_steps, step, compilation)
    yield Row("the same, with a fused softmax in the baseline", fused / num_steps, step, compilation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default=DIGITS, help="needs 10 classes of more than 36 images")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the median of this many")
    parser.add_argument("--episodes", type=int, default=600, help="how many whole episodes ifr_jax runs")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    # 384 is the largest bucket whose attention weights are kept, so it needs more than 500 does.
    memory = [
        subprocess.check_output([sys.executable, "-m", "benchmarks.memory", n], text=True) for n in ("384", "500")
    ]
    small = Episode(flags.dataset, 100)
    rows = [
        *url(small, flags.repeats),
        *published_ifr(small, flags.dataset, flags.repeats, flags.episodes),
        *dense_step(small, 10, flags.repeats),
        *dense_step(Episode(flags.dataset, 360), 3, flags.repeats),
    ]
    print(f"{flags.dataset} on {num_cores()} CPU cores, JAX {jax.__version__}, PyTorch {torch.__version__}\n")
    table = [(row.work, row.baseline, row.ours, row.baseline / row.ours, row.compilation) for row in rows]
    headers = ("Work", "Baseline (s)", "ifr_jax (s)", "Ratio", "Compilation (s)")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", ".3g", ".3g", ",.1f", ".1f")))
    print("\n", *memory, sep="", end="")


if __name__ == "__main__":
    main()
