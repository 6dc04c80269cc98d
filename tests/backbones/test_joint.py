"""Several backbones as one: each member must see and give just what it does alone."""

import dataclasses
import pickle
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from ifr_jax import Classifier, Preprocessing, Support, draw_token_weights, episode_loss, load_backbone
from ifr_jax.backbones import Facts, register_network
from ifr_jax.backbones.contract import wrap
from ifr_jax.backbones.joint import JointFacts, join, split_name
from ifr_jax.backbones.saving import (
    complete_network,
    describe_backbone,
    describe_network,
    restore_checkpoint,
    weights_hash,
    write_converted,
)
from ifr_jax.classifier.explaining import covered_copies
from ifr_jax.classifier.places import some_thumbnails
from ifr_jax.cli.evaluate import resolve_backbone
from ifr_jax.cli.main import main
from ifr_jax.core.method import AUGMENTATIONS
from ifr_jax.core.outputs import POOLED
from ifr_jax.features.embedder import Embedder, augmentation_step
from ifr_jax.methods import NCC, FewTURE
from ifr_jax.methods.pyramid import LEARNED, log_prior
from ifr_jax.methods.pyramid_features import STAGES
from ifr_jax.runtime.devices import local_mesh
from tests.drawings import narrow_resnet, small_vit
from tests.products import imitating_rounding
from tests.samples import OneLayer

