"""Tells the lists of labels that lie in a folder from its other tables and notes."""

import collections
import contextlib
import enum
import functools
import logging
import os
import re
from collections.abc import Callable, Sequence

from ifr_jax.data.sources.folders import may_have_classes
from ifr_jax.data.sources.headings import KIND_HEADINGS, LABEL_HEADINGS, columns_named
from ifr_jax.data.sources.image_files import has_image_extension
from ifr_jax.data.sources.label_rows import parse_table
from ifr_jax.data.sources.label_tables import read_tables
from ifr_jax.data.sources.listed_files import split_in_name
from ifr_jax.data.sources.listings import Folder
from ifr_jax.data.sources.lists import USE_FOLDERS
from ifr_jax.data.sources.source_options import SourceOptions, option_hint
from ifr_jax.data.sources.split_names import choose_split, splits_among
from ifr_jax.data.sources.text_files import compose_accents, read_text
from ifr_jax.errors import InputError, first_few
from ifr_jax.storage import files

TABLES = (".csv", ".tsv", ".jsonl")
WORKBOOKS = (".xlsx", ".xls", ".ods")

_OTHER_FORMATS = (".txt", ".json", ".parquet")  # Most such files list nothing, so only the name draws a look.
_LIST_NAME = re.compile(r"label|annotation|metadata|classes|truth", re.IGNORECASE)
_VAGUE_NAME = re.compile(r"metadata", re.IGNORECASE)  # It is as often of captions or licences.
_PREDICTIONS = ["path", "label", "probability"]  # The first columns that `ifr predict` writes.
_KAGGLE_EXAMPLE = re.compile(r"submission", re.IGNORECASE)  # It has the form of a list, with made-up labels.
_CELL_END = re.compile(r"""[,;\t|"\r\n]""")
_WORD_END = re.compile(r"""[,;|"\s]""")
_SECOND_COLUMN = re.compile(r"[,;|\t]|\.\w+ +\S")  # After a delimiter, or after an extension and a space.
_SAMPLE_LENGTH = 2**16

_log = logging.getLogger(__name__)


class _Verdict(enum.Enum):
    """Whether a file gives labels, may do so, or says nothing of the images."""

    LABELS = enum.auto()
    UNSURE = enum.auto()
    OTHER = enum.auto()


def find_list(folder: Folder, split: str, options: SourceOptions) -> str | None:
    """Returns the list of labels for this split, from the folder or a subfolder without images, if there is one."""
    places = [folder, *(below for below in folder.folders if not below.has_images)]
    ids = functools.cache(lambda: _image_ids(folder))
    paths = [place.prefix + name for place in places for name in place.files if _may_be_list(name)]
    paths += [folder.prefix + name for name in folder.files if _is_export(name)]
    verdicts = {path: _judge(path, options, ids) for path in paths}
    lists = [path for path in paths if verdicts[path] is _Verdict.LABELS]
    unsure = [path for path in paths if verdicts[path] is _Verdict.UNSURE]
    if lists or (unsure and not may_have_classes(folder)):
        return _choose(folder, lists or unsure, split)
    if unsure:
        _log.warning(
            "The classes are taken from the folders, and not from %s. To read labels there, give it as a CSV, with %s.",
            first_few(unsure),
            option_hint("label_column", "NAME"),
        )
    if unrelated := [path for path in paths if verdicts[path] is _Verdict.OTHER and _is_declared(path)]:
        _log.warning("No labels are taken from %s, where none is found for these images.", first_few(unrelated))
    return None


def refuse_inner_lists(folder: Folder) -> None:
    """Refuses to take a folder for a class when a list in it gives its images several labels."""
    paths = [below.prefix + name for below in list(folder.walk())[1:] for name in below.files]
    for path in paths:
        if path.lower().endswith(TABLES) and _gives_several_labels(path):
            raise InputError(
                f"{path} gives its own labels; give that list itself, put one list for all images in {folder}, "
                f"or {USE_FOLDERS}."
            )


