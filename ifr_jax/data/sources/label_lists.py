"""Lists of images and their labels: CSV, JSON, JSON Lines, or lines of `PATH LABEL`.

A CSV may be separated by commas, semicolons, tabs or `|`, and may have title rows, empty rows and a repeated header.
One with just paths and labels needs no header. The order of the rows changes nothing. In a `.txt` file, numbers stand
for the lines of a `synsets.txt` beside it. Unless an option names a column, it is found as follows.

- **Images** have a heading such as `path`, `file` or `image`. Otherwise they are the column of image names, or the one
  with a heading such as `id`.
- **Labels** have a heading such as `label`, `class`, `choice`, `target` or `species`. Otherwise they are the only other
  column, if its values repeat. They may also be a column of 0 and 1 for each class, with one 1 in each row.
- **Splits** have a heading such as `split`, `set` or `is_valid`, or are a column of splits' names. If only one split
  has labels, it is read in place of `test` or `valid`.

A relative path starts from the list's own folder, and may lack its extension. If no row names a file that way, the
names are looked for up to three folders down, and then in the folders next to the list's. Paths from another machine,
such as Label Studio's, are found by their ends. A missing or ambiguous file is an error that names its line.

Labels stay text. Those that differ only in case, spacing, invisible characters or Unicode form are one class, as are
`1` and `1.0`. Rows with an empty label, `N/A` or `unlabelled` are left out. What can be read in two ways is an error
that `@spelling` settles: `NA` or `?`, `a` beside `A`, `07` beside `7`, `box disc` beside those two, and measurements.

## A list in a folder

A table that names images gives their labels if it lies in the folder, or in a subfolder without images. It may name
nothing outside the folder. If lists are named after splits, one split is read, and several other lists are an error.

Beside class folders, only a table with a heading for labels or a name such as `labels.csv` counts, and it must agree
with them. If it does not, give the list itself, or `@class_depth=1` to use the folders.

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
import itertools
import os
import posixpath
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence

from ifr_jax.data.dataset import Dataset, compose_accents, loose_key
from ifr_jax.data.images import has_image_extension
from ifr_jax.data.sources.csv_files import LabelList, LabelRow, parse_table, read_label_list, read_table, read_text
from ifr_jax.data.sources.folders import UNREAD_TABLES, dataset_of_files, groups_of, in_brackets, may_have_classes
from ifr_jax.data.sources.listing import Folder
from ifr_jax.data.sources.options import SourceOptions, choose_split, option_hint, splits_among
from ifr_jax.errors import InputError, first_few
from ifr_jax.storage import files
from ifr_jax.storage.files import as_path, is_remote

TABLES = (".csv", ".tsv", ".jsonl")

_LIST_NAME = re.compile(r"label|annotation|classes|truth", re.IGNORECASE)
_PREDICTIONS = ["path", "label", "probability"]  # The first columns that `ifr predict` writes.
_SAMPLE_LENGTH = 2**16
_SECOND_COLUMN = re.compile(r"[,;|\t]|\.\w+ +\S")  # After a delimiter, or after an extension and a space.

_ABSOLUTE = re.compile(r"/|\w+:/")
_LABEL_STUDIO = re.compile(r"(?<=/)\?d=|(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # What it puts before a local file or an upload.
_SEARCH_DEPTH = 3
_NAMESAKES_KEPT = 2  # Enough to show that a name is ambiguous.
_USE_FOLDERS = f"take the classes from the folders, with {option_hint('class_depth', 1)}"

_Labels = Mapping[str, str]
"""From each image's path to its label."""

_Finder = Callable[[LabelRow], Sequence[str]]
"""From a row to the files that it may mean."""


def open_list(path: str, split: str, options: SourceOptions) -> Dataset:
    """Reads a list that the user named. A relative path in it starts from the list's own folder."""
    listed, parent = read_label_list(path, split, options), as_path(path).parent
    folder = Folder(parent)

    def as_written(row: LabelRow) -> list[str]:
        return _find_anywhere(folder, row.file) or _find_inside(folder, row)

    searchers = (_searchers(listed, folder, _SEARCH_DEPTH), _searchers(listed, Folder(parent.parent), 2))
    labels = _find_images(listed, folder, as_written, itertools.chain(*searchers))
    first = next(iter(labels))
    place = "" if first.startswith(folder.prefix) else f", with images in {as_path(first).parent.name}"
    return listed_dataset(f"the files in {os.path.basename(path)}{place}{listed.note}", labels, folder)


