"""What the methods that tune the backbone need beyond the contract: a backbone, images, and bounded memory."""

import jax
import numpy as np
import pytest
from flax import nnx

from ifr_jax import Classifier, Preprocessing, Support, load_backbone
from ifr_jax.backbones.models.vit import ViT, ViTArchitecture
from ifr_jax.core.tuning import embed_in_blocks
from ifr_jax.methods import DIPA, NCC, TSA, CoPATSA, Finetune
from ifr_jax.runtime.kernels import for_learning_kernels
from tests.drawings import narrow_resnet, synthetic_vit
from tests.samples import OneLayer, TwoBlocks, TwoLayers, logits_of, random_episode, untraced, write_classes

ON_A_VIT = {
    "all": Finetune(1e-3, num_steps=2),
    "norms": Finetune(1e-3, "norms", num_steps=2),
    "lora": Finetune(1e-3, "lora", num_steps=2),
    "dipa": DIPA(num_tuned=2, num_steps=2),
}
IMAGES = np.random.default_rng(0).normal(size=(4, 32, 32, 3)).astype(np.float32)
SUPPORT = Support(IMAGES, [0, 1, 0, 1], num_classes=2)


def on_its_backbone(name):
    if name == "copa_tsa":
        return CoPATSA(num_steps=2).for_backbone(narrow_resnet(32))
    return ON_A_VIT[name].for_backbone(synthetic_vit())


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kept_images", [2, 4])
@pytest.mark.parametrize("name", ["finetune", "dipa"])
def test_blocks_give_what_one_batch_gives(change_policy, name, kept_images):
    method = (
        Finetune(0.01, num_steps=3).for_backbone(TwoLayers())
        if name == "finetune"
        else DIPA(num_steps=3).for_backbone(TwoBlocks())
    )
    support, query = random_episode(shots=(1, 3, 3))
    support = support.replace(mask=np.arange(7) != np.flatnonzero(support.labels == 1)[0])
    expected = logits_of(method, support, query)
    change_policy(kept_activations=kept_images * 2 * 3 * 6)
    np.testing.assert_allclose(logits_of(untraced(method), support, query), expected, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["finetune", "dipa", "copa_tsa"])
def test_500_images_need_under_three_gigabytes(url_weights, name):
    vit = ViT(ViTArchitecture(), Preprocessing(224), rngs=nnx.Rngs(0)) if name != "copa_tsa" else None
    backbone = vit or load_backbone(url_weights)
    method = {"finetune": Finetune, "dipa": DIPA, "copa_tsa": CoPATSA}[name]().for_backbone(backbone)
    size = backbone.preprocessing.image_size
    support = Support(jax.ShapeDtypeStruct((500, size, size, 3), "float32"), np.arange(500) % 50, 50)
    assert jax.jit(type(method).fit).lower(method, support).compile().memory_analysis().temp_size_in_bytes < 3e9


@pytest.mark.parametrize("name", [*ON_A_VIT, "copa_tsa"])
def test_prediction_has_only_the_frozen_backbones_products(name):
    def products(function, *arguments):
        text = jax.jit(function).lower(*arguments).as_text()
        return text.count("stablehlo.dot_general") + text.count("stablehlo.convolution")

    method = on_its_backbone(name)
    state = jax.eval_shape(type(method).fit, method, SUPPORT)
    of_the_head = 2 if name == "copa_tsa" else 1
    assert (
        products(type(method).predict, method, state, IMAGES)
        == products(embed_in_blocks, method.backbone, IMAGES) + of_the_head
    )


@pytest.mark.slow
@pytest.mark.parametrize("tuned", ["all", "norms", "lora"])
def test_a_resnet_in_its_quick_form_learns_as_the_plain_one_does(change_policy, float64, tuned):
    images = np.random.default_rng(0).normal(size=(4, 48, 48, 3))
    method, support = (
        Finetune(1e-3, tuned, num_steps=2).for_backbone(narrow_resnet(48)),
        SUPPORT.replace(features=images),
    )
    quick = logits_of(method, support, images)
    assert np.abs(quick - logits_of(method.replace(learning_rate=0.0), support, images)).max() > 1e-3
    change_policy(uses_cpu_kernels=False)
    np.testing.assert_allclose(quick, logits_of(untraced(method), support, images), atol=1e-6)


