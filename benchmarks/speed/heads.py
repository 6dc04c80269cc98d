"""Methods, on one episode. Where both sides predict, their logits are checked against each other."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import baseline
from benchmarks.backbone_baseline import FoldedResNet, fit_tsa
from benchmarks.speed.embedding import embedded
from benchmarks.speed.episode import Episode, channels_last, torch_weights
from benchmarks.timing import Row, medians, seconds, timed
from ifr_jax import Support
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import Features
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import IFR, TSA, URL, IFRRelease, Pyramid, Representation
from ifr_jax.runtime.devices import in_threads, num_threads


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
    expected, theirs = timed(lambda: baseline.fit_ifr(episode.maps, episode.targets, episode.views)(episode.query))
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
        times = medians(lambda: baseline.fit_url(episode.maps, episode.targets)(episode.query), ours, repeats=9)
        yield Row(f"{name}, fit and predict, {len(episode.labels)} images", times[0], times[1], note)


def dense_step(episode: Episode, num_steps: int, repeats: int) -> Iterator[Row]:
    method, idle = IFR(attention="dense", num_steps=num_steps), IFR(attention="dense", num_steps=0)
    support, inputs = episode.support(method), (episode.maps, episode.targets, episode.views)
    program = jax.jit(IFR.fit).lower(method, support).compile()
    jax.block_until_ready(idle.fit(support))
    stepwise, fused, ours, last_pass = medians(
        lambda: baseline.fit_ifr(*inputs, num_steps=num_steps),
        lambda: baseline.fit_ifr(*inputs, num_steps=num_steps, attend=baseline.fused_attention),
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
    expected, theirs = timed(lambda: baseline.fit_release(episode.maps, episode.targets, episode.views)(episode.query))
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
