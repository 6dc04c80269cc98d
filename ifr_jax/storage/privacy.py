"""How a file that may be shared names other files: never by an absolute path, nor by the user's home folder."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ifr_jax.storage.files import Location, as_path, scheme_of

HOME = "~"


def shareable(location: Location) -> str:
    """Returns a name such as a Hub id, or a path below the working folder, as it is. Of others, the last part."""
    text = os.fspath(location)
    if not (_is_absolute(text) or text.startswith(HOME) or os.pardir in Path(text).parts):
        return text
    path = as_path(text)
    return HOME if path == Path.home() else path.name


def from_home(path: Location) -> str:
    """Spells the home folder as `~`, if the path is in it."""
    is_in_home = Path(path).is_relative_to(Path.home()) and Path.home().name
    return Path(HOME, Path(path).relative_to(Path.home())).as_posix() if is_in_home else os.fspath(path)


def relative_to_source(image: str, folder: Location | None) -> str:
    """Names an image from the folder of its source, or without one by its file alone.

    `image` is an absolute path, or a place in words that ends in one, such as "row 3 of /data/features.npz".
    """
    if not _is_absolute(image.partition(" of ")[0]):
        place, of, path = image.partition(" of ")
        return place + of + (relative_to_source(path, folder) if _is_absolute(path) else path)
    if folder is None or Path(image).anchor != Path(folder).anchor:
        return Path(image).name
    if from_home(image).startswith(HOME) and not from_home(folder).startswith(HOME):
        return from_home(image)  # The way there would spell the user's name.
    return Path(os.path.relpath(image, folder)).as_posix()


def shareable_names(paths: Sequence[str | None]) -> Mapping[str | None, str]:
    """Returns each path from the folder that they all share, so that it tells nothing of the machine or its user.

    Paths that part above the home folder, or at the top of the disk, keep only their last folder.
    """
    parts = {path: os.path.abspath(path).split(os.sep) for path in paths if path}
    home = os.path.expanduser("~").split(os.sep)
    columns = zip(*(own[:-1] for own in parts.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, columns)))

    def name(own: list[str]) -> str:
        start = max(shared, len(home) if own[: len(home)] == home else 0)
        return "/".join(own[start if start > 2 else max(start, len(own) - 2) :])

    return {path: name(own) for path, own in parts.items()}


def _is_absolute(text: str) -> bool:
    return os.path.isabs(text) or scheme_of(text) is not None
