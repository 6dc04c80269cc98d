"""The few-shot methods, and what a new one is made of. Each is a pytree of hyperparameters with `fit` and `predict`."""

from ifr_jax.core.method import Method, Needs
from ifr_jax.core.readouts import Readout
from ifr_jax.fields import static, weights
from ifr_jax.methods.copa import CoPA
from ifr_jax.methods.fewture import FewTURE
from ifr_jax.methods.ifr import IFR
from ifr_jax.methods.ifr_release import IFRRelease
from ifr_jax.methods.ncc import NCC
from ifr_jax.methods.pyramid import Pyramid
from ifr_jax.methods.registry import register
from ifr_jax.methods.representation import Representation
from ifr_jax.methods.tsa import TSA
from ifr_jax.methods.url import URL
from ifr_jax.registration import import_all as _import_all

__all__ = [
    "IFR",
    "NCC",
    "TSA",
    "URL",
    "CoPA",
    "FewTURE",
    "IFRRelease",
    "Method",
    "Needs",
    "Pyramid",
    "Readout",
    "Representation",
    "register",
    "static",
    "weights",
]

_import_all(__name__)
