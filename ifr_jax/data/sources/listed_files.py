"""From the names in a list to the files that they mean."""

import contextlib
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from ifr_jax.data.sources.label_rows import LabelList, LabelRow
from ifr_jax.data.sources.listings import Folder
from ifr_jax.data.sources.split_names import splits_among
from ifr_jax.data.sources.text_files import compose_accents
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.paths import as_path, is_remote

_OUTSIDE = re.compile(r"/|\w+:/|\.\.(/|$)")
_SEARCH_DEPTH = 3
_NAMESAKES_KEPT = 2  # Enough to show that a name is ambiguous.

Finder = Callable[[LabelRow], Sequence[str]]
"""From a row to the files that it may mean."""


def find_listed(listed: LabelList, folder: Folder, *, may_leave: bool) -> dict[str, str]:
    """Returns each row's label, by the path of its file.

    Names are paths from the folder, perhaps without their extensions. Only if none is, they are looked for in the
    subfolders: a list with one missing file must not be given a namesake from elsewhere.
    """

    def as_written(row: LabelRow) -> list[str]:
        if may_leave:
            return _anywhere(folder, row.file) or _inside(folder, row.file)
        return folder.find_files(relative_path(folder, row.file, listed.place(row)))

    own_split = listed.split or split_in_name(listed.path)
    find = as_written if any(map(as_written, listed.rows)) else _searcher(folder, own_split)
    remedy = "give its full path, or its path" if may_leave else "give its path"
    return one_file_each(listed, find, f"which is not a file; {remedy} from {folder}")


def one_file_each(listed: LabelList, find: Finder, if_missing: str) -> dict[str, str]:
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


def split_in_name(path: str) -> str | None:
    """Returns the split that a list is named after, if any."""
    stem = os.path.splitext(os.path.basename(path))[0]
    return splits_among([stem]).get(stem)


def _normalise(folder: Folder, name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/").removeprefix(compose_accents(folder.prefix).replace("\\", "/")))


def _inside(folder: Folder, name: str) -> list[str]:
    path = _normalise(folder, name)
    return [] if _OUTSIDE.match(path) else folder.find_files(path)


def _anywhere(folder: Folder, name: str) -> list[str]:
    """Takes a name as a path, which may be absolute or a URI, and may have been written on another system."""
    spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys(one.replace("\\", slash) for one in spellings for slash in ("\\", "/")):
        path = spelling if "://" in spelling else os.path.join(folder.prefix, os.path.expanduser(spelling))
        if "\0" not in path and files.is_file(path):
            return [str(as_path(path)) if is_remote(path) else os.path.normpath(path)]
    return []


def _searcher(folder: Folder, split: str | None) -> Finder:
    """Finds a name in its label's folder, or else in any, but for those of other splits."""
    by_ending: dict[str, tuple[str, ...]] = {}
    for below in _searched(folder, split, _SEARCH_DEPTH):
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


def _searched(folder: Folder, split: str | None, depth: int) -> Iterator[Folder]:
    with contextlib.suppress(InputError):  # A folder that cannot be listed need have nothing to do with the list.
        splits = splits_among(below.name for below in folder.folders) if split else {}
        if split not in splits.values():  # Lists for train and val often share the folder `train`.
            splits = {}
        yield folder
        for below in folder.folders if depth else []:
            if splits.get(below.name, split) == split:
                yield from _searched(below, split, depth - 1)
