"""Settings: the fields of a dataclass, declared with their limits."""

import dataclasses
import functools
import types
import typing
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from ifr_jax.errors import InputError, check_choice, check_integer


class Limits(NamedTuple):
    """The bounds of a whole number, both inclusive; or the values that text, or each item of a tuple, may take."""

    minimum: int
    maximum: int | None
    choices: Collection[str] | None


def setting(
    default: Any = dataclasses.MISSING,
    *,
    minimum: int = 0,
    maximum: int | None = None,
    choices: Collection[str] | None = None,
    is_static: bool = False,
) -> Any:
    """Declares a field whose value `check_limits` checks.

    Args:
        default: What new objects get.
        minimum, maximum: Of an `int` field.
        choices: Of a `str` field, or of the items of a `tuple[str, ...]`.
        is_static: In a pytree, whether the field is part of the compiled program and not an input to it.
    """
    metadata = {"limits": Limits(minimum, maximum, choices), "pytree_node": not is_static}
    return dataclasses.field(default=default, metadata=metadata)


def static(default: Any, **options: Any) -> Any:
    """Declares a count or a switch of a method. It is part of the compiled program, so a new value compiles again.

    A config's values are converted to the field's annotated type. A field named `num_steps` lets `evaluate` measure
    accuracy after fewer `steps`.

    Args:
        default: What new objects get.
        **options: `minimum` (0 by default) and `maximum` bound an `int`. `choices` lists the values of a `str`, or of a
            tuple's items.

    Examples:
        >>> from ifr_jax import methods
        >>> class Mine(methods.NCC):
        ...     num_neighbours: int = methods.static(3, minimum=1)
        >>> Mine(num_neighbours=5).num_neighbours
        5
    """
    return setting(default, is_static=True, **options)


def weights() -> Any:
    """Declares a field of a method that its `for_backbone` fills, as one that tunes the backbone needs.

    The field is an input to the compiled program, and is not printed. The backbone is not stored with the method.
    Anything else that it holds counts as a learned array does, for which an ordinary field is simpler.

    Examples:
        >>> from typing import Any
        >>> from ifr_jax import methods
        >>> class Mine(methods.NCC):
        ...     backbone: Any = methods.weights()
        ...
        ...     def for_backbone(self, backbone):
        ...         return self.replace(backbone=backbone)
        >>> Mine()
        Mine()
    """
    return dataclasses.field(default=None, repr=False, compare=False, metadata={"weights": True})


def setting_fields(dataclass: Any) -> list[dataclasses.Field]:
    """Returns the fields that a user sets, of a class or an instance."""
    return [field for field in dataclasses.fields(dataclass) if not field.metadata.get("weights")]


def is_leaf(field: dataclasses.Field) -> bool:
    """Tells whether a pytree's field is an input to the compiled program, and not `static`."""
    return field.metadata.get("pytree_node", True)


def settings_of(instance: Any) -> dict[str, Any]:
    """Returns the values of those fields, by name."""
    return {field.name: getattr(instance, field.name) for field in setting_fields(instance)}


def arrays_of(method: Any) -> dict[str, Any]:
    """Returns, by name, the fields of a method that hold arrays, other than a backbone or a traced number."""

    def holds_arrays(field: dataclasses.Field) -> bool:
        value = getattr(method, field.name)
        if field.metadata.get("weights"):
            return value is not None and not hasattr(value, "outputs")
        is_number = main_type(field_type(type(method), field.name)) in (float, int, "float", "int")
        return not is_number and any(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(value))

    fields = filter(holds_arrays, filter(is_leaf, dataclasses.fields(method)))
    return {field.name: getattr(method, field.name) for field in fields}


def numbers_of(method: Any) -> dict[str, Any]:
    """Returns, by name, the other settings that are leaves and are set."""
    arrays = arrays_of(method)
    fields = (field for field in setting_fields(method) if is_leaf(field) and not is_unset(method, field))
    return {field.name: getattr(method, field.name) for field in fields if field.name not in arrays}


def field_type(cls: Any, name: str) -> Any:
    """Returns what a field is annotated with."""
    return _annotations(cls)[name]


def main_type(annotation: Any) -> Any:
    """Returns the annotation, or of a union its first type that is not None."""
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    return next(kind for kind in typing.get_args(annotation) if kind is not types.NoneType)


def is_unset(instance: Any, field: dataclasses.Field) -> bool:
    """Tells whether a field is None, and may be so because of its default or its annotation."""
    if getattr(instance, field.name) is not None:
        return False
    return field.default is None or types.NoneType in typing.get_args(field_type(type(instance), field.name))


@functools.cache
def _annotations(cls: Any) -> dict[str, Any]:
    """Annotations that are text, and name something out of reach, stay text."""
    try:
        return typing.get_type_hints(cls)
    except NameError:
        return {field.name: field.type for field in dataclasses.fields(cls)}


def check_limits(instance: Any) -> None:
    """Refuses a value that its field's type and declared limits rule out."""
    for field in dataclasses.fields(instance):
        if "limits" in field.metadata and not is_unset(instance, field):
            kind = _only_type(field_type(type(instance), field.name))
            _check(field.name, getattr(instance, field.name), kind, field.metadata["limits"])


def _only_type(annotation: Any) -> Any:
    """Returns the `int` of `int | None`. Any other union stays, since a value may be of any of its types."""
    kind = main_type(annotation)
    return kind if set(typing.get_args(annotation)) == {kind, types.NoneType} else annotation


def _check(name: str, value: Any, kind: Any, limits: Limits) -> None:
    if kind is int:
        check_integer(name, value, limits.minimum, limits.maximum)
    elif kind is bool and not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    elif typing.get_origin(kind) is tuple:
        if not isinstance(value, tuple):
            raise InputError(f"{name} must be a tuple, not {value!r}.")
        for item in value:
            _check(name.removesuffix("s"), item, typing.get_args(kind)[0], limits)
    elif limits.choices is not None:
        check_choice(name, value, limits.choices)
