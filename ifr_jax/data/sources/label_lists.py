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

A list with a byte-order mark is read as the mark says. Any other is read by the first that fits of UTF-8, the system's
own encoding and Windows-1252. Most older encodings cannot be told from the last, so if the labels come out garbled,
name the encoding, as in `labels.csv@encoding=shift_jis`.
"""

import collections
import contextlib
import functools
import logging
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence

from ifr_jax.data.dataset import Dataset, compose_accents, warn_of_alike
from ifr_jax.data.images import has_image_extension
from ifr_jax.data.sources.csv_files import (
    LabelList,
    LabelRow,
    parse_table,
    read_label_list,
    read_tables,
    read_text,
)
from ifr_jax.data.sources.folders import Folder, dataset_of_files, groups_of, may_have_classes
from ifr_jax.data.sources.options import SourceOptions, choose_split, option_hint, splits_among
from ifr_jax.errors import InputError, first_few
from ifr_jax.storage import files
from ifr_jax.storage.files import as_path, is_remote

TABLES = (".csv", ".tsv", ".jsonl")
WORKBOOKS = (".xlsx", ".xls", ".ods")
_OTHER_FORMATS = (".txt", ".json", ".parquet")  # Read only if they are named like a list of labels.

_LIST_NAME = re.compile(r"label|annotation|metadata|classes|truth", re.IGNORECASE)
_VAGUE_NAME = re.compile(r"metadata", re.IGNORECASE)  # Such a file as often holds captions or licences.
_KAGGLE_EXAMPLE = re.compile(r"submission", re.IGNORECASE)  # It has the form of a list, with made-up labels.
_PREDICTIONS = ["path", "label", "probability"]  # The first columns that `ifr predict` writes.

_SAMPLE_LENGTH = 2**16
_CELL_END = re.compile(r"""[,;\t|"\r\n]""")
_WORD_END = re.compile(r"""[,;|"\s]""")
_SECOND_COLUMN = re.compile(r"[,;|\t]|\.\w+ +\S")  # After a delimiter, or after an extension and a space.

_OUTSIDE = re.compile(r"/|\w+:/|\.\.(/|$)")
_SEARCH_DEPTH = 3
_NAMESAKES_KEPT = 2  # Enough to show that a name is ambiguous.
_USE_FOLDERS = f"take the classes from the folders, with {option_hint('class_depth', 1)}"

_Labels = Mapping[str, str]
"""From each image's path to its label."""

_Finder = Callable[[LabelRow], Sequence[str]]
"""From a row to the files that it may mean."""

_log = logging.getLogger(__name__)


def open_list(path: str, split: str, options: SourceOptions) -> Dataset:
    """Reads a list that the user named. A relative path in it starts from the list's own folder."""
    listed = read_label_list(path, split, options)
    folder = Folder(as_path(path).parent)
    labels = _find_images(listed, folder, may_leave=True)
    return listed_dataset(f"the files in {os.path.basename(path)}{listed.note}", labels, folder, path)


def find_list(folder: Folder, split: str, options: SourceOptions) -> str | None:
    """Returns the list of labels for this split, from the folder or a subfolder without images, if there is one."""
    places = [folder, *(below for below in folder.folders if not below.has_images)]
    paths = [place.prefix + name for place in places for name in place.files if _may_be_list(name, place is folder)]
    ids = functools.cache(lambda: _image_ids(folder))
    verdicts = {path: _gives_labels(path, options, ids) for path in paths}
    lists = [path for path in paths if verdicts[path]]
    unsure = [path for path in paths if verdicts[path] is None]
    if lists or (unsure and not may_have_classes(folder)):
        return _choose_list(folder, lists or unsure, split)
    if unsure:
        _log.warning(
            "The classes are taken from the folders, and not from %s. To read labels there, give it as a CSV, with %s.",
            first_few(unsure),
            option_hint("label_column", "NAME"),
        )
    if unrelated := [path for path in paths if verdicts[path] is False and _is_table_named_as_list(path)]:
        _log.warning("No labels are taken from %s, where none is found for these images.", first_few(unrelated))
    return None


