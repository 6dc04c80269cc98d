"""The shortcuts that a classifier's backbone takes: merged tokens, and products in bfloat16."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones import Checkpoint, hub, loading
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.joint import check_trainable, join
from ifr_jax.backbones.models.merging import cluster
from ifr_jax.backbones.saving import weights_hash
from ifr_jax.errors import InputError
from tests.backbones.comparing import outputs_of
from tests.backbones.test_contract import assert_close, small, some_images

MERGING = "ViT that merges"


def changed(backbone, **fields):
    copy = nnx.clone(backbone)
    copy.architecture = dataclasses.replace(backbone.architecture, **fields)
    return copy


@pytest.fixture
def tiny_accurate(monkeypatch, tmp_path):
    """Has the short names load a small ViT, on a processor with bfloat16 products."""
    vit = small(MERGING).exact()
    checkpoint = Checkpoint(to_tensors(vit), vit.architecture, vit.facts)
    monkeypatch.setattr(hub, "download", lambda *_: tmp_path / "model.safetensors")
    monkeypatch.setattr(loading, "read_checkpoint", lambda _: checkpoint)
    monkeypatch.setitem(hub.MERGING, "accurate:quick", {"merging_block": 1, "kept_share": 0.3})
    monkeypatch.setattr(loading, "MIN_MERGED_SIZE", 32)
    monkeypatch.setattr(loading, "has_bfloat16_products", lambda: True)


def test_merging_patches_that_are_equal_changes_nothing():
    """Without positions, an image of three kinds of patch has three kinds of token, in unequal numbers."""
    vit = nnx.clone(small(MERGING))
    vit.pos_embed[...] *= 0
    kinds = np.random.default_rng(0).normal(size=(3, 3, 8, 8, 3)).astype(np.float32)
    images = kinds[:, np.repeat([0, 1, 2], [11, 4, 1]).reshape(4, 4)].swapaxes(2, 3).reshape(3, 32, 32, 3)
    quick, exact = outputs_of(vit, images), outputs_of(vit.exact(), images)
    assert_close((quick.pooled, quick.stages[:-1]), (exact.pooled, exact.stages[:-1]))


def test_merging_saves_arithmetic_and_leaves_the_earlier_stages():
    def arithmetic(vit):
        return jax.jit(lambda vit, x: vit.outputs(x).pooled).lower(vit, images).cost_analysis()["flops"]

    vit = small(MERGING)
    images = some_images(vit)
    quick, exact = outputs_of(vit, images), outputs_of(vit.exact(), images)
    assert_close(quick.stages[0], exact.stages[0])
    assert quick.maps.shape == exact.maps.shape and not np.allclose(quick.pooled, exact.pooled, atol=1e-3)
    wide = dataclasses.replace(vit.architecture, width=64, mlp_width=256, depth=6)
    vit = nnx.eval_shape(lambda: type(vit)(wide, vit.preprocessing, rngs=nnx.Rngs(0)))
    assert arithmetic(vit) < 0.7 * arithmetic(vit.exact())


def test_clusters_change_continuously_while_their_seeds_change():
    """It looks ever more closely at the largest jump, as the weights of half the patches grow."""
    patches = np.random.default_rng(0).normal(size=(1, 12, 6)).astype(np.float32).repeat(200, axis=0)
    ends, jumps = (0.2, 5), []
    for _ in range(3):
        factors = np.geomspace(*ends, len(patches), dtype=np.float32)
        weights = factors[:, None] ** (np.arange(12, dtype=np.float32) % 2)
        shares = np.asarray(jax.jit(cluster, static_argnums=2)(patches, weights, 4))
        steps = np.abs(np.diff(shares @ shares.mT, axis=0)).max(axis=(1, 2))
        ends, jumps = factors[steps.argmax() :][:2], [*jumps, steps.max()]
    assert jumps[0] > 0.5 and jumps[-1] < 0.05


def test_rounded_products_are_near_the_exact_ones():
    vit = small(MERGING).exact()
    rounded, images = changed(vit, rounds_products=True), some_images(vit)
    found, exact = outputs_of(rounded, images).maps, outputs_of(vit, images).maps
    assert 1e-4 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 2e-2
    assert_close(outputs_of(rounded.for_device(32), images).maps, found)
    assert weights_hash(rounded) == weights_hash(vit)


def test_the_exact_network_is_had_at_any_size():
    joint = join([small(MERGING), small("ResNet18")])
    exact = joint.exact(48)
    assert exact.is_exact and not joint.is_exact and joint.preprocessing.image_size == 32
    assert exact.output_shapes().members[0].maps.shape == (1, 6, 6, 8)
    with pytest.raises(InputError, match="cannot take image_size 44"):
        joint.exact(44)


@pytest.mark.parametrize("fields", [{"kept_share": 0.0}, {"merging_block": 2}, {"class_token": False}])
def test_a_merging_that_cannot_be_done_is_refused(fields):
    with pytest.raises(InputError, match="kept_share"):
        changed(small(MERGING), **fields)


def test_only_a_name_that_asks_loads_the_quick_form(tiny_accurate):
    def form(name, **options):
        architecture = load_backbone(name, **options).architecture
        return architecture.kept_share, architecture.rounds_products

    assert form("accurate") == form("accurate:exact") == (1, False)
    assert form("accurate:quick") == (0.3, True)
    assert form("best:quick") == form("accurate:rounded") == form("accurate:quick", image_size=24) == (1, True)


def test_a_quick_form_is_neither_tuned_nor_trained(tiny_accurate, bars):
    with pytest.raises(InputError, match="leave out the :quick"):
        Classifier("finetune", "accurate:quick").fit(bars)
    with pytest.raises(InputError, match="cannot be trained"):
        check_trainable(load_backbone("accurate:quick"))


@pytest.mark.slow
def test_a_classifier_keeps_its_quick_form_on_another_processor(tiny_accurate, bars, tmp_path, monkeypatch):
    paths = sorted(bars.glob("*/*"))
    labels = [path.parent.name for path in paths]
    whole = Classifier(backbone="accurate:quick").fit(paths, labels)
    Classifier(backbone="accurate:quick").fit(paths[1:], labels[1:]).save(tmp_path / "model")
    default = Classifier().fit(bars).model_.backbone.architecture
    assert (default.kept_share, default.rounds_products) == (1, True)
    assert Classifier("ncc").fit(bars).model_.backbone.is_exact

    monkeypatch.setattr(loading, "has_bfloat16_products", lambda: False)
    added = Classifier.load(tmp_path / "model").partial_fit(paths[:1], labels[:1])
    assert added.model_.backbone.architecture == changed(small(MERGING), rounds_products=True).architecture
    np.testing.assert_allclose(added.predict_proba(paths), whole.predict_proba(paths), atol=1e-5)
