"""The names that configs, results and saved classifiers give to methods."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ifr_jax.core.method import Method, check_hyperparameters
from ifr_jax.errors import InputError, check_choice
from ifr_jax.registration import check_free

MethodClass = TypeVar("MethodClass", bound=type[Method])

METHODS: dict[str, type[Method]] = {}
"""Those that a user can choose by name."""

KINDS: dict[str, type[Method]] = {}
"""Those that can be stored: the same, and whatever `specialize` may return besides."""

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
