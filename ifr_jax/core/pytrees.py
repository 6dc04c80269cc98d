"""Dataclasses that `jit` never mistakes for one another.

Flax uses `jax.tree_util.register_dataclass`, under which two classes with like fields have equal tree structures. Only
their hashes differ, so now and then `jit` gives one class the program that it compiled for the other.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import serialization

from ifr_jax.fields import is_leaf


def make_distinct_pytree(cls: Any, **options: Any) -> None:
    """Does to a class what `flax.struct.dataclass` does, but makes the class part of its tree structure."""
    fields = dataclasses.fields(dataclasses.dataclass(cls, **{"frozen": True, **options}))
    dynamic = [field.name for field in fields if is_leaf(field)]
    static = [field.name for field in fields if field.name not in dynamic]

    def flatten(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in dynamic]
        return children, tuple(getattr(node, name) for name in static)

    def unflatten(static_values: tuple[Any, ...], children: Iterable[Any]) -> Any:
        return cls(**dict(zip((*static, *dynamic), (*static_values, *children), strict=True)))

    def children_by_name(node: Any) -> dict[str, Any]:
        return {name: getattr(node, name) for name in dynamic}

    def to_state(node: Any) -> dict[str, Any]:
        return serialization.to_state_dict(children_by_name(node))

    def from_state(node: Any, state: Mapping[str, Any]) -> Any:
        return dataclasses.replace(node, **serialization.from_state_dict(children_by_name(node), dict(state)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    serialization.register_serialization_state(cls, to_state, from_state)
    cls._flax_dataclass = True  # So that Flax's own decorator, if a user adds it, does nothing.
