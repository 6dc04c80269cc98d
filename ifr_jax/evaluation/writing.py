"""Writing results, to a disk or a bucket."""

from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.paths import AnyPath


def write_whole(path: AnyPath, content: bytes) -> None:
    """Writes a file that appears whole or not at all, and makes its folder."""
    try:
        files.write(path, content)
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({files.cause(error)}). Results stored so far are kept; "
            "free some space or check the permissions, and run the same command again."
        ) from error
