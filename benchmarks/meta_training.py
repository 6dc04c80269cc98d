"""Times one step of meta-training, as `ifr train` takes it, against PyTorch on the same batch and weights.

python -m benchmarks.meta_training

For `anil` and `maml`, PyTorch works as learn2learn does: one episode after another, with `create_graph` in the inner
steps. It is spared the cloning of modules. Its networks have the quicker of the two memory formats.
"""

import argparse
import io
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from PIL import Image
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

from benchmarks.timing import Row
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.models.few_shot import NUM_BLOCKS, Conv4Architecture
from ifr_jax.backbones.registry import create
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.levels import Decoding
from ifr_jax.methods import ANIL, MAML, ProtoNet
from ifr_jax.runtime.devices import num_cores
from ifr_jax.training.data import Corpus, FeatureCorpus
from ifr_jax.training.loop import Stepper
from ifr_jax.training.meta import Meta
from ifr_jax.training.objective import Plan

ADAM: dict[str, Any] = {"weight_optimizer": "adam", "learning_rate": 1e-3, "weight_decay": 0.0}
OBJECTIVES = {
    "anil": Meta(ANIL(0.1, 5), ("head",), train_backbone=False, batch_size=32, shots=5, queries=5, **ADAM),
    "maml": Meta(MAML(0.4, 1), batch_size=32, shots=1, queries=1, **ADAM),
    "protonet": Meta(ProtoNet(), ways=60, shots=1, queries=5, batch_statistics=True, **ADAM),
}
"""The episodes of learn2learn's examples for the first two, and of the paper for the last."""

_NUM_CHANNELS, _CLASS_SIZE = 512, 10
_COMPARED_STEPS, _TOLERANCE = 3, 0.02

Weights = dict[str, Tensor]


def conv4(weights: Weights, statistics: Weights, x: Tensor, is_training: bool) -> Tensor:
    for block in (f"blocks.{number}." for number in range(NUM_BLOCKS)):
        x = functional.conv2d(x, weights[block + "conv1.weight"], padding=1)
        moments = statistics[block + "bn1.running_mean"], statistics[block + "bn1.running_var"]
        x = functional.batch_norm(x, *moments, weights[block + "bn1.weight"], weights[block + "bn1.bias"], is_training)
        x = functional.max_pool2d(x, 2).relu()
    return x.flatten(1)


def torch_step(objective: Meta, tensors: Any, inputs: Tensor, labels: Tensor, form: Any) -> Callable[[], float]:
    """Returns a function that takes a step, and gives the loss before it. `inputs` are [episodes, images, ...]."""
    method: Any = objective.method
    targets = torch.arange(objective.ways).repeat_interleave(objective.shots)
    tensors = {name: torch.tensor(x) for name, x in tensors.items()}
    statistics = {name: x for name, x in tensors.items() if "running" in name}
    start = {
        name: x.to(memory_format=form) if x.ndim == 4 else x for name, x in tensors.items() if "running" not in name
    }
    width = len(start["blocks.3.bn1.bias"]) if start else inputs.shape[-1]
    start |= {"kernel": torch.zeros(objective.ways, width), "bias": torch.zeros(objective.ways)}
    optimizer = torch.optim.Adam([x.requires_grad_() for x in start.values()], objective.learning_rate, fused=True)

    def embed(weights: Weights, x: Tensor) -> Tensor:
        return conv4(weights, statistics, x, objective.batch_statistics) if statistics else x

    def by_prototypes(episode: Tensor) -> Tensor:
        support, query = embed(start, episode).tensor_split([len(targets)])
        return -(torch.cdist(query, support.unflatten(0, (objective.ways, -1)).mean(dim=1)) ** 2)

    def by_descent(episode: Tensor) -> Tensor:
        weights, (support, query) = start, episode.tensor_split([len(targets)])
        for _ in range(method.num_steps):
            logits = functional.linear(embed(weights, support), weights["kernel"], weights["bias"])
            gradients = torch.autograd.grad(
                functional.cross_entropy(logits, targets), [*weights.values()], create_graph=True
            )
            weights = {
                name: x - method.learning_rate * g for (name, x), g in zip(weights.items(), gradients, strict=True)
            }
        return functional.linear(embed(weights, query), weights["kernel"], weights["bias"])

    def step() -> float:
        optimizer.zero_grad()
        total, classify = 0.0, by_prototypes if isinstance(method, ProtoNet) else by_descent
        for episode, own in zip(inputs, labels, strict=True):
            loss = functional.cross_entropy(classify(episode), own) / len(inputs)
            loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    return step