def open_list_within(folder: Folder, split: str, options: SourceOptions) -> Dataset | None:
    """Reads the list that labels a folder's images, if it has one, and checks it against any class folders."""
    path = _find_list(folder, split, options)
    if path is None:
        return None
    is_rival = may_have_classes(folder) and not (options.path_column or options.label_column)
    try:
        listed = read_label_list(path, split, options)
        searchers = _searchers(listed, folder, _SEARCH_DEPTH)
        labels = _find_images(listed, folder, functools.partial(_find_inside, folder), searchers)
    except InputError as error:
        raise InputError(f"{error} Or else {_USE_FOLDERS}." if is_rival else str(error)) from error
    layout = f"the files in {'/'.join((*folder.parts, path.removeprefix(folder.prefix)))}{listed.note}"

    is_whole = not listed.split and not _split_in_name(path)
    if is_whole and (by_split := _by_split_folder(folder, labels, path)):
        chosen = choose_split(by_split, split, path, "give the list itself to read all of it")
        labels, layout = by_split[chosen], f"{layout}, for the {chosen} split"
    unused = folder.splits.keys() - {_parts(folder, file)[0] for file in labels}
    leaves = [folder, *(leaf for top in folder.folders if top.name not in unused for leaf in top.walk())]
    unlisted = [file for leaf in leaves for file in leaf.image_paths if file not in labels]
    pairs = dict.fromkeys((leaf, labels[file]) for leaf in leaves for file in leaf.image_paths if file in labels)
    by_folder = dict(pairs.keys())
    is_one_to_one = len(pairs) == len(by_folder) == len(set(by_folder.values()))
    if is_rival:
        if is_one_to_one and path.lower().endswith(".txt") and all(map(str.isdigit, by_folder.values())):
            return None  # It only numbers the class folders.
        _check_agreement(folder, path, labels, unlisted if is_whole else [])
    layout += in_brackets({"other images ignored": len(unlisted)})
    if is_one_to_one and not unlisted:  # The episodes must be those that the folders give without the list.
        return listed_dataset(layout, labels, folder, list(by_folder.values()), groups_of(list(by_folder)))
    return listed_dataset(layout, labels, folder)


def refuse_inner_lists(folder: Folder) -> None:
    """Refuses to read subfolders as classes if one holds a list that gives its images several labels."""
    for path in [below.prefix + name for top in folder.folders for below in top.walk() for name in below.files]:
        rows = []
        with contextlib.suppress(InputError):
            table = path.lower().endswith(TABLES) and read_table(read_text(path), path, SourceOptions())
            rows = (
                parse_table(table, path, SourceOptions())[0] if table and table.rows and table.has_label_heading else []
            )
        if len({row.label for row in rows}) > 1 and len({row.file for row in rows}) > 1:
            raise InputError(
                f"{path} gives its own labels; give that list itself, put one list for all images in {folder}, "
                f"or {_USE_FOLDERS}."
            )


def listed_dataset(
    layout: str, labels: _Labels, folder: Folder, order: Sequence[str] = (), groups: Mapping[str, range] | None = None
) -> Dataset:
    """Makes a dataset of labelled files. Images are sorted by path, and classes by label unless `order` is given."""
    classes = collections.defaultdict(list)
    for file in sorted(labels, key=lambda file: compose_accents("/".join(_parts(folder, file)))):
        classes[labels[file]].append(file)
    order = order or sorted(classes)
    paths = [file for label in order for file in classes[label]]
    return dataset_of_files(layout, {label: len(classes[label]) for label in order}, paths.__getitem__, groups or {})


def one_file_each(listed: LabelList, find: _Finder, if_missing: str) -> dict[str, str]:
    """Returns the labels by path, and refuses a row that means no file or several, or contradicts another row."""
    rows: dict[str, LabelRow] = {}
    for row in listed.rows:
        found = find(row)
        if not found:
            raise InputError(f"{listed.place(row)} lists {row.file}, {if_missing}.")
        if len(found) > 1:
            raise InputError(
                f"{listed.place(row)} lists {row.file}, which may be {found[0]} or {found[1]}; give its whole path."
            )
        first = rows.setdefault(found[0], row)
        if (first.file, first.label) != (row.file, row.label):
            raise InputError(f"{listed.place(row)} lists {row.file} again, after line {first.line}; list it once.")
    return {file: row.label for file, row in rows.items() if row.label}


