"""Names of the form `a+b`."""

import os
from collections.abc import Callable, Sequence

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.models.joint import join
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, is_remote, local_path, scheme_of

PLUS = "+"


def split_name(name: Location, locate: Callable[[str], str] = str) -> Sequence[Location]:
    """Returns the backbones that a name joins, or the name alone. A path that exists keeps any `+` in it.

    Args:
        name: Only text is split.
        locate: Gives the place where a path would be.
    """
    if not isinstance(name, str) or PLUS not in name:
        return [name]
    pieces, parts = name.split(PLUS), []
    while pieces:
        longer = range(len(pieces), 1, -1)
        count = next((count for count in longer if _exists(PLUS.join(pieces[:count]), locate)), 1)
        parts.append(PLUS.join(pieces[:count]))
        pieces = pieces[count:]

    if "" in parts:
        raise InputError(f"Backbone {name} has an empty part; write a name on each side of a +, as in fast+accurate.")
    if repeated := [part for part in parts if parts.count(part) > 1]:
        raise InputError(f"Backbone {name} names {repeated[0]} more than once; name each member once.")
    return parts


def load_joint(parts: Sequence[Location], load: Callable[[Location], Backbone]) -> Backbone:
    """Loads each member and joins them."""
    members = []
    for part in parts:
        try:
            members.append(load(part))
        except InputError as error:
            raise InputError(f"Cannot use {part}, a member of {PLUS.join(map(str, parts))}. {error}") from error
    return join(members)


def _exists(path: str, locate: Callable[[str], str]) -> bool:
    if PLUS in (scheme_of(path) or ""):  # As in fast+gs://bucket/weights.
        return False
    path = locate(path)
    return files.is_file(path) or files.is_folder(path) if is_remote(path) else os.path.exists(local_path(path))
