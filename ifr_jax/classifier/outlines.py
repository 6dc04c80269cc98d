"""The form of what a method learned, as JSON, so that loading need not trace its `fit` to find that."""

import sys
from typing import Any

import jax

_ARRAY = "array"
_SEQUENCES = {"list": list, "tuple": tuple}


class NoOutlineError(Exception):
    """A pytree holds more than arrays, None, lists, tuples, named tuples and dictionaries by text; or has changed."""


def outline(tree: Any) -> Any:
    """Describes a pytree's containers."""
    kind = type(tree)
    if tree is None:
        return None
    if kind in _SEQUENCES.values():
        return [kind.__name__, list(map(outline, tree))]
    if kind is dict and all(type(key) is str for key in tree):
        return ["dict", {key: outline(value) for key, value in tree.items()}]
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        fields = {name: outline(value) for name, value in tree._asdict().items()}
        return [f"{kind.__module__}:{kind.__qualname__}", fields]
    if isinstance(tree, jax.Array) and not jax.dtypes.issubdtype(tree.dtype, jax.dtypes.prng_key):
        return [_ARRAY, list(tree.shape)]
    raise NoOutlineError


def shapes_of(described: Any) -> Any:
    """Returns a pytree of shapes in the described form. It imports nothing, and calls only named tuples."""
    if described is None:
        return None
    kind, content = described
    if kind == _ARRAY:
        return jax.ShapeDtypeStruct(content, float)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(shapes_of, content))
    fields = {name: shapes_of(value) for name, value in content.items()}
    return fields if kind == "dict" else _named_tuple(kind, set(fields))(**fields)


def _named_tuple(path: str, fields: set[str]) -> Any:
    module, _, name = path.partition(":")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(found, type) and issubclass(found, tuple) and set(getattr(found, "_fields", ())) == fields):
        raise NoOutlineError
    return found
