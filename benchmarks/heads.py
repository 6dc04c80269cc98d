"""Methods beside PyTorch on one episode, on the CPU: `python -m benchmarks.heads NAME`.

Where both sides predict, their logits are checked against each other. `benchmarks.speed` prints the other rows.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from tabulate import tabulate

import ifr_jax
from benchmarks import run_one_of
from benchmarks.backbones import default_backbone, embedded, torch_weights
from benchmarks.pytorch import methods
from benchmarks.pytorch.backbones import FoldedResNet, fit_tsa
from benchmarks.pytorch.methods import fit_fewture, fit_release
from benchmarks.timing import Row, medians, seconds, timed
from ifr_jax import Support
from ifr_jax.core.method import AUGMENTATIONS, Method
from ifr_jax.core.outputs import Features
from ifr_jax.data import sampler
from ifr_jax.data.augmentation import augment
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import decode
from ifr_jax.data.sources import locate, open_dataset
from ifr_jax.data.sources.benchmarks import DIGITS
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import IFR, TSA, URL, FewTURE, IFRRelease, Pyramid, Representation
from ifr_jax.runtime.devices import in_threads, num_cores, num_threads
from ifr_jax.runtime.precision import cast_floats, full_precision


class Episode:
    """The baseline embeds it afresh, as the papers' code does.

    Attributes:
        pixels: Of the support, its views and the queries, from 0 to 1.
        images: The same, normalised and channels first.
        maps, views, query: The baseline's maps of each, which took `embedding_seconds`.
    """

    def __init__(self, dataset: Dataset, drawn: sampler.Episode) -> None:
        self.backbone, self.labels, self.ways = default_backbone(), drawn.support_labels, drawn.sizes.num_classes
        preprocessing, self.targets = self.backbone.preprocessing, torch.tensor(drawn.support_labels).long()
        support, query = (
            np.stack([preprocessing.resize(decode(dataset.read(i), dataset.locate(i))) for i in images])
            for images in (drawn.support, drawn.query)
        )
        keys = jax.random.split(jax.random.key(0), len(support))
        views = jax.jit(jax.vmap(functools.partial(augment, names=AUGMENTATIONS)))(keys, support)
        self.pixels = (support, np.asarray(views), query)
        self.images = [torch.tensor(preprocessing.normalise(x)).permute(0, 3, 1, 2) for x in self.pixels]

        weights, start = torch_weights(self.backbone), time.perf_counter()
        self.maps, self.views, self.query = (methods.resnet18(weights, x.contiguous()) for x in self.images)
        self.embedding_seconds = time.perf_counter() - start

    @classmethod
    def fixed(cls, source: str, ways: int, shots: int) -> "Episode":
        dataset = open_dataset(locate(source))
        return cls(dataset, sampler.Sampler(source, dataset, sampler.Protocol.named(f"{ways}way{shots}shot"), 0)(0))

    def support(self, method: Method) -> ifr_jax.Support:
        """Returns what the evaluator would read from its cache for the method."""
        support = ifr_jax.Support(channels_last(self.maps), self.labels, self.ways, channels_last(self.views)[None])
        needs = method.specialize(support).needs
        features = needs.representation.of(support.features)
        return jax.device_put(support.replace(features=features, views=support.views if needs.num_views else None))


def channels_last(maps: torch.Tensor) -> np.ndarray:
    return maps.permute(0, 2, 3, 1).contiguous().numpy()


def compiled(method: Method, support: Support, query: Features) -> tuple[Callable[..., jax.Array], str]:
    """Returns a function that fits and predicts, and a note of how long it took to compile."""
    inputs, start = jax.device_put((method.specialize(support), support, query)), time.perf_counter()
    program = jax.jit(lambda m, s, q: m.predict(m.fit(s), q)).lower(*inputs).compile()
    return lambda *_: jax.block_until_ready(program(*inputs)), f"Compiles in {time.perf_counter() - start:.0f} s"


def in_flight(work: Callable[[int], Any], rounds: int) -> float:
    """Returns the seconds for each call, with one on every core, as the evaluator runs."""
    count = rounds * num_threads()
    return seconds(lambda: list(in_threads(work, range(count), num_threads()))) / count


def shortcut(episode: Episode) -> Iterator[Row]:
    query = Representation.MOMENTS.of(channels_last(episode.query))
    ours, note = compiled(IFR(), episode.support(IFR()), query)
    expected, theirs = timed(lambda: methods.fit_ifr(episode.maps, episode.targets, episode.views)(episode.query))
    np.testing.assert_allclose(ours(), expected, atol=1e-3)
    yield Row(f"`ifr`, fit and predict, {len(episode.labels)} images", theirs, medians(ours, repeats=21)[0], note)
    yield Row("The same, an episode on each core", theirs, in_flight(ours, 20))


def linear(episode: Episode) -> Iterator[Row]:
    embedder = Embedder(episode.backbone)
    support, query = (embedded(embedder, pixels, Representation.STAGES) for pixels in episode.pixels[::2])
    works = {
        "`url`": compiled(URL(), episode.support(URL()), Representation.POOLED.of(channels_last(episode.query))),
        "`pyramid` against URL's head": compiled(Pyramid(), Support(support, episode.labels, episode.ways), query),
    }
    for name, (ours, note) in works.items():
        times = medians(lambda: methods.fit_url(episode.maps, episode.targets)(episode.query), ours, repeats=9)
        yield Row(f"{name}, fit and predict, {len(episode.labels)} images", times[0], times[1], note)


def dense_step(episode: Episode, num_steps: int, repeats: int) -> Iterator[Row]:
    method, idle = IFR(attention="dense", num_steps=num_steps), IFR(attention="dense", num_steps=0)
    support, inputs = episode.support(method), (episode.maps, episode.targets, episode.views)
    program = jax.jit(IFR.fit).lower(method, support).compile()
    jax.block_until_ready(idle.fit(support))
    stepwise, fused, ours, last_pass = medians(
        lambda: methods.fit_ifr(*inputs, num_steps=num_steps),
        lambda: methods.fit_ifr(*inputs, num_steps=num_steps, attend=methods.fused_attention),
        lambda: program(method, support),
        lambda: idle.fit(support),  # Our `fit` ends with a forward pass that the baseline leaves to prediction.
        repeats=repeats,
    )
    step, rows, channels = (ours - last_pass) / num_steps, episode.maps[:, 0].numel(), episode.maps.shape[1]
    gigaflop = 1e-9 * rows * channels * (8 * rows + 10 * channels)  # Four products with the keys, five with a C x C.
    work = f"A dense IFR step, {len(episode.labels)} images"
    yield Row(work, stepwise / num_steps, step, f"Needs {gigaflop:.0f} GFLOP")
    yield Row("The same, against fused attention with our algebra", fused / num_steps, step)


def release(episode: Episode) -> Iterator[Row]:
    embedder = Embedder(episode.backbone)
    ours, note = compiled(IFRRelease(), episode.support(IFRRelease()), channels_last(episode.query))
    embedded(embedder, episode.pixels[0][:1], Representation.MAPS)
    embedding = seconds(lambda: embedded(embedder, np.concatenate(episode.pixels), Representation.MAPS))
    expected, theirs = timed(lambda: methods.fit_release(episode.maps, episode.targets, episode.views)(episode.query))
    found, adapting = timed(ours)
    note += f"; logits within {np.abs(found - expected.numpy()).max():.0e}"
    work = f"`ifr_release`, {len(episode.labels)} images, embedding included"
    yield Row(work, episode.embedding_seconds + theirs, embedding + adapting, note)
    yield Row("The same, an episode on each core", episode.embedding_seconds + theirs, embedding + in_flight(ours, 1))


def tsa(episode: Episode) -> Iterator[Row]:
    (images, _, query), resnet = episode.images, FoldedResNet(torch_weights(episode.backbone))
    support = Support(channels_last(images), episode.labels, episode.ways)
    ours, note = compiled(TSA().for_backbone(episode.backbone), support, channels_last(query))
    expected, theirs = timed(lambda: fit_tsa(resnet, images, episode.targets)(query))
    found, alone = timed(ours)
    note += f"; logits within {np.abs(found - expected.numpy()).max():.0e}"
    yield Row(f"`tsa`, a whole episode of {len(images)} images", theirs, alone, note)
    yield Row("The same, an episode on each core", theirs, in_flight(ours, 1))


WAYS = 10
NUM_STEPS = IFRRelease().num_steps


class Case(NamedTuple):
    """A size of episode. PyTorch takes only `baseline_steps`, which all cost the same; we take every step."""

    shots: int
    attentions: tuple[str, ...]
    baseline_steps: int
    repeats: int


CASES = {
    50: Case(shots=5, attentions=("auto", "dense"), baseline_steps=NUM_STEPS, repeats=3),
    360: Case(shots=36, attentions=("linear",), baseline_steps=2, repeats=1),
}


def run_baseline(episode: Episode, num_steps: int) -> tuple[np.ndarray, float]:
    """Returns PyTorch's logits after some steps, and the seconds in which it would take them all and predict."""
    predict, fitting = timed(lambda: fit_release(episode.maps, episode.targets, episode.views, num_steps))
    logits, predicting = timed(lambda: predict(episode.query))
    return logits.numpy(), fitting * NUM_STEPS / num_steps + predicting


