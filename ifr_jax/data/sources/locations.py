"""From what a user types to the locations and names of datasets."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ifr_jax.data.sources.digits import DIGITS
from ifr_jax.data.sources.presets import PRESETS
from ifr_jax.data.sources.source_options import split_options, without_options
from ifr_jax.data.sources.split_names import SPLITS
from ifr_jax.errors import InputError
from ifr_jax.storage.paths import Location, as_path

TFDS_PREFIX = "tfds:"


def is_path(location: str) -> bool:
    """Tells a folder's path or URI from a dataset's name."""
    return location != DIGITS and not location.startswith(TFDS_PREFIX)


def locate(source: Location) -> str:
    """Returns a spelling that does not depend on the working directory."""
    source = os.fspath(source)
    if not source:
        raise InputError("A dataset is an empty string; give the path of an image folder.")
    if not is_path(source):
        return source
    path, options = split_options(source)
    # Links are not followed, so that a dataset keeps the name its user knows it by.
    return str(as_path(path)) + options.suffix


def name_sources(locations: Sequence[str]) -> dict[str, str]:
    """Gives each location the shortest name that tells it from the others."""
    if not locations:
        raise InputError("No dataset was given; set datasets to one or more image folders.")
    # Options are part of a name only where nothing else differs.
    stems = [without_options(location) for location in locations]
    spellings = [stem if stems.count(stem) == 1 else location for stem, location in zip(stems, locations, strict=True)]
    paths = [Path(spelling).parts for spelling in spellings if is_path(spelling)]
    names = []
    for location, spelling in zip(locations, spellings, strict=True):
        if locations.count(location) > 1:
            raise InputError(f"Dataset {location} is listed twice; list it once.")
        names.append(_path_name(Path(spelling).parts, paths) if is_path(location) else _short_name(location))
    counts = collections.Counter(names)
    return {n if counts[n] == 1 or is_path(place) else place: place for n, place in zip(names, locations, strict=True)}


def _path_name(parts: tuple[str, ...], paths: Sequence[tuple[str, ...]]) -> str:
    says_little = parts[-1].lower() in SPLITS or re.fullmatch(r"\d+\.\d+\.\d+(@.+)?", parts[-1])
    length = 2 if says_little else 1
    while length < len(parts) and sum(other[-length:] == parts[-length:] for other in paths) > 1:
        length += 1
    return Path(*parts[-length:]).as_posix()


def _short_name(location: str) -> str:
    name = location.removeprefix(TFDS_PREFIX)
    preset = None if "@" in name else PRESETS.get(name.partition(":")[0])
    return preset.name if preset else name
