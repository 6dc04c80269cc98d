"""Signatures are stored with classifiers, so the same pixels must give the same ones in every release."""

import numpy as np
import pytest

from ifr_jax.features.signatures import Signature

PIXELS = (np.arange(64 * 64 * 3) % 251).astype(np.uint8).reshape(64, 64, 3)


@pytest.mark.parametrize("pixels", [PIXELS, np.float32(PIXELS / 255)], ids=["bytes", "fractions"])
def test_a_signature_is_what_stored_classifiers_hold(pixels):
    digest, sketch = Signature.of(pixels)
    assert digest.hex() == "2ffe74f47a7bb7350e913f6b9259080c"
    assert np.frombuffer(sketch, "<f4")[[0, 1, 2, -1]] == pytest.approx([72.4, 44.31, 84.58, -24.68], abs=0.01)
