"""Tables that classes and functions enter themselves in, from their own files."""

import importlib
import pkgutil
from typing import Any

from ifr_jax.errors import InputError


def check_free(what: str, name: str, holder: Any, newcomer: Any) -> None:
    """Refuses a name that another definition holds. A file or a notebook's cell that runs twice keeps its own."""
    if holder is not None and _origin(holder) != _origin(newcomer):
        raise InputError(f"The {what} name {name!r} is taken by {_origin(holder)}; choose another.")


def import_all(package: str) -> None:
    """Imports every module of a package, so that a new file registers itself with no list to join."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


def _origin(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"
