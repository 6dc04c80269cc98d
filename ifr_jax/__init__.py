"""Few-shot image classification in JAX and Flax.

Input that cannot be used raises `ValueError`, with one line that gives the cause and the remedy. In the examples,
`photos` is a folder with a subfolder of images for each of five or more classes.

Arrays have their channels last, and their axes have these names throughout.

| Axis | Counts |
|---|---|
| N, Q | Support (labelled) images, and query images |
| K | Classes |
| V | Augmented views of an image |
| H, W, P | A map's rows, its columns, and its H x W positions |
| C, E | The channels of a map, and of an embedding |
"""

import sys as _sys

from etils import epy

from ifr_jax.legacy import pickles as _pickles

_sys.meta_path.append(_pickles.Finder())

# Each name is imported on first use, so that `ifr --help` does not wait for JAX.
with epy.lazy_api_imports(globals()):
    from ifr_jax import backbones, methods
    from ifr_jax.backbones.loading import load_backbone
    from ifr_jax.backbones.preprocessing import Preprocessing
    from ifr_jax.classifier.classifier import Classifier
    from ifr_jax.core.support import Queries, Support
    from ifr_jax.embedding import embed
    from ifr_jax.evaluation.evaluate import evaluate
    from ifr_jax.evaluation.schedule import episodes
    from ifr_jax.pictures import draw_token_weights
    from ifr_jax.training.meta import episode_loss

__version__ = "0.3.0"
__all__ = [
    "Classifier",
    "Preprocessing",
    "Queries",
    "Support",
    "backbones",
    "draw_token_weights",
    "embed",
    "episode_loss",
    "episodes",
    "evaluate",
    "load_backbone",
    "methods",
]
