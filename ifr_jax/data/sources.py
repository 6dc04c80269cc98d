"""From what a user types to named datasets."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.data import catalog
from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.digits import DIGITS, open_digits
from ifr_jax.data.folders import SPLITS, open_folder
from ifr_jax.data.prepared import FEATURES, INFO, Prepared
from ifr_jax.data.presets import PRESETS
from ifr_jax.data.records import SPEC, open_records
from ifr_jax.data.splits import open_listed, open_table
from ifr_jax.data.tfds import open_tfds
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, as_path

_TFDS = "tfds:"
_LIST_EXTENSIONS = (".csv", ".tsv", ".txt", ".xlsx")


def is_path(location: str) -> bool:
    """Tells a folder's path or URI from a dataset's name."""
    return location != DIGITS and not location.startswith(_TFDS)


def locate(source: Location) -> str:
    """Returns a spelling that does not depend on the working directory."""
    source = os.fspath(source)
    if not source:
        raise InputError("A dataset is an empty string; give the path of an image folder.")
    if not is_path(source):
        return source
    files.check_scheme(source)
    # Links are not followed, so that a dataset keeps the name its user knows it by.
    return str(as_path(source))


def name_sources(locations: Sequence[str]) -> dict[str, str]:
    """Gives each location the shortest name that tells it from the others."""
    if not locations:
        raise InputError("No dataset was given; set datasets to one or more image folders.")
    paths = [Path(location).parts for location in locations if is_path(location)]
    names = []
    for location in locations:
        if locations.count(location) > 1:
            raise InputError(f"Dataset {location} is listed twice; list it once.")
        names.append(_path_name(Path(location).parts, paths) if is_path(location) else _short_name(location))
    counts = collections.Counter(names)
    return {n if counts[n] == 1 or is_path(place) else place: place for n, place in zip(names, locations, strict=True)}


def open_dataset(location: str, split: str = "test", cache_dir: Path | None = None) -> Dataset:
    """Finds a source's classes and their sizes.

    Args:
        location: What `locate` returned. It may end in `@` and TFDS's own splits, or the encoding of a list.
        split: "test", "valid" or "train". A source without splits is read whole.
        cache_dir: A local folder in which to keep indexes; without one they are built on each call.
    """
    check_choice("split", split, SPLIT_NAMES)
    if location == DIGITS:
        return open_digits()
    stem, option = _split_option(location)
    own_splits = list(dict.fromkeys(option.split("+"))) if option else []
    if location.startswith(_TFDS):
        return open_tfds(Prepared(catalog.find(stem.removeprefix(_TFDS))), own_splits, split, cache_dir)
    files.check_scheme(location)
    try:
        if all(files.is_file(as_path(stem) / name) for name in (INFO, FEATURES)):
            return open_tfds(Prepared(stem), own_splits, split, cache_dir)
        if files.is_file(as_path(location) / SPEC):
            return open_records(location, split, cache_dir)
        if option and not files.is_folder(location):
            listed = _open_lists(stem, split, encoding=option)
        else:
            listed = _open_lists(location, split, encoding=None)
    except OSError as error:
        raise InputError(f"Cannot open {location} ({files.cause(error)}); check that you may read it.") from error
    return listed or open_folder(location, split)


def _split_option(location: str) -> tuple[str, str | None]:
    """Parts `STEM@OPTION`. The caller decides whether the @ is rather part of a folder's name."""
    match = re.fullmatch(r"(.+)@([\w+-]+)", location)
    return (match[1], match[2]) if match else (location, None)


def _open_lists(location: str, split: str, encoding: str | None) -> Dataset | None:
    if location.lower().endswith(_LIST_EXTENSIONS) and files.is_file(location):
        return open_table(as_path(location), encoding)
    return open_listed(as_path(location), split, encoding)


def _path_name(parts: tuple[str, ...], paths: Sequence[tuple[str, ...]]) -> str:
    says_little = parts[-1].lower() in SPLITS or re.fullmatch(r"\d+\.\d+\.\d+(@.+)?", parts[-1])
    length = 2 if says_little else 1
    while length < len(parts) and sum(other[-length:] == parts[-length:] for other in paths) > 1:
        length += 1
    return Path(*parts[-length:]).as_posix()


def _short_name(location: str) -> str:
    name = location.removeprefix(_TFDS)
    preset = None if "@" in name else PRESETS.get(name.partition(":")[0])
    return preset.name if preset else name