def open_found_list(folder: Folder, path: str, split: str, options: SourceOptions) -> Dataset:
    """Reads the list that `find_list` found in a folder, and checks it against the folder's subfolders."""
    try:
        listed = read_label_list(path, split, options)
        labels = _find_images(listed, folder, may_leave=False)
    except InputError as error:
        if may_have_classes(folder):
            raise InputError(f"{error} Or else {_USE_FOLDERS}.") from error
        raise
    layout = f"the files in {'/'.join((*folder.parts, path.removeprefix(folder.prefix)))}{listed.note}"

    is_whole = not listed.split and not _split_in_name(path)
    if is_whole and (by_split := _by_split_folder(folder, labels, path)):
        chosen = choose_split(by_split, split, path, "give the list itself to read all of it")
        labels, layout = by_split[chosen], f"{layout}, for the {chosen} split"
    leaves = _image_folders(folder, labels)
    folder_labels = _labels_of_folders(leaves, labels)
    unlisted = [file for leaf in leaves for file in leaf.image_paths if file not in labels]
    if is_whole and unlisted:
        problem = f"{path} leaves out {len(unlisted):,} of the images beside it, such as {unlisted[0]}"
        if len(folder_labels) > 1:
            raise InputError(f"{problem}, whose folders look like classes; give the list itself, or {_USE_FOLDERS}.")
        _log.warning("%s. Those are not used.", problem)
    _warn_if_folders_disagree(path, leaves, labels, is_regrouped=not folder_labels and may_have_classes(folder))
    if unlisted:
        return listed_dataset(f"{layout} (other images ignored: {len(unlisted):,})", labels, folder, path)
    # If the list only names the class folders, the episodes must be those that the folders give without it.
    return listed_dataset(layout, labels, folder, path, list(folder_labels.values()), groups_of(list(folder_labels)))


def refuse_inner_lists(folder: Folder) -> None:
    """Refuses to read subfolders as classes if one holds a list that gives its images several labels."""
    for path in [below.prefix + name for below in list(folder.walk())[1:] for name in below.files]:
        if path.lower().endswith(TABLES) and files.is_file(path) and _gives_several_labels(path):
            raise InputError(
                f"{path} gives its own labels; give that list itself, put one list for all images in {folder}, "
                f"or {_USE_FOLDERS}."
            )


def listed_dataset(
    layout: str,
    labels: _Labels,
    folder: Folder,
    source: str,
    order: Sequence[str] | None = None,
    groups: Mapping[str, range] | None = None,
) -> Dataset:
    """Makes a dataset of labelled files. Images are sorted by path, and classes by label unless `order` is given."""
    classes = collections.defaultdict(list)
    for file in sorted(labels, key=lambda file: compose_accents(file.removeprefix(folder.prefix).replace(os.sep, "/"))):
        classes[labels[file]].append(file)
    order = order or sorted(classes)
    warn_of_alike(order, source)
    paths = [file for label in order for file in classes[label]]
    return dataset_of_files(layout, {label: len(classes[label]) for label in order}, paths.__getitem__, groups or {})


def one_file_each(listed: LabelList, find: _Finder, if_missing: str) -> dict[str, str]:
    """Returns the labels by path, and refuses a row that means no file, several, or the same as another row."""
    labels: dict[str, str] = {}
    for row in listed.rows:
        found = find(row)
        if not found:
            raise InputError(f"{listed.place(row)} lists {row.file}, {if_missing}.")
        if len(found) > 1:
            raise InputError(
                f"{listed.place(row)} lists {row.file}, which may be {found[0]} or {found[1]}; give its whole path."
            )
        if found[0] in labels:
            raise InputError(f"{listed.place(row)} lists {row.file} again; list it once.")
        labels[found[0]] = row.label
    return labels


def relative_path(folder: Folder, name: str, place: str) -> str:
    """Returns a listed name as a relative path, or refuses one that leaves the folder."""
    path = _normalise(folder, name)
    if _OUTSIDE.match(path):
        raise InputError(f"{place} lists {name}, which is outside {folder}; list only what is in that folder.")
    return path


def _find_images(listed: LabelList, folder: Folder, *, may_leave: bool) -> dict[str, str]:
    """Finds the file that each row names, and returns the labels by path.

    A name is a path from `folder`, perhaps without its extension, and only with `may_leave` may it lead outside. The
    subfolders are searched only if no row is such a path, so that one missing file is never replaced by a namesake.
    """

    def as_written(row: LabelRow) -> list[str]:
        if may_leave:
            inner = _normalise(folder, row.file)
            return _find_anywhere(folder, row.file) or ([] if _OUTSIDE.match(inner) else folder.find_files(inner))
        return folder.find_files(relative_path(folder, row.file, listed.place(row)))

    own_split = listed.split or _split_in_name(listed.path)
    find = as_written if any(map(as_written, listed.rows)) else _searcher(folder, own_split)
    remedy = "give its full path, or its path" if may_leave else "give its path"
    return one_file_each(listed, find, f"which is not a file; {remedy} from {folder}")