CROPPED = Preprocessing(24, (0.5,) * 3, (0.2,) * 3, "bicubic", crop_fraction=0.75, keep_aspect_ratio=True)
SQUEEZED = Preprocessing(32, interpolation="aligned")


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a ResNet and a ViT, whose preprocessing differs in every field."""
    folder, resnet, vit = tmp_path_factory.mktemp("members"), narrow_resnet(32), small_vit()
    resnet.facts, vit.facts = Facts(SQUEEZED), Facts(CROPPED, saw_imagenet=True, licence="mit")
    write_converted(resnet, folder / "resnet")
    write_converted(vit, folder / "vit")
    return folder


@pytest.fixture(scope="module")
def name(folder):
    return f"{folder}/vit+{folder}/resnet"


@pytest.fixture(scope="module")
def joint(name):
    return load_backbone(name)


@pytest.fixture(scope="module")
def alone(folder):
    return [load_backbone(folder / member) for member in ("vit", "resnet")]


@pytest.fixture(scope="module")
def fitted(name, bars):
    return Classifier(backbone=name).fit(bars)


def test_each_members_part_is_what_it_gives_alone(fitted, alone):
    model, first, start = fitted.model_, 0, 0
    with Image.open(model.examples[0].path) as file:
        image = file.convert("RGB")
    assert image.width != image.height and model.support_features().family == "tokens+four stages"
    for member in alone:
        pooled, stages = Embedder(member)([member.preprocessing.resize(image)], [POOLED, STAGES])
        np.testing.assert_allclose(model.vectors[:1, start : start + pooled.shape[1]], unit(pooled), atol=1e-5)
        for found, expected in zip(model.support_features().groups[first:], stages.groups, strict=False):
            np.testing.assert_allclose(found[:1], expected, atol=1e-5 * np.abs(expected).max())
        first, start = first + len(stages.groups), start + pooled.shape[1]
    assert (first, start) == (len(model.support_features().groups), model.vectors.shape[1])
    seen = Image.fromarray(CROPPED.resize_compactly(image)).resize((64, 64), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(some_thumbnails(model, 1)[0], seen)


def test_the_maps_share_the_coarsest_grid_and_count_alike():
    fine, coarse = wrap(OneLayer(32)), wrap(OneLayer(16, seed=1))
    images = tuple(np.random.default_rng(0).normal(size=(2, n, n, 3)).astype(np.float32) for n in (32, 16))
    outputs = jax.jit(lambda backbone: backbone.outputs((100 * images[0], images[1])))(join([fine, coarse]))
    shrink = np.array([[3, 3, 1, 0], [0, 1, 3, 3]]) / 7
    expected = np.einsum("hi,wj,nijc->nhwc", shrink, shrink, outputs.members[0].maps), outputs.members[1].maps
    for found, maps in zip(np.split(np.asarray(outputs.maps), 2, axis=-1), map(np.asarray, expected), strict=True):
        np.testing.assert_allclose(found, maps / np.sqrt(np.mean(maps**2, axis=(1, 2, 3), keepdims=True)), atol=1e-5)


def test_each_member_starts_with_an_equal_share_under_its_own_prior():
    spreads = {"tokens": np.full(10, 0.9, np.float32), "four stages": np.full(12, 0.001, np.float32)}
    found = jax.nn.softmax(log_prior(LEARNED, "tokens+four stages", jax.numpy.hstack(list(spreads.values())), 0.0))
    expected = [np.exp(log_prior(LEARNED, family, jax.numpy.asarray(own), 0.0)) / 2 for family, own in spreads.items()]
    np.testing.assert_allclose(found, np.hstack(expected), atol=1e-6)


def test_choices_reach_every_member(name, joint, tmp_path):
    write_converted(joint, tmp_path / "both")
    for source in (name, tmp_path / "both"):
        changed = load_backbone(source, image_size=16, preprocessing={"std": (1, 1, 1)}, pooling="mean")
        expected = tuple(dataclasses.replace(own, image_size=16, std=(1, 1, 1)) for own in (CROPPED, SQUEEZED))
        assert changed.preprocessing.members == tuple(member.preprocessing for member in changed.members) == expected
        assert (changed.facts.pooling, changed.output_shapes().pooling) == ("mean", "mean+mean")
    assert joint.with_pooling("mean").output_shapes().pooling == "mean+mean"
    assert joint.output_shapes().pooling == "embedding+mean"


def test_the_facts_follow_from_the_members(joint):
    assert (joint.saw_imagenet, joint.facts.licence) == (True, "mit + unknown")
    plain = JointFacts.of([Facts(CROPPED, temperature=0.1, pooling="mean"), Facts(SQUEEZED)])
    assert (plain.saw_imagenet, plain.licence, plain.temperature, plain.pooling) == (False, None, None, "embedding")


def test_a_stored_joint_backbone_and_a_plain_module_can_be_members(joint, tmp_path):
    @register_network()
    class Dropping(OneLayer):
        def __init__(self):
            super().__init__()
            self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))

    write_converted(joint, tmp_path / "both")
    write_converted(wrap(Dropping()), tmp_path / "plain")
    three = load_backbone(f"{tmp_path}/both+{tmp_path}/plain")
    assert [own.image_size for own in three.preprocessing.members] == [24, 32, 16]
    write_converted(three, tmp_path / "three")
    loaded = load_backbone(tmp_path / "three")
    assert (weights_hash(loaded), describe_backbone(loaded)) == (weights_hash(three), describe_backbone(three))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))


def test_a_members_description_takes_fields_that_were_added_since(joint):
    earlier = describe_backbone(joint)
    del earlier["architecture"]["members"][0]["architecture"]["grid_offset"]
    assert complete_network(earlier)["architecture"] == describe_network(joint)["architecture"]
    assert restore_checkpoint({}, earlier)[1:] == (joint.architecture, joint.facts)
    earlier["architecture"]["members"][0]["module"] = "Mine"
    with pytest.raises(ValueError, match="No network 'Mine' is registered"):
        restore_checkpoint({}, earlier)


def test_a_path_that_exists_keeps_its_plus(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "vit", "c++/a+b")
    assert load_backbone("c++/a+b").preprocessing == CROPPED
    assert split_name("x+c++/a+b+y") == ["x", "c++/a+b", "y"]
    assert split_name(f"x+file://{tmp_path}/c++/a+b") == ["x", f"file://{tmp_path}/c++/a+b"]
    resolved = resolve_backbone({"backbone": f"a+b+{folder}/resnet", "weights_dir": "c++"})
    assert split_name(resolved) == [f"{tmp_path}/c++/a+b", f"{folder}/resnet"]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("vit+", {}, r"vit\+ has an empty part"),
        ("vit++resnet", {}, "has an empty part"),
        ("vit+resnet+vit", {}, "names vit more than once"),
        ("vit+absent", {}, r"Cannot use absent, a member of vit\+absent.* does not exist"),
        ("resnet+vit", {"image_size": 20}, "Cannot use vit, .* cannot take image_size 20"),
    ],
)
def test_a_bad_name_is_refused(folder, monkeypatch, given, options, message):
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match=message):
        load_backbone(given, **options)


def test_one_array_is_not_taken_for_a_tuple(joint):
    for function in (joint, joint.preprocessing.normalise):
        with pytest.raises(ValueError, match=r"takes a tuple .* each of its 2 members"):
            function(np.zeros((2, 32, 32, 3), np.float32))


def test_what_would_change_the_weights_is_refused(name, joint, run, shapes, tmp_path, capsys):
    with pytest.raises(ValueError, match="tunes the backbone cannot use a joint one"):
        run("tsa", backbone=joint)
    pixels = np.zeros((2, 32, 32, 3), np.float32)
    with pytest.raises(ValueError, match="joint backbone cannot be trained"):
        episode_loss(NCC(), joint, Support(pixels, [0, 1], 2), pixels, [0, 1])
    assert main(["train", f"--config.datasets={shapes}", f"--config.backbone={name}", f"--workdir={tmp_path}/out"])
    assert "joint backbone cannot be trained" in capsys.readouterr().err


def test_a_cover_hides_the_same_part_of_the_image_from_each_member():
    """An image's red is its column and its green its row, so the hidden values say where a cover lies."""
    columns, rows = np.meshgrid(np.arange(240), np.arange(120))
    image = Image.fromarray(np.dstack([columns, rows, rows]).astype(np.uint8))
    both = (dataclasses.replace(CROPPED, image_size=96), Preprocessing(120))
    pixels = tuple(own.resize(image) for own in both)
    copies = covered_copies(pixels, both, image.size)
    assert len(copies) == 49
    for number, copy in enumerate(copies):
        corner = np.array([75, 15]) + 90 / 8 * np.array([number % 7, number // 7])  # The crop is 90 pixels wide.
        for covered, plain in zip(copy, pixels, strict=True):
            hidden = 255 * plain[(covered != plain).any(axis=-1)][:, :2]
            np.testing.assert_allclose([hidden.min(axis=0), hidden.max(axis=0)], [corner, corner + 90 / 4], atol=3)


def test_a_classifier_is_saved_and_pickled_whole(fitted, bars, tmp_path):
    expected = fitted.predict_proba(bars)
    assert expected.argmax(axis=1).tolist() == [0] * 5 + [1] * 5
    fitted.save(tmp_path / "model")
    for copy in (Classifier.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        assert copy.backbone.facts == fitted.model_.backbone.facts
        np.testing.assert_array_equal(copy.predict_proba(bars), expected)


@pytest.mark.slow
def test_pictures_show_the_first_members_view(fitted, joint, bars):
    with Image.open(bars / "flat/0.png") as file:
        expected = CROPPED.resize(file.convert("RGB"))
    tokens = draw_token_weights(bars, backbone=joint, method=FewTURE(num_steps=1), shots=5)
    for figure in (fitted.explain(bars / "flat/0.png"), tokens):
        np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), expected)


@pytest.mark.slow
def test_each_member_gets_the_view_that_it_would_alone():
    step, rng = augmentation_step(local_mesh(), AUGMENTATIONS), np.random.default_rng(0)
    seeds = rng.integers(2**32, size=(8, 2), dtype=np.uint32)
    pixels = rng.integers(256, size=(8, 24, 24, 3), dtype=np.uint8), rng.random((8, 16, 16, 3), np.float32)
    for found, own in zip(step(None, (seeds, pixels)), pixels, strict=True):
        np.testing.assert_allclose(found, step(None, (seeds, own)), atol=1e-6)


@pytest.mark.slow
def test_results_resume_and_another_order_is_another_experiment(folder, name, run, tmp_path, embedded):
    workdir = tmp_path / "out"
    first = run("ncc", backbone=name, workdir=workdir).summary
    assert set(embedded.values()) == {1}
    assert main(["convert", name, "--output", str(tmp_path / "both")]) == 0
    assert run("ncc", backbone=tmp_path / "both", workdir=workdir).summary["results"] == first["results"]
    for other in ({"backbone": f"{folder}/resnet+{folder}/vit"}, {"backbone": name, "pooling": "mean"}):
        with pytest.raises(ValueError, match="different"):
            run("ncc", workdir=workdir, **other)
    assert main(["report", str(workdir), "--output", str(tmp_path / "report")]) == 0
    (page,) = (tmp_path / "report").glob("*.html")
    assert "image_size=24" in page.read_text() and "image_size=32" in page.read_text()


@pytest.mark.slow
def test_a_lower_precision_reaches_every_member(joint):
    pixels = [joint.preprocessing.resize(Image.effect_mandelbrot((60, 40), (-2, -1, 1, 1), 50).convert("RGB"))]
    with imitating_rounding():
        exact, *lower = (Embedder(joint, chosen)(pixels, [POOLED])[0] for chosen in ("highest", "mixed", "bfloat16"))
    for rounded in lower:
        assert rounded.dtype == np.float32
        for errors in np.split(np.abs(rounded - exact), [16], axis=1):
            assert 1e-5 < errors.max() < 0.05


def test_each_member_takes_its_quickest_form_for_its_own_size():
    small, large = narrow_resnet(32), narrow_resnet(128)
    found = join([small, large]).for_device(128).members
    assert [nnx.graphdef(member) for member in found] == [nnx.graphdef(small), nnx.graphdef(large.for_device(128))]