def compare_release(dataset: str, case: Case) -> Iterator[Row]:
    episode = Episode.fixed(dataset, WAYS, case.shots)
    support, query = episode.support(IFRRelease()), channels_last(episode.query)
    programs = [compiled(IFRRelease(attention=attention), support, query)[0] for attention in case.attentions]
    fit_release(episode.maps[:1], episode.targets[:1], episode.views[:1], 1)  # The first step imports modules.

    rounds = [[run_baseline(episode, case.baseline_steps), *map(timed, programs)] for _ in range(case.repeats)]
    expected, *logits = (result for result, _ in rounds[-1])
    theirs, *ours = (statistics.median(time for _, time in runs) for runs in zip(*rounds, strict=True))
    for attention, found, own in zip(case.attentions, logits, ours, strict=True):
        if case.baseline_steps == NUM_STEPS:
            note = f"Logits within {np.abs(found - expected).max():.0e}"
        else:
            note = f"PyTorch's from {case.baseline_steps} steps"
        yield Row(f"`{attention}`, {len(episode.labels)} images", theirs, own, note)


def release_speed(parser: argparse.ArgumentParser) -> None:
    """Times each form of the attention of `ifr_release` against PyTorch."""
    parser.add_argument("--dataset", default=DIGITS, help="needs 10 classes of more than 50 images")
    parser.add_argument("--images", type=int, nargs="+", choices=CASES, default=list(CASES))
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    table = []
    for size in flags.images:
        for row in compare_release(flags.dataset, CASES[size]):
            print(row, f"with a load average of {os.getloadavg()[0]:.1f}", file=sys.stderr)
            table.append((row.work, row.baseline, row.ours, row.baseline / row.ours, row.note))
    print(f"{flags.dataset} on {num_cores()} CPU cores, JAX {jax.__version__}, PyTorch {torch.__version__}.\n")
    headers = ("Fit and predict", "PyTorch (s)", "ifr_jax (s)", "Ratio", "")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", ".3g", ".3g", ".1f", "")))


