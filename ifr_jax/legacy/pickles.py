"""Lets pickles from the first release find their classes. It saved a user's own backbone or method in no other way."""

import importlib
import sys
from typing import Any

from ifr_jax.backbones.models import layers as encoder
from ifr_jax.backbones.models import vit
from ifr_jax.classifier import calibration as assessment
from ifr_jax.classifier.report import Report
from ifr_jax.core import outputs as readouts
from ifr_jax.data import images
from ifr_jax.data.levels import Decoding
from ifr_jax.methods import Representation

_MOVED_MODULES = {
    "backbones.resnet": "backbones.models.resnet",
    "backbones.vit": "backbones.models.vit",
    "backbones.swin": "backbones.models.swin",
    "backbones.layers": "backbones.models.layers",
    "core.representations": "core.outputs",
    "core.stages": "methods.pyramid_features",
}
_RENAMED_STATES = {"ifr": "IFRState", "ifr_release": "IFRReleaseState", "fewture": "FewTUREState", "tsa": "TSAState"}


class _ThreeFieldDecoding:
    """Unpickles as a `Decoding`. Its third field said to read 16 bits as Pillow does, which the levels now cover."""

    def __new__(cls, levels: Any, min_side: int | None, trusts_pillow: bool) -> Any:
        return Decoding(levels, min_side)


def alias_moved_classes() -> None:
    """Makes each old path lead to the present class."""
    for old, new in _MOVED_MODULES.items():
        sys.modules[f"ifr_jax.{old}"] = importlib.import_module(f"ifr_jax.{new}")
    vars(vit).update(_Block=encoder.Block, _LayerScale=encoder.LayerScale)
    vars(images)["Decoding"] = _ThreeFieldDecoding
    vars(assessment)["Report"] = Report
    vars(readouts)["Representation"] = Representation
    for method, state in _RENAMED_STATES.items():
        names = vars(importlib.import_module(f"ifr_jax.methods.{method}"))
        names["_Learned"] = names[state]
        if "Reconstruction" in names:
            names["_Reconstruction"] = names["Reconstruction"]
