"""Chooses the reader for a source."""

import re
from pathlib import Path

from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.sources import catalog
from ifr_jax.data.sources.digits import DIGITS, open_digits
from ifr_jax.data.sources.folders import open_folder
from ifr_jax.data.sources.lists import open_listed, open_table
from ifr_jax.data.sources.locations import TFDS_PREFIX
from ifr_jax.data.sources.prepared import FEATURES, INFO, PreparedDataset
from ifr_jax.data.sources.records import SPEC, open_records
from ifr_jax.data.sources.tfds import open_tfds
from ifr_jax.errors import InputError, check_choice
from ifr_jax.storage import files
from ifr_jax.storage.paths import as_path

_LIST_EXTENSIONS = (".csv", ".tsv", ".txt", ".xlsx")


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
    if location.startswith(TFDS_PREFIX):
        return open_tfds(PreparedDataset(catalog.find(stem.removeprefix(TFDS_PREFIX))), own_splits, split, cache_dir)
    files.check_scheme(location)
    try:
        if all(files.is_file(as_path(stem) / name) for name in (INFO, FEATURES)):
            return open_tfds(PreparedDataset(stem), own_splits, split, cache_dir)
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