@pytest.mark.parametrize(
    "design",
    [{"positions": "rotary", "num_registers": 2, "projection_width": 5}, {"class_token": False}],
)
@pytest.mark.slow
def test_any_vit_can_be_tuned(design):
    vit = ViT(ViTArchitecture(16, 3, 2, 16, 8, 4, **design), Preprocessing(32), rngs=nnx.Rngs(0))
    expected = vit.outputs(IMAGES).pooled
    np.testing.assert_allclose(vit.for_tuning(32).outputs(IMAGES).pooled, expected, atol=1e-5)
    np.testing.assert_allclose(vit.outputs_from(vit.hidden_before(IMAGES, 1), 1).pooled, expected, atol=1e-5)
    frozen = logits_of(NCC(), SUPPORT.replace(features=expected), expected)
    for name in ("lora", "dipa"):
        tuned = logits_of(ON_A_VIT[name].for_backbone(vit), SUPPORT, IMAGES)
        assert np.isfinite(tuned).all() and np.abs(tuned - frozen).max() > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (7, 5), "strides": (2, 3), "padding": 3},
        {"kernel_size": (3, 3), "strides": 2, "padding": "SAME", "feature_group_count": 2},
        {"kernel_size": (2, 2), "padding": "REFLECT"},
        {"kernel_size": (3, 3), "kernel_dilation": 2},
    ],
)
def test_a_convolution_as_a_product_is_the_same(options):
    conv, maps = nnx.Conv(4, 6, **options, rngs=nnx.Rngs(0)), np.random.default_rng(0).random((2, 10, 9, 4), np.float32)
    apply = jax.jit(lambda layer: layer(maps))
    np.testing.assert_allclose(apply(for_learning_kernels(conv)), apply(conv), atol=1e-5)


@pytest.mark.slow
def test_the_held_out_estimate_knows_nothing_of_its_own_images(tmp_path):
    noise = write_classes(tmp_path / "noise", {"all": 40})
    paths, labels = sorted(noise.glob("*/*")), np.arange(40) % 2
    method = Finetune(3e-3, augment=False, num_steps=60)
    classifier = Classifier(method=method, backbone=synthetic_vit()).fit(paths, labels)
    assert classifier.score(paths, labels) > 0.95
    assert classifier.report_.accuracy < 0.75


@pytest.mark.parametrize(
    ("method", "backbone", "message"),
    [
        (DIPA(), lambda: narrow_resnet(16), "blocks of one ViT"),
        (CoPATSA(), synthetic_vit, "this backbone has none"),
        (CoPATSA(layers=("layer2", "layer9")), lambda: narrow_resnet(16), "no 3 x 3 convolution in layer9"),
        (Finetune(tuned="norms"), OneLayer, "no layer for tuned=norms"),
    ],
)
def test_each_says_what_it_lacks(run, method, backbone, message):
    with pytest.raises(ValueError, match=message):
        run({"mine": method}, backbone=backbone())
    with pytest.raises(ValueError, match="for_backbone"):
        method.fit(SUPPORT)


def test_tsa_in_blocks_gives_what_one_batch_gives(change_policy):
    method = TSA(num_steps=3).for_backbone(TwoLayers())
    expected = logits_of(method, *random_episode())
    change_policy(kept_activations=4 * 2 * 3 * 6)
    np.testing.assert_allclose(logits_of(untraced(method), *random_episode()), expected, atol=1e-4)


@pytest.mark.slow
def test_tsa_on_500_images_need_under_two_gigabytes(url_weights):
    # A whole number of blocks compiles in half the time.
    support = Support(jax.ShapeDtypeStruct((528, 84, 84, 3), "float32"), np.arange(528) % 50, 50)
    compiled = jax.jit(TSA.fit).lower(TSA().for_backbone(load_backbone(url_weights)), support).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


def test_hyperparameters_can_be_differentiated_without_the_weights():
    backbone = TwoLayers()
    gradient = jax.grad(lambda m: logits_of(m.for_backbone(backbone), *random_episode())[0, 0])(TSA(num_steps=2))
    assert [leaf != 0 for leaf in jax.tree.leaves(gradient)] == [True, True]


@pytest.mark.slow
def test_the_evaluator_gives_tsa_images(run):
    evaluation = run({"ncc": NCC(), "tsa": TSA(num_steps=0)}, backbone=narrow_resnet(16), num_episodes=2)
    rows = {name: [e.accuracy for e in evaluation.episodes if e.method == name] for name in ("ncc", "tsa")}
    assert rows["tsa"] == rows["ncc"]
    assert "backbone" not in evaluation.summary["config"]["methods"]["tsa"]


def test_tsa_says_what_it_lacks(run):
    with pytest.raises(ValueError, match="for_backbone"):
        TSA().fit(random_episode()[0])
    with pytest.raises(ValueError, match="3 x 3 convolutions, and this backbone has none"):
        run("tsa")
