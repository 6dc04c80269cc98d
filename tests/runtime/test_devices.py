"""The compiled steps lower for accelerators, on eight devices that never talk to each other."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

from ifr_jax import load_backbone
from ifr_jax.core.method import AUGMENTATIONS
from ifr_jax.core.outputs import Outputs
from ifr_jax.data.sampler import Sizes
from ifr_jax.evaluation.scoring import Batch, Table, evaluation_step
from ifr_jax.features.embedder import Embedder, Layout, augmentation_step, embedding_step
from ifr_jax.methods import IFR, Representation
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.devices import BATCH_AXIS, over_devices
from ifr_jax.runtime.precision import BACKBONE_PRECISIONS, PRECISIONS
from tests.products import as_on_an_accelerator
from tests.samples import on_small_network, random_episode, slow_except

MESH = AbstractMesh((8,), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
CASES = {name: on_small_network(name) for name in METHODS}
CASES["shortcut"] = IFR().specialize(random_episode()[0])


def collectives(step, *inputs):
    """Lowers for both platforms. Inside shard_map the compiler adds no collective, so any is in this text."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x)), inputs)
    with as_on_an_accelerator():
        exported = jax.export.export(step, platforms=("tpu", "cuda"))(*shapes)
    assert (exported.platforms, exported.nr_devices) == (("tpu", "cuda"), 8)
    text = exported.mlir_module()
    assert "manual_computation" in text
    return re.findall(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter|send|recv)", text)


@pytest.mark.parametrize("precision", slow_except(PRECISIONS, "highest"))
@pytest.mark.parametrize("name", slow_except(CASES, "ncc", "url"))
def test_the_evaluation_step(name, precision):
    needs, maps = CASES[name].needs, jax.ShapeDtypeStruct((1, 2, 3, 6), np.float32)
    outputs = Outputs(maps, images=maps)
    plain, view = Layout.of(needs.representation, outputs), Layout.of(Representation.MAPS, outputs)
    table = Table(np.zeros((20, plain.width + needs.num_views * view.width), np.float32), plain, view, needs.num_views)
    batch = Batch.of([], [], Sizes(3, 6, 4), 16)
    assert collectives(evaluation_step(MESH, precision), (CASES[name], table), batch) == []


@pytest.mark.slow
@pytest.mark.parametrize("precision", BACKBONE_PRECISIONS)
def test_the_embedding_steps(url_weights, precision):
    pixels, forms = np.zeros((16, 84, 84, 3), np.uint8), (Representation.MOMENTS, Representation.STAGES)
    backbone = Embedder(load_backbone(url_weights), precision)._on_devices
    assert collectives(embedding_step(MESH, forms, precision), backbone, pixels) == []
    assert collectives(augmentation_step(MESH, AUGMENTATIONS), None, (np.zeros((16, 2), np.uint32), pixels)) == []


def test_a_collective_would_be_found():
    step = over_devices(lambda _, batch: jax.lax.psum(batch, BATCH_AXIS), MESH)
    assert collectives(step, None, np.zeros(8, np.float32)) == ["all_reduce"]
