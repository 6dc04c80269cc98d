"""The few-shot methods, and what a new one is made of. Each is a pytree of hyperparameters with `fit` and `predict`."""

from ifr_jax.core.method import Method, Needs
from ifr_jax.core.readouts import Readout
from ifr_jax.fields import static, weights
from ifr_jax.methods.alpha_tim import AlphaTIM
from ifr_jax.methods.bd_cspn import BDCSPN
from ifr_jax.methods.copa import CoPA
from ifr_jax.methods.copa_tsa import CoPATSA
from ifr_jax.methods.dipa import DIPA
from ifr_jax.methods.fewture import FewTURE
from ifr_jax.methods.finetune import Finetune
from ifr_jax.methods.ifr import IFR
from ifr_jax.methods.ifr_release import IFRRelease
from ifr_jax.methods.laplacian_shot import LaplacianShot
from ifr_jax.methods.mahalanobis import Mahalanobis
from ifr_jax.methods.ncc import NCC
from ifr_jax.methods.paddle import PADDLE
from ifr_jax.methods.probe import Probe
from ifr_jax.methods.pt_map import PTMAP
from ifr_jax.methods.pyramid import Pyramid
from ifr_jax.methods.pyramid_pool import PyramidPool
from ifr_jax.methods.registry import register
from ifr_jax.methods.representation import Representation
from ifr_jax.methods.simpleshot import SimpleShot
from ifr_jax.methods.tim import TIM
from ifr_jax.methods.tsa import TSA
from ifr_jax.methods.url import URL
from ifr_jax.registration import import_all as _import_all

__all__ = [
    "BDCSPN",
    "DIPA",
    "IFR",
    "NCC",
    "PADDLE",
    "PTMAP",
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
    "Method",
    "Needs",
    "Probe",
    "Pyramid",
    "PyramidPool",
    "Readout",
    "Representation",
    "SimpleShot",
    "register",
    "static",
    "weights",
]

_import_all(__name__)