def _may_be_list(name: str) -> bool:
    if _KAGGLE_EXAMPLE.search(name):
        return False
    is_table = name.lower().endswith((*TABLES, *WORKBOOKS))
    return is_table or (name.lower().endswith(_OTHER_FORMATS) and _is_named_as_list(name))


def _is_export(name: str) -> bool:
    """Labelling tools give their JSON any name."""
    return name.lower().endswith(".json") and not _may_be_list(name)


def _is_named_as_list(path: str) -> bool:
    return bool(_LIST_NAME.search(os.path.basename(path)) or split_in_name(path))


def _is_declared(path: str) -> bool:
    return _is_named_as_list(path) and path.lower().endswith((*TABLES, *WORKBOOKS))


def _judge(path: str, options: SourceOptions, ids: Callable[[], set[str]]) -> _Verdict:
    """A list of labels names images and more, and has the name of one or a heading for labels."""
    if not files.is_file(path):
        return _Verdict.OTHER
    is_asked_for = options.path_column or options.label_column
    is_expected = is_asked_for or (_is_declared(path) and not _VAGUE_NAME.search(os.path.basename(path)))
    try:
        text = read_text(path, options.encoding, quiet=True)
    except InputError:
        return _Verdict.UNSURE
    sample = text[:_SAMPLE_LENGTH]
    if _has_one_column(sample) or not _names_images(sample, ids):
        return _Verdict.OTHER
    if path.lower().endswith(".json"):
        return _Verdict.UNSURE
    with contextlib.suppress(InputError):
        headings = read_tables(text, path, options)[0].headings
        if headings[: len(_PREDICTIONS)] == _PREDICTIONS and not is_asked_for:
            return _Verdict.UNSURE
        if columns_named(headings, (*LABEL_HEADINGS, *KIND_HEADINGS)):
            return _Verdict.LABELS
    return _Verdict.LABELS if is_expected else _Verdict.UNSURE


def _has_one_column(sample: str) -> bool:
    return not _SECOND_COLUMN.search(sample)


def _names_images(sample: str, ids: Callable[[], set[str]]) -> bool:
    if any(map(has_image_extension, _WORD_END.split(sample))):
        return True
    return any(cell.strip().replace("\\", "/").rpartition("/")[2] in ids() for cell in _CELL_END.split(sample))


def _image_ids(folder: Folder) -> set[str]:
    """Returns the images' names without their extensions, less those that several class folders have in common."""
    splits = splits_among(below.name for below in folder.folders)
    scopes = [below for below in folder.folders if below.name in splits] or [folder]
    ids = set()
    for scope in scopes:
        stems = (os.path.splitext(os.fsdecode(name))[0] for below in scope.walk() for name in below.images.tolist())
        ids |= {compose_accents(stem) for stem, count in collections.Counter(stems).items() if count == 1}
    return ids


def _choose(folder: Folder, lists: Sequence[str], split: str) -> str | None:
    splits = {path: own for path in lists if (own := split_in_name(path))}
    if splits:
        folders = splits_among(below.name for below in folder.image_folders if below.image_folders)
        if split not in splits.values() and split in folders.values():
            return None  # That split has class folders.
        chosen = choose_split(set(splits.values()), split, folder.path, f"give one of its lists, such as {lists[0]}")
        lists = [path for path in splits if splits[path] == chosen]
    lists = [path for path in lists if not path.lower().endswith(WORKBOOKS)] or lists
    if len(lists) > 1:
        raise InputError(f"{folder} has several lists of labels, {first_few(lists)}; give one, or {USE_FOLDERS}.")
    return lists[0]


def _gives_several_labels(path: str) -> bool:
    with contextlib.suppress(InputError):
        text = read_text(path, quiet=True) if files.is_file(path) else ""
        table = read_tables(text, path, SourceOptions())[0]
        if table.rows and columns_named(table.headings, (*LABEL_HEADINGS, *KIND_HEADINGS)):
            rows, _ = parse_table(table, path, SourceOptions())
            return len({row.label for row in rows}) > 1 and len({row.file for row in rows}) > 1
    return False
