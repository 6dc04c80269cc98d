"""Augmented views."""

import numpy as np

from ifr_jax.backbones.contract import wrap
from ifr_jax.features import embedder
from ifr_jax.methods import IFR


def test_a_view_depends_on_seed_image_and_number_alone(backbone):
    embed, image = embedder.Embedder(wrap(backbone)), np.random.default_rng(0).random((16, 16, 3), np.float32)

    def view(hashes, seed=0, number=0):
        spec = embedder.View(seed, number, IFR().augmentations)
        return embed([image] * len(hashes), (IFR().needs.representation,), spec, hashes)[0]

    alone = view([b"a"])[0]
    other_image, among_others = view([b"b", b"a"])
    np.testing.assert_allclose(among_others, alone, atol=1e-6)
    for different in (other_image, view([b"a"], seed=1)[0], view([b"a"], number=1)[0]):
        assert np.abs(different - alone).max() > 1e-3
