"""The few-shot methods, and what a new one is made of.

A method learns from a few labelled images, the support, and then labels others, the queries. Each is an immutable
pytree of hyperparameters with `fit` and `predict`, which `Method` describes. Commands and configs know it by its name.

| Kind | Name and class |
|---|---|
| Baselines | `ncc` (`NCC`), `simpleshot` (`SimpleShot`), `probe` (`Probe`), `mahalanobis` (`Mahalanobis`) |
| Learned matrices | `url` (`URL`), `copa` (`CoPA`) |
| Positions of the maps | `ifr` (`IFR`), `ifr_release` (`IFRRelease`), `fewture` (`FewTURE`) |
| Several depths | `pyramid` (`Pyramid`) |
| Transductive | `bd_cspn` (`BDCSPN`), `laplacian_shot` (`LaplacianShot`), `tim` (`TIM`), `alpha_tim` (`AlphaTIM`) |
| | `pt_map` (`PTMAP`), `paddle` (`PADDLE`), `pyramid_pool` (`PyramidPool`) |
| Tuning the backbone | `tsa` (`TSA`), `copa_tsa` (`CoPATSA`), `finetune` (`Finetune`), `dipa` (`DIPA`) |
| Meta-learned | `protonet` (`ProtoNet`), `matching` (`Matching`), `r2d2` (`R2D2`), `frn` (`FRN`) |
| | `feat` (`FEAT`), `anil` (`ANIL`), `maml` (`MAML`) |

In the equations, "pooled features" are one vector for each image, as the backbone's `pooling` chooses it. Adadelta and
Adam are as PyTorch has them, with any weight decay added to the gradient. Each step reads the whole support.

**Transductive methods** also read images that have no labels. In an evaluation those are the episode's queries, so
tables mark these methods with `*`. In `Classifier` they are what you give as `unlabelled`. Given none, each method
still fits, from the support alone. `predict` still treats each image alone. The published ones have their authors'
defaults, or those of [EasyFSL](https://github.com/sicara/easy-few-shot-learning)'s benchmark, but for PADDLE's
weight. These were chosen on miniImageNet with other backbones, so search a grid before you conclude much from a small
difference.

**Methods that tune the backbone** run it forwards and backwards in every step, so they are far slower than the rest. A
large support goes through it in blocks, which bounds the memory. In Python their features are normalised images [N,
size, size, 3], and they need the backbone, as in `TSA().for_backbone(backbone)`. They cannot tune several backbones
joined by `+`. A classifier tunes afresh for each fold of its held-out estimate, and saves what was learned beside the
original weights.

**Meta-learned methods** are made to be trained on episodes, by `ifr train`. Those that hold learned arrays refuse to
run until they have been. The training run's folder then serves as a method's name, and `load` reads it in Python.
"""

import enum

from ifr_jax.core import outputs
from ifr_jax.core.method import Method, Needs
from ifr_jax.core.outputs import Readout
from ifr_jax.fields import static, weights
from ifr_jax.methods import pyramid_features
from ifr_jax.methods.anil import ANIL
from ifr_jax.methods.bd_cspn import BDCSPN
from ifr_jax.methods.copa import CoPA
from ifr_jax.methods.copa_tsa import CoPATSA
from ifr_jax.methods.dipa import DIPA
from ifr_jax.methods.feat import FEAT
from ifr_jax.methods.fewture import FewTURE
from ifr_jax.methods.finetune import Finetune
from ifr_jax.methods.frn import FRN
from ifr_jax.methods.ifr import IFR
from ifr_jax.methods.ifr_release import IFRRelease
from ifr_jax.methods.laplacian_shot import LaplacianShot
from ifr_jax.methods.mahalanobis import Mahalanobis
from ifr_jax.methods.maml import MAML
from ifr_jax.methods.matching import Matching
from ifr_jax.methods.ncc import NCC
from ifr_jax.methods.paddle import PADDLE
from ifr_jax.methods.probe import Probe
from ifr_jax.methods.protonet import ProtoNet
from ifr_jax.methods.pt_map import PTMAP
from ifr_jax.methods.pyramid import Pyramid
from ifr_jax.methods.pyramid_pool import PyramidPool
from ifr_jax.methods.r2d2 import R2D2
from ifr_jax.methods.registry import load, register
from ifr_jax.methods.simpleshot import SimpleShot
from ifr_jax.methods.tim import TIM, AlphaTIM
from ifr_jax.methods.tsa import TSA
from ifr_jax.methods.url import URL


class Representation(Readout, enum.Enum):
    """The built-in readouts, which a method names in its `Needs`.

    Of the first three, each can be computed from those after it, and `of(features)` does so. A method's field that
    holds one is stored as its number.

    Attributes:
        POOLED: A vector [N, C] for each image: the backbone's own embedding, or the mean of its maps.
        MOMENTS: The `mean` and `variance` [N, C] of the maps over their positions.
        MAPS: Maps [N, H, W, C].
        STAGES: Pyramid's groups of features from several depths.
        IMAGES: The backbone's normalised input [N, size, size, 3].

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import methods
        >>> methods.Representation.POOLED.of(np.ones((2, 3, 3, 8))).shape
        (2, 8)
    """

    POOLED = 1, outputs.POOLED
    MOMENTS = 2, outputs.MOMENTS
    MAPS = 3, outputs.MAPS
    STAGES = 4, pyramid_features.STAGES
    IMAGES = 5, outputs.IMAGES

    def __new__(cls, number: int, readout: Readout) -> "Representation":
        member = object.__new__(cls)
        member._value_ = number
        return member

    def __init__(self, number: int, readout: Readout) -> None:
        vars(self).update(vars(readout))

    def __repr__(self) -> str:
        return f"Representation.{self.name}"


__all__ = [
    "ANIL",
    "BDCSPN",
    "DIPA",
    "FEAT",
    "FRN",
    "IFR",
    "MAML",
    "NCC",
    "PADDLE",
    "PTMAP",
    "R2D2",
    "TIM",
    "TSA",
    "URL",
    "AlphaTIM",
    "CoPA",
    "CoPATSA",
    "FewTURE",
    "Finetune",
    "IFRRelease",
    "LaplacianShot",
    "Mahalanobis",
    "Matching",
    "Method",
    "Needs",
    "Probe",
    "ProtoNet",
    "Pyramid",
    "PyramidPool",
    "Readout",
    "Representation",
    "SimpleShot",
    "load",
    "register",
    "static",
    "weights",
]
