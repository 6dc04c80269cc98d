"""Lists of images and their labels: CSV or JSON Lines (`.jsonl`), with a row for each image.

A CSV may be separated by commas, semicolons, tabs or `|`, and may have title rows, empty rows and a repeated header.
One with just paths and labels needs no header. The order of the rows changes nothing. Unless an option names a column,
it is found as follows.

- **Images** have a heading such as `path`, `file` or `image`. Otherwise they are the column of image names, or the one
  with a heading such as `id`.
- **Labels** have a heading such as `label`, `class`, `category`, `target` or `species`. Otherwise they are the only
  other column, if its values repeat. They may also be a column of 0 and 1 for each class, with one 1 in each row.
- **Splits** have a heading such as `split`, `set` or `is_valid`, or are a column that mostly holds splits' names. If
  only one split has labels, it is read in place of `test` or `valid`, with a warning.

A relative path starts from the list's own folder, and may lack its extension. If no row names a file that way, the
names are looked for up to three folders down. A missing, repeated or ambiguous file is an error that names its line.

Labels stay text, so `007` is not `7`. An empty label is an error, and so is a spreadsheet's `#N/A`. Labels such as `NA`
and `null` are classes, with a warning. Labels that look alike, such as `1` and `1.0` or `Box` and `box`, are two
classes, with a warning. An accented letter is the same whether it is stored as one character or as two.

## A list in a folder

A list in a folder, or in a subfolder without images, gives the labels if it names images there and has either a heading
for labels or a name such as `labels.csv` or `train.csv`. Where the subfolders are unlikely to be classes, as `batch0`
and `batch1` are, any table that names the images is taken. A list may name nothing outside the folder.

- If lists are named after splits, one split is read. Several other lists are an error: give one of them itself, or
  `@class_depth=1` to use the folders.
- A warning counts the images that the list leaves out. If its labels follow the subfolders it may be out of date, and
  that is an error.
- If the list labels images otherwise than their class folders do, it is followed, with a warning.
- Any other table beside class folders is named in a warning, and not read.

A benchmark that keeps its images in `images/` or `data/` can give its splits as lists, in `split/` or `splits/` or one
folder below those. `SPLIT.csv`, which may also be at the top, is as above. `SPLIT.txt` has one class folder on each
line.

## Encodings

A list with a byte-order mark is read as the mark says. Any other is read as UTF-8 if that is valid, and otherwise as
Windows-1252. Most older encodings cannot be told from that one, so a warning then quotes the first line that is not
ASCII. If the line is wrong, name the encoding, as in `labels.csv@encoding=shift_jis`.
"""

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
    labels = find_listed(listed, folder, may_leave=True)
    return listed_dataset(f"the files in {os.path.basename(path)}{listed.note}", labels, folder, path)


def open_found_list(folder: Folder, path: str, split: str, options: SourceOptions) -> Dataset:
    """Reads a list that lies in a folder and may name nothing outside it, and compares it with the subfolders."""
    try:
        listed = read_label_list(path, split, options)
        labels = find_listed(listed, folder, may_leave=False)
    except InputError as error:
        if may_have_classes(folder):
            raise InputError(f"{error} Or else {USE_FOLDERS}.") from error
        raise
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