def relative_path(folder: Folder, name: str, place: str) -> str:
    """Returns a listed name as a relative path, or refuses one that leaves the folder."""
    path = _normalise(folder, name)
    if _ABSOLUTE.match(path) or path.split("/")[0] == "..":
        raise InputError(f"{place} lists {name}, which is outside {folder}; list only what is in that folder.")
    return path


def _find_images(listed: LabelList, folder: Folder, as_written: _Finder, searchers: Iterator[_Finder]) -> _Labels:
    """Finds all files in the first way that finds any, so that one missing file is never replaced by a namesake."""
    find = next((find for find in itertools.chain([as_written], searchers) if any(map(find, listed.rows))), as_written)
    if listed.heading and find(LabelRow(0, listed.heading, "", None)):
        raise InputError(f"{listed.path} starts with the image {listed.heading}; put the header path,label above it.")
    return one_file_each(listed, find, f"which is not a file in {folder}; give its path from there")


def _find_inside(folder: Folder, row: LabelRow) -> list[str]:
    name = _normalise(folder, row.file)
    return [] if _ABSOLUTE.match(name) else folder.find_files(name)


def _find_anywhere(folder: Folder, name: str) -> list[str]:
    """Returns the file at a path that may be absolute, a URI or written on another system; or none."""
    spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys(one.replace("\\", slash) for one in spellings for slash in ("\\", "/")):
        path = spelling if "://" in spelling else os.path.join(folder.prefix, os.path.expanduser(spelling))
        if "\0" not in path and files.is_file(path):
            return [str(as_path(path)) if is_remote(path) else os.path.normpath(path)]
    return []


def _searchers(listed: LabelList, folder: Folder, depth: int) -> Iterator[_Finder]:
    """Yields ways to look a row's name up in the subfolders, preferring the one named after its label.

    Paths that start elsewhere lose more and more of their leading folders, but never a split's.
    """
    by_ending: dict[str, tuple[str, ...]] = {}
    for below in _folders_to_search(folder, listed.split or _split_in_name(listed.path), depth):
        parts = [compose_accents(name) for name in below.parts[len(folder.parts) :]]
        leads = ["/".join((*parts[start:], "")) for start in range(len(parts) + 1)]
        for name, meant in below.files_by_name.items():
            paths = tuple(below.prefix + file for file in meant)
            for ending in (lead + name for lead in leads):
                by_ending[ending] = (by_ending.get(ending, ()) + paths)[:_NAMESAKES_KEPT]

    def find(start: int, is_decoded: bool, row: LabelRow) -> Sequence[str]:
        written = compose_accents(urllib.parse.unquote(_LABEL_STUDIO.sub("", row.file))) if is_decoded else row.file
        parts = _normalise(folder, written).split("/")
        dropped = parts[start - 1 : start]
        if dropped not in ([], [folder.name]) and (splits_among(dropped) or not _ABSOLUTE.match("/".join(parts))):
            return ()
        name = "/".join(parts[start:])
        return by_ending.get(f"{row.label}/{name}") or by_ending.get(name) or by_ending.get(name.lower(), ())

    for start in range(_normalise(folder, listed.rows[0].file).count("/") + 1):
        ways = [functools.partial(find, start, is_decoded) for is_decoded in (False, True)]
        yield max(ways, key=lambda way: sum(map(bool, map(way, listed.rows))))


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


