"""Checks the shapes that `core` and `methods` annotate, whenever a test calls them."""

from beartype import beartype

_CHECK_THEIR_OWN_INPUT = ("__init__", "fit", "validate_queries", "register", "add")


def check_shapes(function):
    """A constructor is exempt, since a pytree is also rebuilt with tracers, axes and shapes for leaves."""
    return function if function.__name__ in _CHECK_THEIR_OWN_INPUT else beartype(function)