def _find_anywhere(folder: Folder, name: str) -> list[str]:
    """Returns the file at a path that may be absolute, a URI or written on another system; or none."""
    spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys(one.replace("\\", slash) for one in spellings for slash in ("\\", "/")):
        path = spelling if "://" in spelling else os.path.join(folder.prefix, os.path.expanduser(spelling))
        if "\0" not in path and files.is_file(path):
            return [str(as_path(path)) if is_remote(path) else os.path.normpath(path)]
    return []


def _searcher(folder: Folder, split: str | None) -> _Finder:
    """Returns a function that looks a row's name up in the subfolders, preferring the one named after its label."""
    by_ending: dict[str, tuple[str, ...]] = {}
    for below in _folders_to_search(folder, split, _SEARCH_DEPTH):
        parts = [compose_accents(name) for name in below.parts[len(folder.parts) :]]
        leads = ["/".join((*parts[start:], "")) for start in range(len(parts) + 1)]
        for name, meant in below.files_by_name.items():
            paths = tuple(below.prefix + file for file in meant)
            for ending in (lead + name for lead in leads):
                by_ending[ending] = (by_ending.get(ending, ()) + paths)[:_NAMESAKES_KEPT]

    def find(row: LabelRow) -> Sequence[str]:
        name = _normalise(folder, row.file)
        return by_ending.get(f"{row.label}/{name}") or by_ending.get(name, ())

    return find


def _folders_to_search(folder: Folder, split: str | None, depth: int) -> Iterator[Folder]:
    """Yields the folder and those up to `depth` levels below it, except the folders of other splits."""
    with contextlib.suppress(InputError):  # A folder that cannot be listed need have nothing to do with the list.
        splits = folder.splits if split else {}
        if split not in splits.values():  # Lists for train and val often share the folder `train`.
            splits = {}
        yield folder
        for below in folder.folders if depth else []:
            if splits.get(below.name, split) == split:
                yield from _folders_to_search(below, split, depth - 1)