def _find_list(folder: Folder, split: str, options: SourceOptions) -> str | None:
    """Returns the list of labels for this split, from the folder or a subfolder without images, if there is one."""
    places = [folder, *(below for below in folder.folders if not below.has_images)]
    paths = [place.prefix + name for place in places for name in place.files if _may_be_list(name, place is folder)]
    if not paths:
        return None
    stems = collections.Counter(
        os.path.splitext(os.fsdecode(name))[0] for leaf in folder.walk() for name in leaf.images
    )
    has_classes = may_have_classes(folder)
    ids = {compose_accents(stem) for stem, count in stems.items() if count == 1 or not has_classes}
    tables = [path for path in paths if _names_images(path, options, ids)]
    is_asked_for = options.path_column or options.label_column
    lists = [path for path in tables if _gives_labels(path, options)] or (
        tables if is_asked_for or not has_classes else []
    )
    lists = [path for path in lists if not path.lower().endswith(UNREAD_TABLES)] or lists

    if splits := {path: own for path in lists if (own := _split_in_name(path))}:
        folders = splits_among(below.name for below in folder.image_folders if below.image_folders)
        if split not in splits.values() and split in folders.values():
            return None  # That split has class folders.
        chosen = choose_split(set(splits.values()), split, folder.path, f"give one of its lists, such as {lists[0]}")
        lists = [path for path in splits if splits[path] == chosen]
    if len(lists) > 1:
        raise InputError(f"{folder} has several lists of labels, {first_few(lists)}; give one, or {_USE_FOLDERS}.")
    return lists[0] if lists else None


def _may_be_list(name: str, is_at_top: bool) -> bool:
    """Tells by its name whether a file is worth reading. Kaggle's example of a submission has made-up labels."""
    extensions = (*TABLES, *UNREAD_TABLES, *[".json"] * is_at_top, *[".txt", ".json"] * _is_named_as_list(name))
    return name.lower().endswith(extensions) and "submission" not in name.lower()


def _names_images(path: str, options: SourceOptions, ids: set[str]) -> bool:
    """Tells whether a file may have two columns, and a word with an image's extension or a cell that is an id."""
    try:
        sample = read_text(path, options.encoding)[:_SAMPLE_LENGTH].replace("\\", "/")
    except InputError:
        return bool(ids) and files.is_file(path)
    has_name = any(map(has_image_extension, re.split(r"""[,;|"\s]""", sample)))
    has_id = any(cell.strip().rpartition("/")[2] in ids for cell in re.split(r"""[,;\t|"\r\n]""", sample))
    return bool(_SECOND_COLUMN.search(sample)) and (has_name or has_id)


def _gives_labels(path: str, options: SourceOptions) -> bool:
    """Tells whether a table has a heading for labels or a name such as `labels.csv`, and is no classifier's output."""
    with contextlib.suppress(InputError):
        table = read_table(read_text(path, options.encoding), path, options)
        if table.has_label_heading:
            return table.headings[: len(_PREDICTIONS)] != _PREDICTIONS
    return _is_named_as_list(path) and not path.lower().endswith(".json")


def _split_in_name(path: str) -> str | None:
    """Returns the split that a list is named after, if any."""
    stem = os.path.splitext(os.path.basename(path))[0]
    return splits_among([stem]).get(stem)


def _is_named_as_list(path: str) -> bool:
    return bool(_LIST_NAME.search(os.path.basename(path)) or _split_in_name(path))


def _parts(folder: Folder, file: str) -> list[str]:
    """Returns the parts of a file's path within the folder."""
    return file.removeprefix(folder.prefix).replace(os.sep, "/").split("/")


def _by_split_folder(folder: Folder, labels: _Labels, path: str) -> dict[str, dict[str, str]]:
    """Groups the labels by split if every image lies in a folder named after one; otherwise returns nothing."""
    by_split: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for file, label in labels.items():
        by_split[folder.splits.get(_parts(folder, file)[0], "")][file] = label
    if "" in by_split and any(folder.splits.get(top.name) in by_split and top.image_folders for top in folder.folders):
        raise InputError(
            f"{path} lists images in a split's folder and outside any, such as {min(by_split[''])}; "
            "add a column named split, or give the list itself to read all of it."
        )
    return {} if "" in by_split else by_split


def _check_agreement(folder: Folder, path: str, labels: _Labels, unlisted: Sequence[str]) -> None:
    """Refuses a list that leaves images out, or gives one a label that none of its folders has."""
    key, remedy = functools.cache(loose_key), f"give the list itself to follow it, or {_USE_FOLDERS}"
    for file, label in labels.items():
        *above, _ = _parts(folder, file)
        if key(label) not in map(key, [*above, "/".join(above[-2:])]):
            raise InputError(f"{path} labels {file} as {label!r}, where its folder does not; {remedy}.")
    if unlisted:
        raise InputError(f"{path} leaves out {len(unlisted):,} images of the folders, such as {unlisted[0]}; {remedy}.")