ERROR_WAYS, ERROR_SHOTS = 10, 5
REFERENCE = ("dense", "float64")
ERROR_CASES = (("dense", "float32"), ("auto", "float32"), ("linear", "float64"))


def release_logits(episode: Episode, attention: str, dtype: str) -> np.ndarray:
    method = IFRRelease(attention=attention)
    inputs = episode.support(method), channels_last(episode.query)
    with jax.enable_x64(dtype == "float64"), full_precision():
        support, query = cast_floats(inputs, dtype)
        return np.asarray(method.predict(method.fit(support), query))


def release_error(parser: argparse.ArgumentParser) -> None:
    """The error of the expansion in `ifr_release`, beside that of rounding."""
    parser.add_argument("--dataset", default=DIGITS)
    episode = Episode.fixed(parser.parse_args().dataset, ERROR_WAYS, ERROR_SHOTS)

    expected = release_logits(episode, *REFERENCE)
    table = [(*case, np.abs(release_logits(episode, *case) - expected).max()) for case in ERROR_CASES]
    print(tabulate(table, ("Attention", "Type", "Largest error in a logit"), tablefmt="pipe", floatfmt=".1e"))


FEWTURE_WAYS, QUERIES, SIDE, CHANNELS = 5, 75, 14, 384


def compare_fewture(shots: int, repeats: int) -> Row:
    """Times fitting and prediction together on random tokens, and checks that both sides give the same logits."""
    rng = np.random.default_rng(0)
    maps, query = (
        rng.standard_normal((size, SIDE, SIDE, CHANNELS), np.float32) for size in (FEWTURE_WAYS * shots, QUERIES)
    )
    support, method = (
        Support(maps, np.arange(FEWTURE_WAYS).repeat(shots), FEWTURE_WAYS),
        FewTURE(CHANNELS**-0.5, mask_across_images=True),
    )
    tokens, query_tokens = torch.tensor(maps).view(FEWTURE_WAYS, shots, -1, CHANNELS), torch.tensor(query).flatten(1, 2)
    logits = {}

    def theirs() -> None:
        logits["theirs"] = fit_fewture(tokens, CHANNELS**-0.5)(query_tokens).numpy()

    def ours() -> None:
        logits["ours"] = np.asarray(method.predict(method.fit(support), query))

    first = seconds(ours)
    baseline, compiled = medians(theirs, ours, repeats=repeats)
    np.testing.assert_allclose(logits["ours"], logits["theirs"], atol=1e-3)
    return Row(
        f"{FEWTURE_WAYS}-way {shots}-shot, {QUERIES} queries, fit and predict",
        baseline,
        compiled,
        f"{first - compiled:.1f}",
    )


def fewture(parser: argparse.ArgumentParser) -> None:
    """Times FewTURE's head against PyTorch."""
    parser.add_argument("--repeats", type=int, default=3, help="each time is the median of this many")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    rows = [compare_fewture(shots, flags.repeats) for shots in (5, 1)]
    versions = f"JAX {jax.__version__}, PyTorch {torch.__version__}"
    print(f"{SIDE**2} tokens of {CHANNELS} channels on {num_cores()} CPU cores, {versions}\n")
    table = [(row.work, row.baseline, row.ours, row.baseline / row.ours, row.note) for row in rows]
    headers = ("Work", "Baseline (s)", "ifr_jax (s)", "Ratio", "Compilation (s)")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", ".3g", ".3g", ",.1f", ".1f")))


if __name__ == "__main__":
    run_one_of(release_speed, release_error, fewture)
