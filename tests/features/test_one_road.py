"""The classifier, the pictures and the evaluator share one store of features."""

import collections

import jax
import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier, draw_token_weights
from ifr_jax.core.outputs import MOMENTS
from ifr_jax.features import decoding
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods import IFR
from tests.drawings import bar

ARRAYS = ([bar(kind, seed) for seed in (1, 2) for kind in ("flat", "upright")], [0, 1, 0, 1])


@pytest.fixture
def decoded(monkeypatch):
    counts, original = collections.Counter(), decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda x, name, *how: counts.update([name]) or original(x, name, *how))
    return counts


@pytest.mark.parametrize("method", ["pyramid", IFR(alpha=0.5, init_scale=1.0, num_steps=1, augmentations=("flip",))])
def test_fitting_a_second_time_embeds_and_decodes_nothing(method, bars, vit, embedded, decoded):
    first = Classifier(method, vit).fit(bars)
    assert set(embedded.values()) == {1} and len(decoded) == 10
    assert set(decoded.values()) == {1 if method == "pyramid" else 2}  # Once for the image, and once for its view.
    embedded.clear()
    decoded.clear()
    second = Classifier(method, vit).fit(bars)
    assert not embedded and not decoded
    np.testing.assert_equal(
        jax.device_get(jax.tree.leaves(second.model_)), jax.device_get(jax.tree.leaves(first.model_))
    )


def test_only_new_arrays_are_embedded(vit, embedded):
    Classifier("ncc", vit).fit(*ARRAYS)
    Classifier("ncc", vit).fit([*ARRAYS[0][:3], bar("upright", 3)], ARRAYS[1])
    assert embedded.total() == 5
    blank = [np.zeros(shape, np.uint8) for shape in ((2, 8), (8, 2))]
    assert len({decoding.content_hash(Image.fromarray(pixels)) for pixels in blank}) == 2


def test_what_one_command_embedded_serves_the_others(run, bars, vit, embedded):
    Classifier("fewture", vit).fit(bars)
    embedded.clear()
    run("ncc,fewture", bars, backbone=vit, protocol="2way2shot")
    draw_token_weights(bars, backbone=vit, shots=1)
    assert not embedded


def test_a_cache_that_cannot_be_written_does_not_stop_a_fit(vit, tmp_path, monkeypatch, caplog, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IFR_JAX_CACHE", str(tmp_path / "file/cache"))
    assert Classifier("ncc", vit).fit(*ARRAYS).predict([bar("upright")]).tolist() == [1]
    assert "Features are not kept for next time" in caplog.text + capsys.readouterr().err


def test_only_a_method_that_specialises_pays_for_it(run, monkeypatch):
    readouts, original = [], FeatureStore.rows
    monkeypatch.setattr(FeatureStore, "rows", lambda *given: readouts.append(given[2].readout) or original(*given))
    run("ncc")
    assert readouts and MOMENTS not in readouts


def test_a_model_is_a_pytree_with_a_pure_function_and_keeps_its_support(classifier, saved, bars):
    model, loaded = classifier.model_, Classifier.load(saved).model_
    pixels = np.stack([model.backbone.preprocessing.resize(Image.open(p).convert("RGB")) for p in bars.glob("*/0.png")])
    np.testing.assert_allclose(jax.jit(type(model).__call__)(model, pixels), model.logits(pixels), atol=1e-3)
    np.testing.assert_equal(jax.tree.leaves(loaded.support), jax.tree.leaves(model.support))
    assert len(loaded.support_features().groups[0]) == 10
    assert np.mean(loaded.held_out.argmax(axis=1) == loaded.gallery.labels) == classifier.report_.accuracy


def test_unlabelled_images_are_refused_by_a_method_that_would_ignore_them(vit):
    with pytest.raises(ValueError, match="Method ncc reads no unlabelled images"):
        Classifier("ncc", vit).fit(*ARRAYS, unlabelled=ARRAYS[0])
