"""Writing results, to a disk or a bucket."""

import json
from typing import Any

from etils import epath

from ifr_jax.core.errors import InputError
from ifr_jax.storage.files import cause, replacing
from ifr_jax.storage.paths import is_remote


def write_whole(path: epath.Path, content: bytes) -> None:
    """Writes a file that appears whole or not at all, and makes its folder."""
    try:
        if is_remote(path):  # A bucket has no folders, and shows an object only once it is complete.
            path.write_bytes(content)
            return
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({cause(error)}). Results stored so far are kept; "
            "free some space or check the permissions, and run the same command again."
        ) from error


def to_json(value: Any, indent: int | None = None) -> bytes:
    """Encodes a value that may hold NumPy's and JAX's scalars; anything else unknown becomes its type's name."""

    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else getattr(other, "__qualname__", type(other).__qualname__)

    return (json.dumps(value, indent=indent, default=plain) + "\n").encode()


def as_json(value: Any) -> Any:
    """Returns the value as it reads back from a file: with lists for tuples, and Python's own numbers."""
    return json.loads(to_json(value))
