"""Compiles every method, each kind of backbone and a training step for cards that this machine need not have.

It needs the extra `cuda13`, and no GPU. Nothing is run, no kernel is tuned, and Triton's products and cuDNN's attention
are left out. So this shows only that the programs compile, and how much memory XLA plans for them.
The exit status is 1 if one fails or does not fit.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.synthetic import write_dataset
from ifr_jax.backbones.contract import Architecture, Backbone
from ifr_jax.backbones.hub import MERGING
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.models.few_shot import Conv4Architecture, ResNet12Architecture
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.models.swin import SwinArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import Preprocessing, input_shapes
from ifr_jax.backbones.registry import create
from ifr_jax.cli.config import load_config
from ifr_jax.cli.train import training_arguments
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED
from ifr_jax.data.sampler import Protocol
from ifr_jax.evaluation.scoring import Batch, Table, evaluation_step
from ifr_jax.features.embedder import Layout, at_precision, embedding_step
from ifr_jax.methods.pyramid_features import STAGES
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime import kernels, precision
from ifr_jax.runtime.devices import BATCH_AXIS, GIGABYTE
from ifr_jax.training import loop

_JAX_SHARE = 0.75  # Of a card's memory, which is what JAX takes unless it is told otherwise.
# Only timing them on a card finds tiles for Triton's products, so those go to cuBLAS.
_UNTUNED: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_TABLE_ROWS, _NUM_IMAGES = 2048, 128


class Card(NamedTuple):
    """What XLA needs to know of a GPU. Its shared memory is the most that one block of threads may have."""

    capability: tuple[int, int]
    memory: int
    bandwidth: int
    num_cores: int
    threads_per_core: int
    shared_memory: int

    def mesh(self) -> Mesh:
        """Returns one such device, which can be compiled for."""
        facts = {
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "core_count": self.num_cores,
            "threads_per_core_limit": self.threads_per_core,
            **dict.fromkeys(("shared_memory_per_core", "shared_memory_per_block_optin"), self.shared_memory),
            **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
            **{"block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 2**16 - 1, "block_dim_limit_z": 2**16 - 1},
            **{"threads_per_block_limit": 1024, "threads_per_warp": 32, "shared_memory_per_block": 48 * 1024},
            **{"fpus_per_core": 64, "clock_rate_ghz": 1.6, "l2_cache_size": 2**22},  # These only steer fusion.
            "cuda_compute_capability": "{{major: {} minor: {}}}".format(*self.capability),
        }
        device = " ".join(f"{name}: {value}" for name, value in facts.items())
        config = f'gpu_device_info {{{device}}} platform_name: "CUDA" dnn_version_info {{major: 9 minor: 12}}'
        topology = topologies.get_topology_desc("card", "cuda", target_config=config, topology="1x1x1")
        return Mesh(topology.devices, (BATCH_AXIS,))

    @contextlib.contextmanager
    def pretended(self) -> Iterator[None]:
        """Has the library trace what it would on this card."""
        capability = self.capability[0] + self.capability[1] / 10
        with (
            mock.patch.object(jax, "default_backend", lambda: "gpu"),
            mock.patch.object(precision, "compute_capability", lambda: capability),
            mock.patch.object(kernels, "compute_capability", lambda: None),  # cuDNN's attention needs a real card.
        ):
            yield


CARDS = {
    "H100": Card((9, 0), 80 * GIGABYTE, 3350 * GIGABYTE, 132, 2048, 227 * 1024),
    "T4": Card((7, 5), 15 * GIGABYTE, 320 * GIGABYTE, 40, 1024, 64 * 1024),
}

_QUICK: Any = MERGING["accurate:quick"] | {"rounds_products": True}
BACKBONES: dict[str, tuple[Architecture, int]] = {
    "resnet18": (ResNetArchitecture("url"), 84),
    "vit": (ViTArchitecture(), 224),
    "quick_vit": (ViTArchitecture(patch_size=14, layer_scale=True, **_QUICK), 224),
    "convnext": (ConvNeXtArchitecture((96, 192, 384, 768), (3, 3, 9, 3)), 224),
    "swin": (SwinArchitecture(), 224),
    "resnet12": (ResNet12Architecture(), 84),
    "conv4": (Conv4Architecture(), 84),
}
TRAINING = "training"
AT_EVERY_PRECISION = ("resnet18", "vit", "url", TRAINING)


@functools.cache
def backbone_shapes(name: str) -> Backbone:
    architecture, size = BACKBONES[name]
    return nnx.eval_shape(lambda: create(architecture, Preprocessing(size)))


def embedding(name: str, mesh: Mesh, chosen: str) -> jax.stages.Lowered:
    """A batch of images through a backbone."""
    backbone, usable = backbone_shapes(name), precision.usable_precision(chosen)
    on_device = jax.eval_shape(functools.partial(at_precision, precision=usable), backbone)
    step = embedding_step(mesh, (POOLED, MOMENTS, MAPS, STAGES), usable)
    return step.lower(on_device, input_shapes(backbone.preprocessing, _NUM_IMAGES))


def episodes(name: str, mesh: Mesh, chosen: str) -> jax.stages.Lowered:
    """Two of Meta-Dataset's largest episodes; or one, for a method that tunes the backbone."""
    backbone, largest = backbone_shapes("vit" if name == "dipa" else "resnet18"), Protocol.named("standard").largest
    method = METHODS[name]().initialised(jax.random.key(0), backbone.pooled_width(), largest.num_classes)
    method = jax.tree.map(_shape_of, method.for_backbone(backbone))
    needs, outputs = method.needs, backbone.output_shapes()
    plain, view = Layout.of(needs.representation, outputs), Layout.of(MAPS, outputs)
    matrix = jax.ShapeDtypeStruct((_TABLE_ROWS, plain.width + needs.num_views * view.width), np.float32)
    batch = Batch.of([], [], largest, 1 if needs.representation == IMAGES else 2)
    return evaluation_step(mesh, chosen).lower((method, Table(matrix, plain, view, needs.num_views)), batch)


