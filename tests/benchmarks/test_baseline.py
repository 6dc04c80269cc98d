"""The benchmark's baseline computes what it is compared with."""

import numpy as np
import pytest

from tests.reference.synthetic_weights import synthetic_tensor
from tests.samples import FEWTURE, HEADS, REFERENCE

torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
baseline = pytest.importorskip("benchmarks.pytorch.methods")
backbone_baseline = pytest.importorskip("benchmarks.pytorch.backbones")

pytestmark = pytest.mark.slow

MAPS, VIEWS, QUERY = (
    torch.tensor(x).double().permute(0, 3, 1, 2) for x in (HEADS["support"], HEADS["views"][0], HEADS["query"])
)
LABELS = torch.tensor(HEADS["labels"]).long()


def test_url_matches_the_original():
    np.testing.assert_allclose(baseline.fit_url(MAPS, LABELS)(QUERY), HEADS["url_unseen"], atol=1e-6)


@pytest.mark.parametrize("attend", [baseline.plain_attention, baseline.fused_attention])
def test_ifr_matches_the_reference(attend):
    predict = baseline.fit_ifr(MAPS, LABELS, VIEWS, alpha=0.5, init_scale=1.0, attend=attend)
    np.testing.assert_allclose(predict(QUERY), HEADS["ifr_live"], atol=1e-6)


def test_the_release_matches_the_original():
    np.testing.assert_allclose(baseline.fit_release(MAPS, LABELS, VIEWS)(QUERY), HEADS["ifr_release"], atol=1e-6)


def test_tsa_matches_the_original(url_tensors):
    images = torch.tensor(10 * synthetic_tensor("tsa_images", (10, 32, 32, 3))).float().permute(0, 3, 1, 2)
    resnet = backbone_baseline.FoldedResNet({name: torch.tensor(x) for name, x in url_tensors.items()})
    predict = backbone_baseline.fit_tsa(resnet, images[:6], torch.tensor([0, 0, 1, 1, 2, 2]), num_steps=5)
    np.testing.assert_allclose(predict(images[6:]), np.load(REFERENCE / "backbones.npz")["tsa"], atol=1e-3)


@pytest.mark.parametrize("case", ["5shot", "1shot"])
def test_fewture_matches_the_original(case):
    tokens, query = (torch.tensor(FEWTURE[f"{case}_{name}"]).double().flatten(1, 2) for name in ("support", "query"))
    predict = baseline.fit_fewture(tokens.unflatten(0, (4, -1)), temperature=24**-0.5)
    np.testing.assert_allclose(predict(query), FEWTURE[f"{case}_logits"], rtol=0, atol=1e-6)
