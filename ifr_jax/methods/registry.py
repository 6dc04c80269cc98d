"""The names that configs, results and saved classifiers give to the methods."""

from collections.abc import Mapping, Sequence

from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.core.method import Method, check_hyperparameters
from ifr_jax.methods import IFR, NCC, TSA, URL, CoPA, FewTURE, IFRRelease, Pyramid
from ifr_jax.methods.ifr import Shortcut

METHODS: dict[str, type[Method]] = {
    "ncc": NCC,
    "url": URL,
    "ifr": IFR,
    "ifr_release": IFRRelease,
    "copa": CoPA,
    "tsa": TSA,
    "pyramid": Pyramid,
    "fewture": FewTURE,
}

SPECIALISED: dict[str, type[Method]] = {"ifr (shortcut)": Shortcut}
"""What `specialize` may return besides."""


def kind_of(method: Method) -> str:
    """Returns the name of one of ours, or else the class's."""
    return {cls: name for name, cls in (METHODS | SPECIALISED).items()}.get(type(method), type(method).__qualname__)


def named_methods(methods: str | Sequence[str] | Mapping[str, Method]) -> Mapping[str, Method]:
    """Returns methods by name, given those or only their names."""
    if not methods:
        raise InputError(f"No method was given; choose from: {', '.join(METHODS)}.")
    if not isinstance(methods, Mapping):
        names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods
        for name in names:
            if not isinstance(name, str):
                raise InputError(f"Give each method a name, as in methods={{'mine': {type(name).__name__}()}}.")
            check_choice("method", name, METHODS)
        return {name: METHODS[name]() for name in names}
    for name, method in methods.items():
        if not isinstance(name, str):
            raise InputError(f"A method's name must be text, not {name!r}.")
        if not isinstance(method, Method):
            raise InputError(f"Method {name!r} is {method!r}; give an instance, such as ifr_jax.methods.IFR().")
        check_hyperparameters(method)
    return methods
