"""Runs a network, and compares its outputs with a reference's."""

import jax
import numpy as np

from ifr_jax import load_backbone
from ifr_jax.backbones import Backbone
from ifr_jax.data.images import decode
from ifr_jax.features.embedder import Embedder

outputs_of = jax.jit(Backbone.outputs)
tokens_of = jax.jit(lambda backbone, images: backbone.tokens(images))


def relative_error(found, expected):
    return np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()


def channels_last(maps):
    return maps.detach().permute(0, 2, 3, 1).numpy()


def from_file(name, path, *readouts):
    """Returns what the whole road from an image's file gives on this backbone."""
    embedder = Embedder(load_backbone(name))
    embedder.batch_size = jax.local_device_count()
    pixels = embedder.preprocessing.resize_compactly(decode(path.read_bytes(), path.name))
    return embedder([pixels], readouts)
