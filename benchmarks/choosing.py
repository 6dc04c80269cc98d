"""Accuracy against time for every method, on two backbones: `python -m benchmarks.choosing FOLDER [FOLDER ...]`."""

import argparse
import functools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.timing import medians
from ifr_jax import Support, evaluate, load_backbone
from ifr_jax.backbones.contract import Backbone
from ifr_jax.core.outputs import Features
from ifr_jax.data.sampler import Protocol
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Readout
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.devices import chunks, in_threads, num_threads

QUICK, PROTOCOL = ("ncc", "url", "ifr", "copa", "fewture", "pyramid"), "5way5shot"
BACKBONES = {
    "ResNet-18": ("timm/resnet18.a1_in1k", ("ifr_release", "tsa"), "5way5shot"),
    "DINOv2-small": ("facebook/dinov2-small", ("ifr_release",), "5way1shot"),
}
"""Each backbone's name, its slow methods, and the protocol that those are compared on."""


class Row(NamedTuple):
    """`behind` is the paired difference from Pyramid on the row's own episodes, with its 95% interval."""

    backbone: str
    method: str
    episodes: str
    accuracy: float
    behind: float
    interval: float
    head_seconds: float
    seconds: float


@functools.cache
def embedding(backbone: Backbone, form: Readout) -> tuple[Features, float]:
    """Returns the features of some random images, and the seconds that one takes once the backbone is compiled."""
    embedder, size = Embedder(backbone), backbone.preprocessing.image_size
    pixels = list(np.random.default_rng(0).random((2 * embedder.batch_size, size, size, 3), np.float32))

    def embed(batch: Sequence[np.ndarray]) -> Features:
        return embedder(batch, (form,))[0]

    features = embed(pixels[: embedder.batch_size])
    (total,) = medians(lambda: list(in_threads(embed, chunks(pixels, embedder.batch_size), num_threads())), repeats=3)
    return features, total / len(pixels)


def timings(backbone: Backbone, name: str, protocol: str) -> tuple[float, float]:
    """Returns the seconds that one episode takes without and with embedding, once compiled."""
    rules, method = Protocol.named(protocol), METHODS[name]().for_backbone(backbone)
    labels = np.arange(rules.max_ways * (rules.shots or 1)) % rules.max_ways
    count = len(labels) + rules.max_ways * rules.max_queries
    features, per_image = embedding(backbone, method.needs.representation)
    features = jax.tree.map(lambda x: np.resize(x, (count, *x.shape[1:])), features)
    mine, query = (jax.tree.map(lambda x, s=s: x[s], features) for s in (slice(len(labels)), slice(len(labels), None)))
    method = method.specialize(support := Support(mine, labels, rules.max_ways))
    support = support.replace(views=mine[None] if method.needs.num_views else None)
    inputs = (method, support, query)
    head = jax.jit(lambda m, s, q: m.predict(m.fit(s), q)).lower(*inputs).compile()
    (head_seconds,) = medians(lambda: head(*inputs), repeats=3 if name in QUICK else 1)
    return head_seconds, head_seconds + per_image * (count + method.needs.num_views * len(labels))


def compare(
    title: str, backbone: Backbone, folders: Sequence[str], names: Sequence[str], protocol: str, count: int
) -> list[Row]:
    episodes = evaluate(folders, [*names, "pyramid"], backbone=backbone, protocol=protocol, num_episodes=count).episodes

    def scores(name: str) -> np.ndarray:
        return np.array([100 * episode.accuracy for episode in episodes if episode.method == name])

    rows = []
    for name in names:
        difference = scores(name) - scores("pyramid")
        paired = (difference.mean(), 1.96 * difference.std() / math.sqrt(len(difference)))
        times = timings(backbone, name, protocol)
        rows.append(Row(title, name, f"{len(difference)} {protocol}", scores(name).mean(), *paired, *times))
        print(rows[-1], file=sys.stderr)
    return rows


def plot(rows: Sequence[Row], output: Path) -> None:
    """A slow method is placed by its paired difference from Pyramid, since it ran on fewer episodes."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(BACKBONES), sharey=True), BACKBONES, strict=True):
        own = [row for row in rows if row.backbone == title and row.episodes.endswith(PROTOCOL)]
        top = next(row.accuracy for row in own if row.method == "pyramid")
        for row, marker in zip(own, "os^Dv*PX", strict=False):
            axes.errorbar(row.head_seconds, top + row.behind, row.interval, fmt=marker, capsize=2, label=row.method)
        axes.set(title=title, xscale="log", xlabel="Seconds an episode, after embedding")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("5-way 5-shot accuracy (%)")
    figure.supxlabel("A bar is the 95% interval of the difference from pyramid, on the same episodes.", fontsize=9)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(output, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--episodes", type=int, default=5, help="of each dataset (%(default)s)")
    parser.add_argument("--slow-episodes", type=int, default=2, help="the same for tsa and ifr_release (%(default)s)")
    parser.add_argument("--plot", type=Path, default=Path("choosing.png"))
    flags = parser.parse_args()

    rows = []
    for title, (name, slow, protocol) in BACKBONES.items():
        backbone = load_backbone(name)
        rows += compare(title, backbone, flags.folders, QUICK, PROTOCOL, flags.episodes)
        rows += compare(title, backbone, flags.folders, slow, protocol, flags.slow_episodes)
    table = [(*row[:4], f"{row.behind:+.1f} ± {row.interval:.1f}", *row[6:]) for row in rows]
    headers = ("Backbone", "Method", "Episodes", "Accuracy", "Against pyramid", "Head (s)", "With embedding (s)")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=("", "", "", ".1f", "", ".2g", ".3g")))
    plot(rows, flags.plot)


if __name__ == "__main__":
    main()
