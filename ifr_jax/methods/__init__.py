"""The few-shot methods. Each is a pytree of hyperparameters with `fit` and `predict`."""

from ifr_jax.core.method import Method, Needs
from ifr_jax.core.representations import Representation
from ifr_jax.methods.copa import CoPA
from ifr_jax.methods.fewture import FewTURE
from ifr_jax.methods.ifr import IFR
from ifr_jax.methods.ifr_release import IFRRelease
from ifr_jax.methods.ncc import NCC
from ifr_jax.methods.pyramid import Pyramid
from ifr_jax.methods.tsa import TSA
from ifr_jax.methods.url import URL

__all__ = ["IFR", "NCC", "TSA", "URL", "CoPA", "FewTURE", "IFRRelease", "Method", "Needs", "Pyramid", "Representation"]
