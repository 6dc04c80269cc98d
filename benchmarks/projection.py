"""Projects the time of one seed of Table 1 on accelerators, from counted work and measured host costs.

python -m benchmarks.projection SPECS --photo MS --icon MS --left MS --cached MS --episode MS
"""

import argparse
import collections
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.synthetic import synthetic_backbone
from ifr_jax.backbones.models.resnet import STEMS, ResNetArchitecture
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sampler import Protocol, Sampler, Sizes
from ifr_jax.data.sources.records import read_spec
from ifr_jax.evaluation.runner import usual_batch_size
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.methods import IFR, URL

EPISODES, CHANNELS = 600, 512
METHODS = 2  # URL, and IFR's shortcut, which does the same products.
UNSPECIFIED = {"mnist": (10, 1000), "cifar10": (10, 1000), "cifar100": (100, 100)}  # Classes, and images of each.
SMALL_IMAGES = ("omniglot", "quickdraw", "traffic_sign", *UNSPECIFIED)


class Work(NamedTuple):
    """What the first of several processes does, with one device each."""

    photos: float = 0
    icons: float = 0
    used: float = 0
    episodes: float = 0
    head_flop: float = 0


def arithmetic(sizes: Sizes) -> int:
    """Returns the multiplications in the shortcut's matrix products."""
    ways, support, query = sizes
    return CHANNELS * (IFR().num_steps * support * (2 * CHANNELS + 5 * ways) + (support + query) * (CHANNELS + ways))


def backbone_flop() -> float:
    """Returns XLA's count for one image in URL's ResNet-18."""
    preprocessing = STEMS["url"].preprocessing
    backbone = synthetic_backbone(ResNetArchitecture("url"), preprocessing)
    image = np.zeros((1, preprocessing.image_size, preprocessing.image_size, 3), np.float32)
    costs: Any = jax.jit(lambda network, x: network(x)).lower(backbone, image).cost_analysis()
    return costs["flops"]


def schedules(specs: Path) -> dict[str, Schedule]:
    """Returns the episodes of the thirteen test sets, whose images are not needed."""
    datasets = {}
    for path in sorted(specs.glob("*_dataset_spec.json")):
        spec = read_spec(path, "test")
        datasets[spec.name] = Dataset("", spec.class_sizes, bytes, str, spec.groups, nodes=spec.nodes)
    for name, (num_classes, size) in UNSPECIFIED.items():
        datasets[name] = Dataset("", dict.fromkeys(map(str, range(num_classes)), size), bytes, str)
    rules = Protocol.named("standard")
    return {name: Schedule({0: Sampler(name, data, rules, 0)}, EPISODES) for name, data in datasets.items()}


def count(name: str, schedule: Schedule, num_devices: int) -> Work:
    def num_images(numbers: range) -> int:
        return len(np.unique(np.concatenate([(*schedule[n].support, *schedule[n].query) for n in numbers])))

    own, batch_size = range(0, EPISODES, num_devices), usual_batch_size(schedule, num_devices)
    buckets = collections.Counter(schedule.bucket(schedule[number], URL().needs) for number in own)
    products = sum(math.ceil(n / batch_size) * batch_size * arithmetic(bucket) for bucket, n in buckets.items())
    embedded = {"icons" if name in SMALL_IMAGES else "photos": num_images(range(EPISODES)) / num_devices}
    return Work(**embedded, used=num_images(own), episodes=len(own), head_flop=2 * METHODS * products)


def seconds(work: Work, image_flop: float, flags: argparse.Namespace) -> dict[str, float]:
    """Returns the phases, which follow one another. Embedding takes as long as the slowest of three things."""
    embedded, rate = work.photos + work.icons, flags.tflops * 1e12
    embedding = {
        "decoding": (work.photos * flags.photo + work.icons * flags.icon) / 1000 / flags.cores,
        "the main process": embedded * flags.left / 1000,
        "the backbone": embedded * image_flop / rate,
    }
    slowest = max(embedding, key=embedding.__getitem__)
    return {
        f"embedding, bound by {slowest}": embedding[slowest],
        "the cache": METHODS * work.used * flags.cached / 1000,
        "episodes on the host": METHODS * work.episodes * flags.episode / 1000,
        "heads on the device": work.head_flop / rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", type=Path, help="a folder of Meta-Dataset's *_dataset_spec.json")
    for cost in ("photo", "icon", "left", "cached", "episode"):
        parser.add_argument(f"--{cost}", type=float, required=True, help="milliseconds, from benchmarks.host")
    parser.add_argument("--cores", type=int, default=10, help="that decode for each device")
    parser.add_argument("--tflops", type=float, default=20, help="what a device sustains")
    flags = parser.parse_args()

    os.environ["IFR_JAX_POLICY"] = "accelerator"
    image_flop, by_name = backbone_flop(), schedules(flags.specs)
    print(f"An image takes {image_flop / 1e9:.2f} GFLOP.")
    for num_devices in (1, 8, 64):
        work = Work(*np.sum([count(name, schedule, num_devices) for name, schedule in by_name.items()], axis=0))
        phases = seconds(work, image_flop, flags)
        print(f"\n{num_devices} devices: {sum(phases.values()):.0f} s")
        print(*(f"  {name}: {value:.3g}" for name, value in work._asdict().items()), sep="\n")
        print(*(f"  {phase}: {value:.1f} s" for phase, value in phases.items()), sep="\n")


if __name__ == "__main__":
    main()
