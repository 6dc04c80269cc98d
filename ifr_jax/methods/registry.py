"""The names that configs give to methods, and the description by which results, classifiers and training store one."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array

from ifr_jax.core.method import Method, check_hyperparameters, check_trained
from ifr_jax.errors import InputError, check_choice, check_free
from ifr_jax.fields import arrays_of, settings_of
from ifr_jax.storage.arrays import Tensors, digest, named_leaves, section
from ifr_jax.storage.files import Location, local_path
from ifr_jax.storage.folders import read_last, write_next
from ifr_jax.storage.formats import Format, complete, describe, restore
from ifr_jax.storage.privacy import shareable

MethodClass = TypeVar("MethodClass", bound=type[Method])

METHODS: dict[str, type[Method]] = {}
"""Those that a user can choose by name."""

KINDS: dict[str, type[Method]] = {}
"""Those that can be stored: the same, and whatever `specialize` may return besides."""

KIND, REVISION = "method", "revision"
"""The keys of a description that are not fields."""

FORMAT = Format("method", 1, "Give the work folder of `ifr train`.")

_TRAINED = "method"
"""The subfolder in which a training run keeps its best method, as a series."""
_SHA256 = "sha256"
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
    """Returns methods by name, given such a mapping, a sequence of names, or names joined by commas.

    A name may be the folder of a training run.
    """
    if not methods:
        raise InputError(f"No method was given; choose from: {', '.join(METHODS)}.")
    if not isinstance(methods, Mapping):
        methods = [methods] if isinstance(methods, os.PathLike) else methods
        names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods
        for name in names:
            if not isinstance(name, str | os.PathLike):
                raise InputError(f"Give each method a name, as in methods={{'mine': {type(name).__name__}()}}.")
        methods = {os.fspath(name): method_named(name) for name in names}
    for name, method in methods.items():
        if not isinstance(name, str):
            raise InputError(f"A method's name must be text, not {name!r}.")
        if not isinstance(method, Method):
            raise InputError(f"Method {name!r} is {method!r}; give an instance, such as ifr_jax.methods.IFR().")
        check_hyperparameters(method)
        check_trained(method)
        if method.needs != method.needs:
            raise InputError(f"Method {name!r} makes a new Readout whenever `needs` is read; define it once, outside.")
    shown = {shareable(name): method for name, method in methods.items()}  # Results hold no absolute path.
    if len(shown) < len(methods):
        raise InputError(f"Two of the methods {', '.join(methods)} would be shown under one name; rename a folder.")
    return shown


def _check_defaults(cls: type[Method]) -> None:
    try:
        cls()
    except TypeError as error:
        raise InputError(
            f"{cls.__name__} cannot be made by name ({error}); give it _fit, _predict and a default for each field."
        ) from error


def describe_method(method: Method) -> dict[str, Any]:
    """Returns the method's kind, its revision and every hyperparameter. A field of arrays has their hash and shapes."""

    def outline(arrays: Tensors) -> dict[str, Any]:
        return {_SHA256: digest(arrays), "shapes": {name: array.shape for name, array in arrays.items()}}

    outlines = {name: outline(named_leaves({name: value})) for name, value in arrays_of(method).items()}
    return {KIND: kind_of(method), REVISION: method.revision, **describe(settings_of(method) | outlines)}


def pack_method(method: Method) -> tuple[dict[str, Any], Tensors]:
    """Returns the description, and the named arrays to store beside it."""
    plain = {name: value for name, value in arrays_of(method).items() if isinstance(value, dict | Array | np.ndarray)}
    return describe_method(method), named_leaves(plain)


def restore_method(description: Mapping[str, Any], arrays: Tensors | None = None, backbone: Any = None) -> Method:
    """Undoes `pack_method`, for a registered class. The result has the class's present revision.

    Args:
        description, arrays: What was stored.
        backbone: If it is given, it fills the fields of `weights` that were not stored, and changes no other.
    """
    kind = description[KIND]
    if kind not in KINDS:
        raise InputError(
            f"No method {kind!r} is registered; import the file that defines it (on the command line, with "
            "--import), or upgrade ifr_jax."
        )
    settings = {name: value for name, value in description.items() if name not in (KIND, REVISION)}
    learned = unflatten_dict(dict(arrays or {}), sep=":")
    method = restore(KINDS[kind], {name: value for name, value in settings.items() if not is_outline(value)})
    method = method.replace(**learned)
    return method if backbone is None else method.for_backbone(backbone).replace(**settings_of(method) | learned)


def is_outline(value: Any) -> bool:
    """Tells whether a field's description stands for arrays."""
    return isinstance(value, Mapping) and _SHA256 in value


def check_method_storable(method: Method, backbone: Any = None) -> None:
    """Refuses a method that would not come back from `pack_method`, and any backbone that it is for, as it is."""
    name = type(method).__name__
    if KINDS.get(kind_of(method)) is not type(method):
        raise InputError(f"Only a registered method can be saved, not a {name}; add ifr_jax.methods.register to it.")
    restored = restore_method(*pack_method(method), backbone)
    for field, value in (settings_of(method) | arrays_of(method)).items():
        both = value, getattr(restored, field)
        if len(set(map(jax.tree.structure, both))) > 1 or not jax.tree.all(jax.tree.map(np.array_equal, *both)):
            raise InputError(
                f"Field {field} of {name} cannot be saved; use numbers, text, None and tuples of those, or an array, "
                "or a dictionary of arrays by name."
            )


def write_trained_method(folder: Path, method: Method, step: int) -> None:
    """Replaces the method that a training run's folder loads as."""
    description, arrays = pack_method(method)
    write_next(FORMAT, folder / _TRAINED, named_leaves({"method": arrays, "step": step}), {"method": description})


def load(folder: Location) -> Method:
    """Returns the method that did best in a training run, with all that it learned.

    Use it with the features that it was trained on. If the run trained the backbone too, that is the same folder's.

    Args:
        folder: The work folder of `ifr train`.

    Examples:
        >>> from ifr_jax import methods
        >>> methods.load("photos")
        Traceback (most recent call last):
        ifr_jax.errors.InputError: photos holds no trained method; give the work folder of `ifr train`.
    """
    if not (local_path(folder) / _TRAINED).is_dir():
        raise InputError(f"{folder} holds no trained method; give the work folder of `ifr train`.")
    arrays, metadata = read_last(FORMAT, local_path(folder) / _TRAINED)
    if section(arrays, "method") and not arrays["step"]:
        raise InputError(f"No checkpoint of {folder} has beaten its random start; train on, or at another rate.")
    return restore_method(metadata["method"], section(arrays, "method"))


def is_folder_name(name: Any) -> bool:
    """Tells whether a method's name is meant as the folder of a training run. A registered name never is."""
    if not isinstance(name, str) or name in METHODS:
        return isinstance(name, os.PathLike)
    return "/" in name or os.path.isdir(name)


def method_named(name: Location) -> Method:
    """Returns a registered method at its defaults, or that of a training run."""
    if is_folder_name(name):
        return load(name)
    check_choice("method", name, METHODS)
    return METHODS[str(name)]()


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