def _normalise(folder: Folder, name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/").removeprefix(compose_accents(folder.prefix).replace("\\", "/")))


def _may_be_list(name: str, is_at_top: bool) -> bool:
    """Tells by its name whether a file is worth reading. Labelling tools export JSON under any name."""
    if is_at_top and name.lower().endswith(".json"):
        return True
    is_table = name.lower().endswith((*TABLES, *WORKBOOKS))
    is_other = name.lower().endswith(_OTHER_FORMATS) and _is_named_as_list(name)
    return (is_table or is_other) and not _KAGGLE_EXAMPLE.search(name)


def _gives_labels(path: str, options: SourceOptions, ids: Callable[[], set[str]]) -> bool | None:
    """Tells whether a file is a list of labels for the folder's images, or returns None if that is unclear.

    It is one if it names images, has a second column, and has either a heading for labels or a name like `labels.csv`.
    """
    if not files.is_file(path):
        return False
    try:
        text = read_text(path, options.encoding)
    except InputError:
        return None
    sample = text[:_SAMPLE_LENGTH]
    if not (_SECOND_COLUMN.search(sample) and _names_images(sample, ids)):
        return False
    if path.lower().endswith(".json"):
        return None
    is_asked_for = options.path_column or options.label_column
    with contextlib.suppress(InputError):
        table = read_tables(text, path, options)[0]
        if table.headings[: len(_PREDICTIONS)] == _PREDICTIONS and not is_asked_for:
            return None
        if table.has_label_heading:
            return True
    return (
        True
        if is_asked_for or (_is_table_named_as_list(path) and not _VAGUE_NAME.search(os.path.basename(path)))
        else None
    )


def _gives_several_labels(path: str) -> bool:
    with contextlib.suppress(InputError):
        table = read_tables(read_text(path), path, SourceOptions())[0]
        if table.rows and table.has_label_heading:
            rows, _ = parse_table(table, path, SourceOptions())
            return len({row.label for row in rows}) > 1 and len({row.file for row in rows}) > 1
    return False


def _names_images(sample: str, ids: Callable[[], set[str]]) -> bool:
    """Tells whether some text has a word with an image's extension, or a cell that is one of `ids()`."""
    if any(map(has_image_extension, _WORD_END.split(sample))):
        return True
    return any(cell.strip().replace("\\", "/").rpartition("/")[2] in ids() for cell in _CELL_END.split(sample))


def _image_ids(folder: Folder) -> set[str]:
    """Returns the images' names without their extensions, except those that occur twice within a split."""
    splits = folder.splits
    scopes = [below for below in folder.folders if below.name in splits] or [folder]
    ids = set()
    for scope in scopes:
        stems = (os.path.splitext(os.fsdecode(name))[0] for below in scope.walk() for name in below.images.tolist())
        ids |= {compose_accents(stem) for stem, count in collections.Counter(stems).items() if count == 1}
    return ids


def _choose_list(folder: Folder, lists: Sequence[str], split: str) -> str | None:
    """Returns the one list to read for the split, or None if that split has class folders instead."""
    splits = {path: own for path in lists if (own := _split_in_name(path))}
    if splits:
        folders = splits_among(below.name for below in folder.image_folders if below.image_folders)
        if split not in splits.values() and split in folders.values():
            return None  # That split has class folders.
        chosen = choose_split(set(splits.values()), split, folder.path, f"give one of its lists, such as {lists[0]}")
        lists = [path for path in splits if splits[path] == chosen]
    lists = [path for path in lists if not path.lower().endswith(WORKBOOKS)] or lists
    if len(lists) > 1:
        raise InputError(f"{folder} has several lists of labels, {first_few(lists)}; give one, or {_USE_FOLDERS}.")
    return lists[0]


def _split_in_name(path: str) -> str | None:
    """Returns the split that a list is named after, if any."""
    stem = os.path.splitext(os.path.basename(path))[0]
    return splits_among([stem]).get(stem)


def _is_named_as_list(path: str) -> bool:
    return bool(_LIST_NAME.search(os.path.basename(path)) or _split_in_name(path))


def _is_table_named_as_list(path: str) -> bool:
    return _is_named_as_list(path) and path.lower().endswith((*TABLES, *WORKBOOKS))


def _top_name(folder: Folder, file: str) -> str:
    """Returns the first part of a file's path within the folder."""
    return file.removeprefix(folder.prefix).replace(os.sep, "/").partition("/")[0]


def _by_split_folder(folder: Folder, labels: _Labels, path: str) -> dict[str, dict[str, str]]:
    """Groups the labels by split if every image lies in a folder named after one; otherwise returns nothing."""
    splits = folder.splits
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


def _image_folders(folder: Folder, labels: _Labels) -> list[Folder]:
    """Returns the folders that directly hold images, except those of a split from which nothing is listed."""
    used = {_top_name(folder, file) for file in labels}
    unused = folder.splits.keys() - used
    below = [inner for top in folder.folders if top.name not in unused for inner in top.walk()]
    own = [folder] if used & set(folder.files) else []
    return [leaf for leaf in (*own, *below) if len(leaf.images)]


def _labels_of_folders(leaves: Sequence[Folder], labels: _Labels) -> dict[Folder, str]:
    """Returns each folder's label if the list pairs folders and labels one to one; otherwise nothing."""
    pairs = dict.fromkeys((leaf, labels[file]) for leaf in leaves for file in leaf.image_paths if file in labels)
    by_folder = dict(pairs.keys())
    is_one_to_one = len(pairs) == len(by_folder) == len(set(by_folder.values())) == len(set(labels.values()))
    return by_folder if is_one_to_one else {}


def _warn_if_folders_disagree(path: str, leaves: Sequence[Folder], labels: _Labels, is_regrouped: bool) -> None:
    """Warns if the subfolders look like classes, and the list assigns the images differently."""
    names = set(labels.values())
    named = [(leaf, name) for leaf in leaves if (name := compose_accents(leaf.name)) in names]
    if misplaced := [file for leaf, name in named for file in leaf.image_paths if labels.get(file, name) != name]:
        _log.warning(
            "%s is followed, though it gives these images another label than their folders do: %s. Otherwise, %s.",
            path,
            first_few(misplaced),
            _USE_FOLDERS,
        )
    elif is_regrouped and len(leaves) > 1 and not named:
        folders = first_few([leaf.name for leaf in leaves])
        _log.warning(
            "The classes are taken from %s, and not from the folders %s. Otherwise, %s.", path, folders, _USE_FOLDERS
        )
