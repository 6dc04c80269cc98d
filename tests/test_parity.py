"""The methods against the outputs of the original implementations."""

import json

import jax
import numpy as np
import pytest

from ifr_jax import Support, load_backbone
from ifr_jax.methods import TSA
from ifr_jax.methods.registry import METHODS
from tests.reference.synthetic_weights import synthetic_tensor
from tests.samples import FEWTURE, HEADS, REFERENCE, logits_of

CASES = json.loads((REFERENCE / "cases.json").read_text())["heads"]
FEWTURE_CASES = json.loads((REFERENCE / "cases.json").read_text())["fewture"]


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
    method = METHODS["fewture"](**FEWTURE_CASES[case])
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


@pytest.mark.slow
@precisions
def test_tsa_matches_the_original(url_weights, dtype, tolerance, full_compilation):
    images = (10 * synthetic_tensor("tsa_images", (10, 32, 32, 3))).astype(dtype)
    method = TSA(adapter_learning_rate=0.5, learning_rate=1.0, num_steps=5).for_backbone(load_backbone(url_weights))
    with jax.enable_x64(dtype == "float64"):
        logits = logits_of(method, Support(images[:6], [0, 0, 1, 1, 2, 2], num_classes=3), images[6:])
    assert logits.dtype == dtype
    np.testing.assert_allclose(logits, np.load(REFERENCE / "backbones.npz")["tsa"], rtol=0, atol=tolerance)
