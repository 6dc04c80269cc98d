"""Chooses the reader for a source."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.sources import catalog
from ifr_jax.data.sources.benchmark_lists import benchmark_lists, open_benchmark
from ifr_jax.data.sources.digits import DIGITS, open_digits
from ifr_jax.data.sources.folders import ARCHIVES, open_class_folders
from ifr_jax.data.sources.list_search import TABLES, WORKBOOKS, find_list, refuse_inner_lists
from ifr_jax.data.sources.listings import Folder
from ifr_jax.data.sources.lists import open_found_list, open_list
from ifr_jax.data.sources.locations import TFDS_PREFIX, is_path
from ifr_jax.data.sources.prepared import FEATURES, INFO, PreparedDataset
from ifr_jax.data.sources.records import SPEC, open_records
from ifr_jax.data.sources.source_options import LIST_OPTIONS, SourceOptions, option_hint, split_options
from ifr_jax.data.sources.split_names import SPLITS, splits_among
from ifr_jax.data.sources.tfds import open_tfds
from ifr_jax.errors import InputError, check_choice, first_few
from ifr_jax.storage import files
from ifr_jax.storage.array_files import is_array_file
from ifr_jax.storage.paths import as_path

_TFDS_SPLITS = re.compile(r"(.+)@([\w+-]+)")

_log = logging.getLogger(__name__)


def open_dataset(location: str, split: str = "test", cache_dir: Path | None = None) -> Dataset:
    """Finds a source's classes and their sizes.

    Args:
        location: What `locate` returned. It may end in options, or in `@` and TFDS's own splits.
        split: "test", "valid" or "train". A source without splits is read whole.
        cache_dir: A local folder in which to keep indexes; without one they are built on each call.
    """
    check_choice("split", split, SPLIT_NAMES)
    location, options = split_options(location)
    match = _TFDS_SPLITS.fullmatch(location)
    stem, own_splits = (match[1], list(dict.fromkeys(match[2].split("+")))) if match else (location, [])
    if not is_path(location):
        options.refuse_all_but((), location, "a named dataset")
        if location == DIGITS:
            return open_digits()
        return open_tfds(PreparedDataset(catalog.find(stem.removeprefix(TFDS_PREFIX))), own_splits, split, cache_dir)
    path = str(as_path(location))
    try:
        if own_splits and all(files.is_file(as_path(stem) / name) for name in (INFO, FEATURES)):
            options.refuse_all_but((), location, "a TFDS dataset")
            return open_tfds(PreparedDataset(stem), own_splits, split, cache_dir)
        if files.is_file(path):
            return _open_file(path, split, options)
        return _open_folder([Folder(path)], split, options, cache_dir)
    except OSError as error:
        raise InputError(f"Cannot open {location} ({files.cause(error)}); check that you may read it.") from error


def _open_file(path: str, split: str, options: SourceOptions) -> Dataset:
    if path.lower().endswith(ARCHIVES):
        raise InputError(f"Dataset {path} is an archive; unpack it, and give the folder.")
    if is_array_file(path):
        raise InputError(f"{path} is a file of arrays, which only `evaluate` reads. This needs images; give those.")
    if path.lower().endswith(".npy"):
        raise InputError(f"{path} is a single array; to evaluate features, use np.savez(features=..., labels=...).")
    if not path.lower().endswith((*TABLES, *WORKBOOKS, ".txt")):
        raise InputError(
            f"Dataset {path} is not a folder; give a folder with one subfolder of images for each class, or a CSV."
        )
    options.refuse_all_but(LIST_OPTIONS, path, "a list")
    return open_list(path, split, options)


def _open_folder(trail: Sequence[Folder], split: str, options: SourceOptions, cache_dir: Path | None) -> Dataset:
    """Decides what the last folder of a trail is. If it is a wrapper or holds splits, the trail goes on into it."""
    folder = trail[-1]
    if {INFO, FEATURES} <= set(folder.files):
        options.refuse_all_but((), folder.path, "a TFDS dataset")
        return open_tfds(PreparedDataset(folder.path), [], split, cache_dir)
    if SPEC in folder.files:
        options.refuse_all_but((), folder.path, "Meta-Dataset's records")
        return open_records(folder.path, split, cache_dir)
    if options.class_depth is None:
        if lists := benchmark_lists(folder):
            return open_benchmark(folder, lists, split, options)
        if path := find_list(folder, split, options):
            return open_found_list(folder, path, split, options)

    is_in_split = any(splits_among([step.name]) for step in trail[1:])
    inner = None if is_in_split else _split_folder(folder, split, options)
    if inner := inner or _wrapped_folder(folder):
        return _open_folder([*trail, inner], split, options, cache_dir)
    options.refuse_all_but(("class_depth",), folder.path, "class folders")
    if options.class_depth is None:
        refuse_inner_lists(folder)
    return open_class_folders(trail, split, options.class_depth)


def _split_folder(folder: Folder, split: str, options: SourceOptions) -> Folder | None:
    """Returns the split's subfolder, if there are splits. One that holds images, among classes, is a class."""
    inner = folder.image_folders
    splits = splits_among(below.name for below in inner)
    if len(inner) == 1 and inner[0].name.lower() not in SPLITS:
        return None
    is_all_splits = len(splits) == len(inner) and options.class_depth is None
    found = [below for below in inner if below.name in splits and (is_all_splits or below.image_folders)]
    peers = [below.name for below in inner if below.name not in splits and below.image_folders]
    may_be_a_class = len(splits) == 1 and peers
    if not found or (may_be_a_class and options.class_depth):
        return None
    own = [below for below in found if splits[below.name] == split]
    own = [below for below in own if below.name.lower() in SPLITS][:1] or own
    if len(own) != 1:
        raise InputError(
            f"{folder} holds splits but {'several' if own else 'none'} named {split}; give one, such as "
            f"{(own or found)[-1]} (or rename it, if it is not a split)."
        )
    if peers:
        remedy = f" If they are all classes, add {option_hint('class_depth', 1)}." if may_be_a_class else ""
        _log.warning("%s is a split, so these folders are left out: %s.%s", own[0], first_few(peers), remedy)
    return own[0]


def _wrapped_folder(folder: Folder) -> Folder | None:
    """Returns the only subfolder that matters, unless it is just one class."""
    inner = folder.image_folders or folder.folders
    if len(inner) != 1 or (folder.has_images and not inner[0].has_images):
        return None
    has_description = any(name.lower().endswith((*TABLES, SPEC, INFO)) for name in inner[0].files)
    return inner[0] if inner[0].image_folders or has_description else None
