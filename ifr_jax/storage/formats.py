"""What users store: the version of each format, and settings as JSON.

A description is the JSON form of a dataclass: a method, an architecture, a preprocessing or a training objective. A
field that it lacks takes its default.
"""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any, TypeVar

from ifr_jax import legacy
from ifr_jax.errors import InputError
from ifr_jax.fields import field_type, main_type, setting_fields, settings_of

Described = TypeVar("Described")


def to_json(value: Any, indent: int | None = None) -> bytes:
    """Encodes a value that may hold dataclasses and arrays; anything else unknown becomes its type's name."""

    def plain(other: Any) -> Any:
        if isinstance(other, enum.Enum):
            return other.value
        if dataclasses.is_dataclass(other) and not isinstance(other, type):
            return settings_of(other)
        return other.tolist() if hasattr(other, "tolist") else getattr(other, "__qualname__", type(other).__qualname__)

    return (json.dumps(value, indent=indent, default=plain) + "\n").encode()


def describe(value: Any) -> Any:
    """Returns the value as it reads back from a file: with dictionaries for dataclasses, and lists for tuples."""
    return json.loads(to_json(value))


def complete(cls: type, description: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the description with the default of each field that it lacks, so that two can be compared."""
    defaults = {field.name: field.default for field in setting_fields(cls) if field.default is not dataclasses.MISSING}
    return {**description, **describe({name: value for name, value in defaults.items() if name not in description})}


def restore(cls: type[Described], description: Mapping[str, Any]) -> Described:
    """Undoes `describe`, or refuses a description with a field that the class lacks."""
    known = {field.name for field in setting_fields(cls)}
    if unknown := [name for name in description if name not in known]:
        raise InputError(f"{cls.__name__} has no setting {unknown[0]!r} here; upgrade ifr_jax, or your own code.")
    completed = complete(cls, description)
    kinds = {name: main_type(field_type(cls, name)) for name in completed}
    return cls(**{name: _restore_value(kinds[name], value) for name, value in completed.items()})


def differences(current: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """Returns the keys in which two completed descriptions differ."""
    return [key for key, value in current.items() if stored.get(key) != value]


def _restore_value(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, enum.EnumType):
        return kind(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return restore(kind, value)
    return tuple(_restore_value(Any, item) for item in value) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of stored thing.

    Attributes:
        version: The one that is written. Raising it needs a step in `legacy`.
        remedy: What to tell a user who gave something of another kind.
    """

    kind: str
    version: int
    remedy: str

    def upgrade(self, content: dict[str, Any], version: Any, source: object) -> dict[str, Any]:
        """Returns a file's content in the present version, and refuses a version that this library does not know."""
        if version not in range(1, self.version + 1):
            raise InputError(f"{source} has format version {version}, not {self.version}; upgrade ifr_jax.")
        return legacy.translate(self.kind, content, int(version))