def compare(name: str, objective: Meta, width: int = 64, repeats: int = 7, clock: Any = time.perf_counter) -> Row:
    """Checks that the first steps have the same losses on both sides, and then times more."""
    rng, sizes = np.random.default_rng(0), dict.fromkeys(map(str, range(objective.ways)), _CLASS_SIZE)

    def read(image: int) -> bytes:
        ink = np.random.default_rng(image).random((28, 28)) < 0.1
        Image.fromarray(~ink).save(encoded := io.BytesIO(), "PNG")
        return encoded.getvalue()

    datasets, backbone = {"noise": Dataset("noise", sizes, read, str)}, None
    corpus: Corpus = FeatureCorpus(datasets, [rng.random((len(sizes) * _CLASS_SIZE, _NUM_CHANNELS), np.float32) / 4])
    if objective.train_backbone:
        architecture = Conv4Architecture((width,) * NUM_BLOCKS, grey=True)
        backbone = create(architecture, architecture.default_preprocessing())
        corpus = Corpus(datasets, [Decoding()], backbone.preprocessing)
    tensors = {} if backbone is None else to_tensors(backbone)
    stepper = Stepper(objective, objective.model(backbone, corpus, nnx.Rngs(0)), corpus, Plan())
    with ThreadPoolExecutor(1) as readers:
        state, batch = stepper.replicate(stepper.start), stepper.batch(0, readers)

    def ours() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(stepper.step(state, batch, np.int32(0)))
        return float(metrics["loss"])

    inputs, labels = torch.tensor(np.array(batch.images)), torch.tensor(np.array(batch.labels)).long()
    inputs = inputs if backbone is None else 1 - inputs[:, :, None, :, :, 0] / 255
    forms = [torch.contiguous_format] if backbone is None else [torch.contiguous_format, torch.channels_last]
    steps = [ours, *(torch_step(objective, tensors, inputs, labels, form) for form in forms)]
    losses = np.array([[step() for step in steps] for _ in range(_COMPARED_STEPS)])
    np.testing.assert_allclose(losses[:, 1:], losses[:, :1].repeat(len(forms), axis=1), rtol=_TOLERANCE)

    def seconds(step: Callable[[], float]) -> float:
        start = clock()
        step()
        return clock() - start

    own, *theirs = np.median([list(map(seconds, steps)) for _ in range(repeats)], axis=0)
    episodes = f"{objective.batch_size} x {objective.ways}-way {objective.shots}-shot, {objective.queries} queries"
    return Row(f"`{name}`", min(theirs), own, episodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OBJECTIVES, default=OBJECTIVES)
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for one core of a busy machine")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    torch.set_num_threads(num_cores())

    clock = time.process_time if flags.cpu_time else time.perf_counter
    rows = [compare(name, OBJECTIVES[name], clock=clock) for name in flags.only]
    table = [(row.work, row.note, 1000 * row.baseline, 1000 * row.ours, row.baseline / row.ours) for row in rows]
    print(f"{num_cores()} CPU cores, JAX {jax.__version__}, PyTorch {torch.__version__}.\n")
    headers = ("Method", "Episodes in a step", "PyTorch (ms)", "ifr_jax (ms)", "Ratio")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
