"""The methods against the outputs of the original implementations."""

import json

import jax
import numpy as np
import pytest

from ifr_jax import Queries, Support, load_backbone
from ifr_jax.methods import DIPA, TSA, CoPATSA, Finetune
from ifr_jax.methods.finetune import Distortion
from ifr_jax.methods.registry import METHODS
from tests.drawings import synthetic_vit
from tests.reference.synthetic_weights import synthetic_tensor
from tests.samples import FEWTURE, HEADS, REFERENCE, logits_of

CASES = json.loads((REFERENCE / "cases.json").read_text())["heads"]
FEWTURE_CASES = json.loads((REFERENCE / "cases.json").read_text())["fewture"]
MORE_HEADS, TUNING = np.load(REFERENCE / "more_heads.npz"), np.load(REFERENCE / "tuning.npz")
MORE_CASES = [name.split("_", 1) for name in MORE_HEADS if name.split("_", 1)[1] in METHODS]
TUNED_VITS = {
    "dipa": DIPA(num_tuned=3, num_joined=2, num_steps=5),
    "finetune_augmented": Finetune(learning_rate=1e-3, num_steps=5),
    **{f"finetune_{part}": Finetune(1e-3, part, augment=False, num_steps=5) for part in ("all", "norms", "lora")},
}


THEIR_SETTINGS = {"paddle": {"prior_weight": 1.0}, "pt_map": {"preprocessing": "easyfsl"}}


def method_of(case):
    return METHODS[max((name for name in METHODS if case.startswith(name)), key=len)](**CASES[case])


def error_of(method, case, dtype):
    scale = np.where(np.arange(32) < 16, 1.0, 5e-3 if case == "ifr_faint" else 1.0)
    maps, views, query = ((HEADS[name] * scale).astype(dtype) for name in ("support", "views", "query"))
    with jax.enable_x64(dtype == "float64"):
        logits = logits_of(method, Support(maps, HEADS["labels"], num_classes=5, views=views), query)
    assert logits.dtype == dtype
    return np.abs(np.asarray(logits) - HEADS[case]).max()


precisions = pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-3), pytest.param("float64", 1e-6, marks=pytest.mark.slow)]
)


@precisions
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith(tuple(METHODS))])
def test_matches_the_original(case, dtype, tolerance):
    assert error_of(method_of(case), case, dtype) < tolerance


@precisions
@pytest.mark.parametrize("case", ["ifr", "ifr_faint"])
def test_the_dense_path_matches_where_the_shortcut_would_run(case, dtype, tolerance):
    assert error_of(method_of(case).replace(attention="dense"), case, dtype) < tolerance


@pytest.mark.parametrize(
    ("name", "case"), [("url", "url_unseen"), ("ifr", "ifr"), ("ifr_release", "ifr_release"), ("copa", "copa")]
)
def test_defaults_are_the_published_settings(name, case):
    assert METHODS[name]() == method_of(case)


@precisions
@pytest.mark.parametrize("case", FEWTURE_CASES)
def test_fewture_matches_the_original(case, dtype, tolerance):
    method = METHODS["fewture"](default_temperature=0.0, **FEWTURE_CASES[case])
    maps, query = (FEWTURE[f"{case}_{name}"].astype(dtype) for name in ("support", "query"))
    support = Support(maps, FEWTURE[f"{case}_labels"], num_classes=4)
    with jax.enable_x64(dtype == "float64"):
        state = method.fit(support)
        found = {
            "token_weights": method.token_weights(state),
            "logits": method.predict(state, query),
            "logits_unweighted": logits_of(method.replace(num_steps=0), support, query),
        }
    for name, values in found.items():
        assert values.dtype == dtype
        np.testing.assert_allclose(values, FEWTURE[f"{case}_{name}"], rtol=0, atol=tolerance)


@precisions
@pytest.mark.parametrize(
    ("episode", "name"),
    [case if case[0] == "wide" else pytest.param(*case, marks=pytest.mark.slow) for case in MORE_CASES],
)
def test_a_baseline_or_transductive_head_matches_the_original_at_its_defaults(episode, name, dtype, tolerance):
    labelled, query = (MORE_HEADS[f"{episode}_{part}"].astype(dtype) for part in ("support", "query"))
    labels, method = MORE_HEADS[f"{episode}_labels"], METHODS[name](**THEIR_SETTINGS.get(name, {}))
    with jax.enable_x64(dtype == "float64"):
        state = method.fit(Support(labelled, labels, int(labels.max()) + 1), unlabelled=Queries(query))
        found = method.predict(state, query)
        if name in ("laplacian_shot", "pt_map", "paddle"):
            found = jax.nn.softmax(found)
        elif name == "probe":
            found = jax.nn.log_softmax(found)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, MORE_HEADS[f"{episode}_{name}"], rtol=0, atol=tolerance)


def tuned_logits(method, backbone, dtype):
    images = (10 * synthetic_tensor("tsa_images", (10, 32, 32, 3))).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        support = Support(images[:6], [0, 0, 1, 1, 2, 2], num_classes=3)
        logits = logits_of(method.for_backbone(backbone), support, images[6:])
    assert logits.dtype == dtype
    return logits


@pytest.mark.slow
@precisions
def test_tsa_matches_the_original(url_weights, dtype, tolerance, full_compilation):
    logits = tuned_logits(TSA(num_steps=5), load_backbone(url_weights), dtype)
    np.testing.assert_allclose(logits, np.load(REFERENCE / "backbones.npz")["tsa"], rtol=0, atol=tolerance)


@pytest.mark.slow
@precisions
def test_copa_tsa_matches_the_original(url_weights, dtype, tolerance, full_compilation):
    logits = tuned_logits(CoPATSA(num_steps=5), load_backbone(url_weights), dtype)
    np.testing.assert_allclose(logits, TUNING["copa_tsa"], rtol=0, atol=tolerance)


@pytest.mark.slow
@precisions
@pytest.mark.parametrize("case", TUNED_VITS)
def test_a_tuned_vit_matches_the_original(case, dtype, tolerance):
    logits = tuned_logits(TUNED_VITS[case], synthetic_vit(), dtype)
    np.testing.assert_allclose(logits, TUNING[case], rtol=0, atol=tolerance)


def test_a_distortion_matches_the_original():
    image = 10 * synthetic_tensor("tsa_images", (10, 32, 32, 3))[0, :8, :8]
    distortion = Distortion(*jax.numpy.array([0.4, 0.6, 1.3]), jax.numpy.array([1, -1]))
    np.testing.assert_allclose(distortion(jax.numpy.asarray(image)), TUNING["distorted"], atol=1e-5)
