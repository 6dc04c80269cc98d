"""Writing results, to a disk or a bucket."""

from etils import epath

from ifr_jax.errors import InputError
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
