"""Methods as results, classifiers and training runs store them: the class's name under "method", and the fields."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ifr_jax.core.method import Method
from ifr_jax.errors import InputError
from ifr_jax.fields import settings_of
from ifr_jax.methods.registry import KINDS, kind_of
from ifr_jax.storage.descriptions import complete, describe, keep_former_defaults, restore

KIND = "method"


def describe_method(method: Method) -> dict[str, Any]:
    """Returns the method's kind and every hyperparameter."""
    return {KIND: kind_of(method), **describe(method)}


def restore_method(description: Mapping[str, Any]) -> Method:
    """Undoes `describe_method`, for a registered class."""
    fields = dict(description)
    kind = fields.pop(KIND)
    if kind not in KINDS:
        raise InputError(
            f"No method {kind!r} is registered; import the file that defines it (on the command line, with "
            "--import), or upgrade ifr_jax."
        )
    return restore(KINDS[kind], fields)


def check_method_storable(method: Method) -> None:
    """Refuses a method that would not come back from its description as it is."""
    name = type(method).__name__
    if KINDS.get(kind_of(method)) is not type(method):
        raise InputError(f"Only a registered method can be saved, not a {name}; add ifr_jax.methods.register to it.")
    restored = settings_of(restore_method(describe_method(method)))
    for field, value in settings_of(method).items():
        forms = {jax.tree.structure(restored[field]), jax.tree.structure(value)}
        if not (len(forms) == 1 and np.array_equal(np.asarray(restored[field], object), np.asarray(value, object))):
            raise InputError(f"Field {field} of {name} cannot be saved; use numbers, text, None and tuples of those.")


def complete_method(description: Mapping[str, Any], in_use: Iterable[Method] = ()) -> dict[str, Any]:
    """Returns a stored description as it would be written now, if its class is registered or is that of one in use.

    A user's class may have been stored under its own name, before it was registered.
    """
    own = {type(method).__qualname__: method for method in in_use}
    if description[KIND] in KINDS:
        return complete(KINDS[description[KIND]], description)
    if (method := own.get(description[KIND])) is not None:
        return complete(type(method), description) | {KIND: kind_of(method)}
    return dict(description)


def resume_method(method: Method, stored: Mapping[str, Any] | None) -> Method:
    """Returns the method with any former defaults that stored work of the same kind began with."""
    if stored is None or complete_method(stored, [method])[KIND] != kind_of(method):
        return method
    return keep_former_defaults(method, stored)
