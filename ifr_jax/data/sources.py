"""From what a user types to named datasets."""

import os
from collections.abc import Sequence
from pathlib import Path

from ifr_jax.core.errors import InputError
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.digits import DIGITS, open_digits
from ifr_jax.data.folders import SPLITS, open_folder


def locate(source: str | os.PathLike[str]) -> str:
    """Returns a spelling of the source that does not depend on the working directory."""
    if not str(source):
        raise InputError("A dataset is an empty string; give the path of an image folder.")
    # Links are not followed, so that a dataset keeps the name its user knows it by.
    return DIGITS if source == DIGITS else os.path.abspath(os.path.expanduser(source))


def name_sources(locations: Sequence[str]) -> dict[str, str]:
    """Names each location by the end of its path, with as much as is needed to tell it from the others."""
    if not locations:
        raise InputError("No dataset was given; set datasets to one or more image folders.")
    paths = [Path(location).parts for location in locations]
    named = {}
    for location, parts in zip(locations, paths, strict=True):
        if paths.count(parts) > 1:
            raise InputError(f"Dataset {location} is listed twice; list it once.")
        length = 2 if parts[-1].lower() in SPLITS else 1
        while sum(other[-length:] == parts[-length:] for other in paths) > 1:
            length += 1
        named[Path(*parts[-length:]).as_posix()] = location
    return named


def open_dataset(location: str) -> Dataset:
    """Lists a source's classes and images, without reading the images."""
    return open_digits() if location == DIGITS else open_folder(Path(location))
