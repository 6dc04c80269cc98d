"""Few-shot image classification in JAX and Flax.

Axis names, used throughout (arrays are channels-last):

    N support images    Q query images    K classes    V views of an image
    H, W rows and columns of a map        P = H x W positions    C channels
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ifr_jax import methods
    from ifr_jax.backbones.loading import load_backbone
    from ifr_jax.backbones.preprocessing import Preprocessing
    from ifr_jax.classifier.estimator import Classifier
    from ifr_jax.core.support import Support
    from ifr_jax.evaluation.evaluator import evaluate
    from ifr_jax.pictures.tokens import draw_token_weights
    from ifr_jax.training.episodes import episode_loss

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "Preprocessing",
    "Support",
    "draw_token_weights",
    "episode_loss",
    "evaluate",
    "load_backbone",
    "methods",
]

_HOMES = {
    "Classifier": "classifier.estimator",
    "Preprocessing": "backbones.preprocessing",
    "Support": "core.support",
    "draw_token_weights": "pictures.tokens",
    "episode_loss": "training.episodes",
    "evaluate": "evaluation.evaluator",
    "load_backbone": "backbones.loading",
}


def __getattr__(name: str) -> Any:
    """Imports public names on first use, so that `ifr --help` does not wait for JAX."""
    if name == "methods":
        return importlib.import_module(f"{__name__}.methods")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
