"""The folds, and the scale that calibrates probabilities."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from ifr_jax import Classifier
from ifr_jax.classifier import calibration
from ifr_jax.classifier.calibration import _pool_weight, assign_folds, calibrating_scale
from tests.drawings import bar


def folds_of(labels, clusters, copies=None):
    size = len(labels)
    copies = np.arange(size) if copies is None else np.array(copies)
    return assign_folds(np.array(labels), copies, np.array(clusters), np.eye(size), np.zeros(size, bool), 0)


def test_folds_keep_copies_together_and_never_empty_a_class():
    copies = [0, 0, 2, 3, 3, 5, 6, 7]
    folds = folds_of([0, 0, 0, 1, 1, 2, 3, 3], copies, copies)
    assert folds[0] == folds[1] != folds[2] and folds[6] != folds[7]
    assert folds[3:6].tolist() == [-1, -1, -1]


def test_every_class_loses_a_sitting_at_once():
    folds = folds_of(np.repeat(range(5), 4), [*np.repeat(range(8), 2), -1, -1, -1, -1]).reshape(5, 2, 2)
    assert (folds[:4, :, 0] == folds[:4, :, 1]).all()
    assert np.sort(folds.reshape(5, 4)).tolist() == [[0, 0, 1, 1]] * 5


def test_a_group_of_several_classes_is_held_out_whole_unless_that_would_empty_a_class():
    days = np.tile(np.repeat(range(3), 2), 3)
    folds = folds_of(np.repeat(range(3), 6), days)
    assert len(set(zip(days, folds, strict=True))) == len(set(folds)) == 3
    ring = folds_of([0, 0, 1, 1, 2, 2], [0, 1, 1, 2, 2, 0])
    assert np.sort(ring.reshape(3, 2)).tolist() == [[0, 1]] * 3


def test_held_out_images_at_chance_do_not_flatten_the_probabilities():
    logits = np.random.default_rng(0).normal(size=(10, 2))
    assert np.ptp(scipy.special.softmax(calibrating_scale(logits, logits.argmin(axis=1)) * logits, axis=1)) > 0.2


def test_a_pool_loses_its_weight_only_as_it_harms_the_held_out_images():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    logits, noise = 2 * np.eye(3)[labels] + rng.normal(size=(60, 3)), rng.normal(size=(60, 3))
    assert _pool_weight(logits, logits + 0.5 * np.eye(3)[labels], labels) == 1
    assert _pool_weight(logits, logits + 4 * noise, labels) == 0


@pytest.mark.slow
def test_a_pool_without_weight_leaves_the_classifier_as_it_was(classifier, bars, vit, monkeypatch):
    def logits_at(weight):
        monkeypatch.setattr(calibration, "_pool_weight", lambda *_: weight)
        pooled = Classifier(backbone=vit).fit(bars, unlabelled=[bar("flat", 100 + seed) for seed in range(8)])
        return pooled.decision_function(bars) / pooled.model_.scale

    none, half, whole = map(logits_at, (0, 0.5, 1))
    np.testing.assert_allclose(none, classifier.decision_function(bars) / classifier.model_.scale, atol=5e-3)
    np.testing.assert_allclose(half, (none + whole) / 2, atol=5e-3)
    assert np.abs(whole - none).max() > 0.05


def test_calibration_recovers_the_true_scale_and_is_never_certain():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 5))
    labels = (3 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert calibrating_scale(logits, labels) == pytest.approx(3, 0.1)
    assert 1 / (1 + np.exp(-calibrating_scale(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4)))) == pytest.approx(0.9, 1e-3)


def test_a_large_class_does_not_decide_the_calibration():
    logits, labels = np.eye(2)[[0] * 100 + [0, 0, 1, 1]], np.repeat([0, 1], [100, 4])
    assert scipy.special.expit(calibrating_scale(logits, labels)) == pytest.approx(0.72, abs=0.02)
