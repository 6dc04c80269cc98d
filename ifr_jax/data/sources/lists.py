"""Datasets that are lists: a user's CSV of labels, miniImageNet's CSV files, and CIFAR-FS's lists of classes."""

import collections
import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping

from etils import epath

from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.sources.image_files import has_image_extension
from ifr_jax.data.sources.label_rows import read_label_rows
from ifr_jax.data.sources.text_files import compose_accents, read_text
from ifr_jax.errors import InputError
from ifr_jax.storage import files as storage
from ifr_jax.storage.paths import is_remote

_Entries = Callable[[str], Mapping[str, str]]
"""From a subfolder to what it holds, both relative to the dataset's folder, by normalised name."""


def open_listed(folder: epath.Path, split: str, encoding: str | None = None) -> Dataset | None:
    """Reads the "test", "valid" or "train" split of a folder with lists, or returns None if it has none.

    Images are under `images/` or `data/`. `SPLIT.csv` gives files and their labels, and `SPLIT.txt` gives class
    folders. Both may be in `split/`, `splits/` or one folder below; a CSV may also be at the top. Classes and
    images are sorted, so the order of the rows does not change the episodes.
    """
    entries = _lister(folder)
    images = next((name for name in entries("").values() if name.lower() in ("images", "data")), None)
    listing = None if images is None else _find_list(folder, split, entries)
    if images is None or listing is None:
        return None

    is_csv = listing.lower().endswith(".csv")
    listed = (_listed_files if is_csv else _listed_classes)(folder, listing, images, entries, encoding)
    return _build_dataset(folder, listing, listed, "files" if is_csv else "classes")


def open_table(table: epath.Path, encoding: str | None = None) -> Dataset:
    """Reads a CSV of paths and labels. A relative path starts from the CSV's own folder."""

    def listed() -> Iterator[tuple[str, str, str]]:
        for place, name, label in read_label_rows(table, encoding):
            spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
            paths = (os.path.expanduser(s.replace("\\", slash)) for s in spellings for slash in ("\\", "/"))
            file = next((path for path in paths if storage.is_file(table.parent / path)), None)
            if file is None:
                raise InputError(
                    f"{place} lists {name}, which is not a file; give its full path, or its path from {table.parent}."
                )
            yield place, file if is_remote(file) else posixpath.normpath(file), label

    return _build_dataset(table.parent, table.name, listed(), "files")


def _build_dataset(folder: epath.Path, listing: str, listed: Iterable[tuple[str, str, str]], what: str) -> Dataset:
    labels: dict[str, str] = {}
    for place, file, label in listed:
        if file in labels:
            raise InputError(f"{place} lists {file} again; list it once.")
        labels[file] = label
    if not labels:
        raise InputError(f"{folder / listing} lists no images; add a row for each.")

    files = sorted(labels, key=lambda file: (labels[file], compose_accents(file)))
    return Dataset(
        layout=f"the {what} in {listing}",
        class_sizes=dict(collections.Counter(labels[file] for file in files)),
        read=lambda image: storage.read_or_refuse(folder / files[image]),
        locate=lambda image: str(folder / files[image]),
        stamp=lambda image: storage.stamp(folder / files[image]),
    )


def _find_list(folder: epath.Path, split: str, entries: _Entries) -> str | None:
    places = [name for name in entries("").values() if name.lower() in ("split", "splits")]
    places += [name for place in places for name in entries(place).values()]
    lists = [name for name in entries("").values() if name.lower().endswith(".csv")]
    lists += [name for place in places for name in entries(place).values() if name.lower().endswith((".csv", ".txt"))]

    def lists_of(split: str) -> list[str]:
        return [name for name in lists if posixpath.splitext(posixpath.basename(name))[0].lower() in SPLIT_NAMES[split]]

    found = lists_of(split)
    others = [name for other in SPLIT_NAMES for name in lists_of(other)]
    if others and not found:
        raise InputError(f"{folder} has {others[0]} but no list for the {split} split; add one, or use another split.")
    if len(found) > 1 and len({storage.read_or_refuse(folder / name) for name in found}) > 1:
        raise InputError(f"{folder} has different lists for the {split} split ({', '.join(found)}); keep one.")
    return found[0] if found else None


def _listed_files(
    folder: epath.Path, listing: str, images: str, entries: _Entries, encoding: str | None
) -> Iterator[tuple[str, str, str]]:
    """Yields where each image is listed, its file and its label."""
    for place, name, label in read_label_rows(folder / listing, encoding):
        name = _relative_path(folder, name, place)
        candidates = (posixpath.split(path) for path in (f"{images}/{name}", f"{images}/{label}/{name}", name))
        file = next(filter(None, (entries(parent).get(base) for parent, base in candidates)), None)
        if file is None:
            raise InputError(f"{place} lists {name}, which is not in {folder / images}; add it, or remove the row.")
        yield place, file, label


def _listed_classes(
    folder: epath.Path, listing: str, images: str, entries: _Entries, encoding: str | None
) -> Iterator[tuple[str, str, str]]:
    """Yields the same for the images in each listed class folder."""
    for number, line in enumerate(read_text(folder / listing, encoding).splitlines(), start=1):
        if line.strip():
            place = f"Line {number} of {folder / listing}"
            label = _relative_path(folder, line.strip(), place)
            files = [file for file in entries(f"{images}/{label}").values() if has_image_extension(file)]
            if not files:
                raise InputError(
                    f"{place} lists {label}, which is not a folder of images in {folder / images}; "
                    "add it, or remove the line."
                )
            yield from ((place, file, label) for file in files)


def _relative_path(folder: epath.Path, name: str, place: str) -> str:
    """Returns a listed name as a relative path, or refuses one that leaves the folder."""
    path = posixpath.normpath(name.replace("\\", "/").removeprefix(f"{folder}/"))
    if re.match(r"/|\w+:/|\.\.(/|$)", path):
        raise InputError(f"{place} lists {name}, which is outside {folder}; list only what is in that folder.")
    return path


def _lister(folder: epath.Path) -> _Entries:
    """Lists each subfolder once, less hidden files. In a bucket, that is far quicker than asking after each file."""

    @functools.cache
    def entries(subfolder: str) -> dict[str, str]:
        # The parent's listing knows how the name is spelled on disk, and never holds "..".
        parent, name = posixpath.split(subfolder)
        found = entries(parent).get(compose_accents(name)) if subfolder else ""
        if found is None:
            return {}
        try:
            names = sorted(storage.list_names(folder / found))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise InputError(
                f"Cannot list {folder / subfolder} ({storage.cause(error)}); check its permissions."
            ) from error
        return {compose_accents(name): posixpath.join(found, name) for name in names if not name.startswith(".")}

    return entries
