"""The error for a user's mistake, and checks that raise it."""

import difflib
import itertools
import numbers
from collections.abc import Collection, Iterable
from typing import Any

_MAX_NAMED = 5


class InputError(ValueError):
    """Input that cannot be used. The message is one line: the cause, then the remedy."""


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuses a value that is not among the choices, and suggests the nearest."""
    choices = list(choices)
    if value not in choices:
        nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
        suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"Unknown {what} {value!r}.{suggestion} Choose from: {', '.join(choices)}.")


def check_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    """Refuses anything but a whole number within the bounds, both inclusive."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    number = int(value) if is_integer else None  # type: ignore[call-overload]
    if number is None or number < minimum or (maximum is not None and number > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")


def first_few(items: Collection[object], separator: str = ", ") -> str:
    """Lists some items for a message, and counts the rest."""
    more = [f"and {len(items) - _MAX_NAMED:,} more"] if len(items) > _MAX_NAMED else []
    return separator.join([*map(str, itertools.islice(items, _MAX_NAMED)), *more])


def first_line(error: BaseException) -> str:
    """Returns the start of a library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def check_free(what: str, name: str, holder: Any, newcomer: Any) -> None:
    """Refuses to register a name that another definition holds. A file or a cell that runs twice may register again."""
    if holder is not None and _origin(holder) != _origin(newcomer):
        raise InputError(f"The {what} name {name!r} is taken by {_origin(holder)}; choose another.")


def _origin(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"
