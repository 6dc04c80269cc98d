"""The names that configs give to methods, and the description by which results, classifiers and training store one."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from ifr_jax.core.method import Method, check_hyperparameters
from ifr_jax.errors import InputError, check_choice, check_free
from ifr_jax.fields import settings_of
from ifr_jax.storage.formats import complete, describe, restore

MethodClass = TypeVar("MethodClass", bound=type[Method])

METHODS: dict[str, type[Method]] = {}
"""Those that a user can choose by name."""

KINDS: dict[str, type[Method]] = {}
"""Those that can be stored: the same, and whatever `specialize` may return besides."""

KIND, REVISION = "method", "revision"
"""The keys of a description that are not fields."""

_NAME = re.compile(r"[A-Za-z]\w*")


def register(name: str, *, is_specialisation: bool = False) -> Callable[[MethodClass], MethodClass]:
    """Returns a class decorator, after which configs can name the method and classifiers can be saved with it.

    Every field of the class needs a default. A saved classifier holds no code, so import the class before loading one.

    Args:
        name: Letters, digits and underscores. Stored results and classifiers know the method by it.
        is_specialisation: Whether only another method's `specialize` makes this class, so that users cannot choose it.

    Examples:
        >>> from ifr_jax import methods
        >>> @methods.register("gentle_url")  # doctest: +SKIP
        ... class GentleURL(methods.URL):
        ...     learning_rate: float = 0.1
    """
    if not (isinstance(name, str) and (is_specialisation or _NAME.fullmatch(name))):
        raise InputError(f"A method's name is letters, digits and _, as in @register('mine'); not {name!r}.")

    def add(cls: MethodClass) -> MethodClass:
        if not (isinstance(cls, type) and issubclass(cls, Method)):
            raise InputError(f"Only a subclass of Method can be registered as a method, not {cls!r}.")
        check_free("method", name, KINDS.get(name), cls)
        if not is_specialisation:
            _check_defaults(cls)
            METHODS[name] = cls
        KINDS[name] = cls
        return cls

    return add


def kind_of(method: Method) -> str:
    """Returns the name that the method's class is registered under, or else the class's own."""
    names = {cls: name for name, cls in KINDS.items()}
    return names.get(type(method), type(method).__qualname__)


def named_methods(methods: Any) -> Mapping[str, Method]:
    """Returns methods by name, given such a mapping, a sequence of names, or names joined by commas."""
    if not methods:
        raise InputError(f"No method was given; choose from: {', '.join(METHODS)}.")
    if not isinstance(methods, Mapping):
        names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods
        for name in names:
            if not isinstance(name, str):
                raise InputError(f"Give each method a name, as in methods={{'mine': {type(name).__name__}()}}.")
            check_choice("method", name, METHODS)
        methods = {name: METHODS[name]() for name in names}
    for name, method in methods.items():
        if not isinstance(name, str):
            raise InputError(f"A method's name must be text, not {name!r}.")
        if not isinstance(method, Method):
            raise InputError(f"Method {name!r} is {method!r}; give an instance, such as ifr_jax.methods.IFR().")
        check_hyperparameters(method)
        if method.needs != method.needs:
            raise InputError(f"Method {name!r} makes a new Readout whenever `needs` is read; define it once, outside.")
    return methods


def _check_defaults(cls: type[Method]) -> None:
    try:
        cls()
    except TypeError as error:
        raise InputError(
            f"{cls.__name__} cannot be made by name ({error}); give it _fit, _predict and a default for each field."
        ) from error


def describe_method(method: Method) -> dict[str, Any]:
    """Returns the method's kind, its revision and every hyperparameter."""
    return {KIND: kind_of(method), REVISION: method.revision, **describe(method)}


def restore_method(description: Mapping[str, Any]) -> Method:
    """Undoes `describe_method`, for a registered class. The result has the class's present revision."""
    kind = description[KIND]
    fields = {name: value for name, value in description.items() if name not in (KIND, REVISION)}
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
    """Fills in the defaults that a stored description lacks, if its class is registered or is that of one in use.

    A user's class may have been stored under its own name, before it was registered.
    """
    own = {type(method).__qualname__: method for method in in_use}
    if description[KIND] in KINDS:
        return complete(KINDS[description[KIND]], description)
    if (method := own.get(description[KIND])) is not None:
        return complete(type(method), description) | {KIND: kind_of(method)}
    return dict(description)
