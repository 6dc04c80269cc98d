"""The names that configs and results give to the methods."""

from ifr_jax.core.method import Method
from ifr_jax.methods import IFR, NCC, URL, FewTURE, IFRRelease

METHODS: dict[str, type[Method]] = {"ncc": NCC, "url": URL, "ifr": IFR, "ifr_release": IFRRelease, "fewture": FewTURE}
