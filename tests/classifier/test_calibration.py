"""The folds, and the scale that calibrates probabilities."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from ifr_jax.classifier.calibration import assign_folds, calibrating_scale


def test_folds_keep_copies_together_and_never_empty_a_class():
    labels, copies = np.array([0, 0, 0, 1, 1, 2, 3, 3]), np.array([0, 0, 2, 3, 3, 5, 6, 7])
    folds = assign_folds(labels, copies, np.eye(8), np.zeros(8, bool), 0)
    assert folds[0] == folds[1] != folds[2] and folds[6] != folds[7]
    assert folds[3:6].tolist() == [-1, -1, -1]


def test_calibration_recovers_the_true_scale_and_is_never_certain():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 5))
    labels = (3 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert calibrating_scale(logits, labels) == pytest.approx(3, 0.1)
    assert 1 / (1 + np.exp(-calibrating_scale(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4)))) == pytest.approx(0.9, 1e-3)


def test_a_large_class_does_not_decide_the_calibration():
    logits, labels = np.eye(2)[[0] * 100 + [0, 0, 1, 1]], np.repeat([0, 1], [100, 4])
    assert scipy.special.expit(calibrating_scale(logits, labels)) == pytest.approx(0.72, abs=0.02)
