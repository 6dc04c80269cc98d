"""What a backbone's quick form gains, and what it loses: `python -m benchmarks.quick_form NAME`."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import run_one_of
from benchmarks.accuracy import are_right
from benchmarks.domains import NUM_EPISODES, NUM_QUERIES, embed_domain, format_by_domain
from benchmarks.peers import TEST_DOMAINS, draw_tasks
from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones.hub import PINNED_REVISIONS, SHORT_NAMES
from ifr_jax.features.embedder import Embedder
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.runtime.devices import num_cores
from ifr_jax.runtime.precision import has_bfloat16_products

Predict = Callable[[Sequence[str]], Any]


def accuracy(parser: argparse.ArgumentParser) -> None:
    """Pyramid on the quick form and on the published network, on the same episodes with every class."""
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TEST_DOMAINS)
    parser.add_argument("--backbone", default="accurate")
    parser.add_argument("--bfloat16", action="store_true", help="try only the rounded products, emulated if need be")
    parser.add_argument("--images", type=int, default=20, help="the first so many of each class are used")
    flags = parser.parse_args()

    cache_programs()

    def episodes(embedder: Embedder, name: str) -> Iterator[list[float]]:
        folders = sorted((flags.data / name).iterdir())
        paths = [path for folder in folders for path in sorted(folder.iterdir())[: flags.images]]
        domain, rng = embed_domain(embedder, paths, [path.parent.name for path in paths]), np.random.default_rng(0)
        for shots in (1, 5):
            drawn = (domain.draw(np.arange(len(folders)), shots, NUM_QUERIES, rng) for _ in range(NUM_EPISODES))
            yield [100 * are_right(domain, *episode).mean() for episode in drawn]

    forms = ":exact", ":rounded" if flags.bfloat16 else ":quick"
    with mock.patch("ifr_jax.backbones.loading.has_bfloat16_products", lambda: flags.bfloat16):
        embedders = [Embedder(load_backbone(flags.backbone + form)) for form in forms]
    exact, quick = (np.array([list(episodes(embedder, name)) for name in flags.domains]) for embedder in embedders)
    for title, found in zip((*forms, "Difference"), (exact, quick, quick - exact), strict=True):
        print(f"| {title} | {format_by_domain(found[:, 0])} | {format_by_domain(found[:, 1])} |")


def peers(name: str, support: Sequence[str], labels: Sequence[int], scratch: Path) -> dict[str, Predict]:
    """Returns the published network in PyTorch and in ONNX Runtime, each under a logistic regression."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    import torch

    from benchmarks import peer_baseline

    network = peer_baseline.load_network(name, SHORT_NAMES[name], PINNED_REVISIONS[SHORT_NAMES[name]])
    example, file = network.pixels(peer_baseline.read(support[:2])), scratch / "network.onnx"
    torch.onnx.export(network, (example,), file, input_names=["x"], dynamic_axes={"x": {0: "N"}}, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_cores()
    session = onnxruntime.InferenceSession(file, options)

    def in_onnx_runtime(pixels: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {"x": pixels.numpy()})[0])

    def in_bfloat16(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return network(pixels).float()

    def fitted(forward: Callable[[torch.Tensor], torch.Tensor]) -> Predict:
        own: Any = peer_baseline.Network(network.model, network.processor)
        own.forward = forward
        return peer_baseline.fit_linear(own, support, labels)

    forwards: dict[str, Any] = {"PyTorch": network, "ONNX Runtime": in_onnx_runtime}
    forwards |= {"PyTorch in bfloat16": in_bfloat16} if has_bfloat16_products() else {}
    return {title: fitted(forward) for title, forward in forwards.items()}


def speed(parser: argparse.ArgumentParser) -> None:
    """Images a second from JPEG files to labels. The contenders take turns in one process, with no cached features."""
    parser.add_argument("folder", type=Path, help="class folders of JPEGs")
    parser.add_argument("--backbone", default="accurate")
    parser.add_argument("--images", type=int, default=16, help="in each turn")
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()

    cache_programs()
    (task,) = draw_tasks(flags.folder, 1, NUM_QUERIES, seed=0)
    support, labels, query = task.support[:6], task.support_labels[:6], task.query[: flags.images]

    def rate(predict: Predict, paths: Sequence[str] = query) -> float:
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, IFR_JAX_CACHE=empty):
            start = time.perf_counter()
            predict(paths)
            return len(paths) / (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as scratch:
        fit = functools.partial(Classifier.fit, X=support, y=labels)
        names = flags.backbone, flags.backbone + ":quick"
        contenders: dict[str, Predict] = {f"`{name}`": fit(Classifier(backbone=name)).predict for name in names}
        contenders |= peers(flags.backbone, support, labels, Path(scratch))
    for predict in contenders.values():
        rate(predict, support)
    turns = [list(map(rate, contenders.values())) for _ in range(flags.turns)]
    print(f"| Contender | Images a second | `{names[0]}` against it | `{names[1]}` against it |\n|---|--:|--:|--:|")
    for title, rates in zip(contenders, by_contender := np.transpose(turns), strict=True):
        ratios = (f"{np.median(x):.2f} ({x.min():.2f} to {x.max():.2f})" for x in by_contender[:2] / rates)
        print(f"| {title} | {np.median(rates):.2f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    run_one_of(accuracy, speed)
