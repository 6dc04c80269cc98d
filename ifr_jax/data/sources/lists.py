"""Datasets that are a list of labels: one that the user names, or one that lies in the user's folder."""

import collections
import logging
import os
from collections.abc import Mapping, Sequence

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.labels import warn_of_alike
from ifr_jax.data.sources.folders import dataset_of_files, groups_of, may_have_classes
from ifr_jax.data.sources.label_rows import read_label_list
from ifr_jax.data.sources.listed_files import find_listed, split_in_name
from ifr_jax.data.sources.listings import Folder
from ifr_jax.data.sources.source_options import SourceOptions, option_hint
from ifr_jax.data.sources.split_names import choose_split, splits_among
from ifr_jax.data.sources.text_files import compose_accents
from ifr_jax.errors import InputError, first_few
from ifr_jax.storage.paths import as_path

USE_FOLDERS = f"take the classes from the folders, with {option_hint('class_depth', 1)}"

_Labels = Mapping[str, str]
"""From each image's path to its label."""

_log = logging.getLogger(__name__)


def open_list(path: str, split: str, options: SourceOptions) -> Dataset:
    """Reads a list that the user named. A relative path in it starts from the list's own folder."""
    listed = read_label_list(path, split, options)
    folder = Folder(as_path(path).parent)
    paths = find_listed(listed, folder, may_leave=True)
    labels = {file: row.label for file, row in zip(paths, listed.rows, strict=True)}
    return listed_dataset(f"the files in {os.path.basename(path)}{listed.note}", labels, folder, path)


def open_found_list(folder: Folder, path: str, split: str, options: SourceOptions) -> Dataset:
    """Reads a list that lies in a folder and may name nothing outside it, and compares it with the subfolders."""
    try:
        listed = read_label_list(path, split, options)
        paths = find_listed(listed, folder, may_leave=False)
    except InputError as error:
        if may_have_classes(folder):
            raise InputError(f"{error} Or else {USE_FOLDERS}.") from error
        raise
    labels = {file: row.label for file, row in zip(paths, listed.rows, strict=True)}
    layout = f"the files in {'/'.join((*folder.parts, path.removeprefix(folder.prefix)))}{listed.note}"

    is_whole = not listed.split and not split_in_name(path)
    if is_whole and (by_split := _by_split_folder(folder, labels, path)):
        chosen = choose_split(by_split, split, path, "give the list itself to read all of it")
        labels, layout = by_split[chosen], f"{layout}, for the {chosen} split"
    leaves = _leaves_beside(folder, labels)
    folder_labels = _labels_of_folders(leaves, labels)
    unlisted = [file for leaf in leaves for file in leaf.image_paths if file not in labels]
    if is_whole and unlisted:
        _explain_unlisted(path, unlisted, may_be_classes=len(folder_labels) > 1)
    _warn_of_overruled(path, leaves, labels, is_regrouped=not folder_labels and may_have_classes(folder))
    if unlisted:
        return listed_dataset(f"{layout} (other images ignored: {len(unlisted):,})", labels, folder, path)
    # If the list only names the class folders, the episodes must be those that the folders give without it.
    return listed_dataset(layout, labels, folder, path, list(folder_labels.values()), groups_of(list(folder_labels)))


def listed_dataset(
    layout: str,
    labels: _Labels,
    folder: Folder,
    source: str,
    order: Sequence[str] | None = None,
    groups: Mapping[str, range] | None = None,
) -> Dataset:
    """Sorts classes, unless given their order, and images, so that the order of the rows changes no episode."""
    classes = collections.defaultdict(list)
    for file in sorted(labels, key=lambda file: compose_accents(file.removeprefix(folder.prefix).replace(os.sep, "/"))):
        classes[labels[file]].append(file)
    order = order or sorted(classes)
    warn_of_alike(order, source)
    paths = [file for label in order for file in classes[label]]
    return dataset_of_files(layout, {label: len(classes[label]) for label in order}, paths.__getitem__, groups or {})


def _top_name(folder: Folder, file: str) -> str:
    return file.removeprefix(folder.prefix).replace(os.sep, "/").partition("/")[0]


def _by_split_folder(folder: Folder, labels: _Labels, path: str) -> dict[str, dict[str, str]]:
    """Parts the images by split, if they lie in folders that are named after one and are not among classes."""
    splits = splits_among(below.name for below in folder.folders)
    tops = {file: _top_name(folder, file) for file in labels}
    if outside := [file for file in labels if tops[file] not in splits]:
        used = set(tops.values())
        for below in folder.folders:
            if below.name in splits and below.name in used and below.image_folders:
                raise InputError(
                    f"{path} lists images in the split {below.name} and outside any, such as {outside[0]}; "
                    "add a column named split, or give the list itself to read all of it."
                )
        return {}
    by_split: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for file, label in labels.items():
        by_split[splits[tops[file]]][file] = label
    return by_split


def _leaves_beside(folder: Folder, labels: _Labels) -> list[Folder]:
    """Returns the folders that hold images, less those of any split from which nothing is listed."""
    used = {_top_name(folder, file) for file in labels}
    unused = splits_among(below.name for below in folder.folders).keys() - used
    below = [inner for top in folder.folders if top.name not in unused for inner in top.walk()]
    own = [folder] if used & set(folder.files) else []
    return [leaf for leaf in (*own, *below) if len(leaf.images)]


def _labels_of_folders(leaves: Sequence[Folder], labels: _Labels) -> dict[Folder, str]:
    """Returns the label of each folder with listed images, if labels and folders go one to one; or else nothing."""
    pairs = dict.fromkeys((leaf, labels[file]) for leaf in leaves for file in leaf.image_paths if file in labels)
    by_folder = dict(pairs.keys())
    is_one_to_one = len(pairs) == len(by_folder) == len(set(by_folder.values())) == len(set(labels.values()))
    return by_folder if is_one_to_one else {}


def _explain_unlisted(path: str, unlisted: Sequence[str], may_be_classes: bool) -> None:
    problem = f"{path} leaves out {len(unlisted):,} of the images beside it, such as {unlisted[0]}"
    if may_be_classes:
        raise InputError(f"{problem}, whose folders look like classes; give the list itself, or {USE_FOLDERS}.")
    _log.warning("%s. Those are not used.", problem)


def _warn_of_overruled(path: str, leaves: Sequence[Folder], labels: _Labels, is_regrouped: bool) -> None:
    names = set(labels.values())
    named = [(leaf, name) for leaf in leaves if (name := compose_accents(leaf.name)) in names]
    if misplaced := [file for leaf, name in named for file in leaf.image_paths if labels.get(file, name) != name]:
        _log.warning(
            "%s is followed, though it gives these images another label than their folders do: %s. Otherwise, %s.",
            path,
            first_few(misplaced),
            USE_FOLDERS,
        )
    elif is_regrouped and len(leaves) > 1 and not named:
        folders = first_few([leaf.name for leaf in leaves])
        _log.warning(
            "The classes are taken from %s, and not from the folders %s. Otherwise, %s.", path, folders, USE_FOLDERS
        )