def _shape_of(leaf: Any) -> Any:
    """An array on the host's device cannot be an argument of a program for another."""
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf


@functools.cache
def first_step() -> tuple[loop.Stepper, Any]:
    """Returns the stepper of supervised training at its defaults, and the shapes of its arguments."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as readers:
        write_dataset(images := Path(scratch, "images"), 8, 8, (32, 32))
        keys = {"datasets": images, "objective": "supervised", "architecture": "resnet"}
        (settings,) = load_config("train", [f"--config.{key}={value}" for key, value in keys.items()], "train").values()
        stepper = loop._start(training_arguments(settings), Path(scratch, "work")).stepper
        return stepper, (stepper.start, stepper.batch(0, readers), np.int32(0))


def training(_: str, mesh: Mesh, chosen: str) -> jax.stages.Lowered:
    (stepper, arguments), whole = first_step(), NamedSharding(mesh, PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arguments)
    with mock.patch.object(loop, "products_in", lambda _: precision.products_in(chosen)):
        return jax.jit(functools.partial(stepper._step), donate_argnums=0).lower(*shapes)


PROGRAMS: dict[str, Callable[[str, Mesh, str], jax.stages.Lowered]] = (
    dict.fromkeys(BACKBONES, embedding) | {TRAINING: training} | dict.fromkeys(METHODS, episodes)
)


def compile_for(card: Card, name: str, chosen: str) -> tuple[bool, str]:
    """Returns whether the program compiles and fits, and its gigabytes or its error."""
    try:
        with card.pretended():
            lowered = PROGRAMS[name](name, card.mesh(), chosen)
        usage: Any = lowered.compile(_UNTUNED).memory_analysis()
    except Exception as error:
        return False, f"{type(error).__name__}: {str(error).splitlines()[0]}"
    needed = usage.argument_size_in_bytes + usage.temp_size_in_bytes + usage.output_size_in_bytes
    needed -= usage.alias_size_in_bytes
    fits = needed <= _JAX_SHARE * card.memory
    return fits, f"{needed / GIGABYTE:.2f}" + ("" if fits else ", too much")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS), metavar="NAME")
    flags = parser.parse_args()
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")

    start, failures = time.process_time(), 0
    print("| Card | Program | Precision | Memory (GB) |\n|---|---|---|--:|")
    for card in flags.cards:
        jax.clear_caches()  # What was traced for one card would serve for the next.
        for name in flags.only:
            offered = precision.BACKBONE_PRECISIONS if name in BACKBONES else precision.PRECISIONS
            for chosen in offered if name in AT_EVERY_PRECISION else [precision.PRECISION]:
                is_good, outcome = compile_for(CARDS[card], name, chosen)
                failures += not is_good
                print(f"| {card} | `{name}` | {chosen} | {outcome} |", flush=True)
    print(f"\n{failures} failed or did not fit, in {time.process_time() - start:.0f} s of this process's time.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
