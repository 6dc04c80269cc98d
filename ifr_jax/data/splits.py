"""Datasets whose splits are lists: miniImageNet's CSV files, and CIFAR-FS's lists of classes."""

import codecs
import collections
import csv
import functools
import io
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping

from etils import epath

from ifr_jax.core.errors import InputError, first_line
from ifr_jax.data.dataset import SPLIT_NAMES, Dataset
from ifr_jax.data.images import EXTENSIONS
from ifr_jax.storage import files as storage

_FILE_COLUMNS = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath")
_LABEL_COLUMNS = ("label", "class", "classname", "wnid")

_Entries = Callable[[str], Mapping[str, str]]
"""From a subfolder to what it holds, both relative to the dataset's folder, by normalised name."""


def open_listed(folder: epath.Path, split: str) -> Dataset | None:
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
    listed = (_listed_files if is_csv else _listed_classes)(folder, listing, images, entries)
    labels: dict[str, str] = {}
    for place, file, label in listed:
        if file in labels:
            raise InputError(f"{place} lists {file} again, so it could be its own query; list it once.")
        labels[file] = label
    if not labels:
        raise InputError(f"{folder / listing} lists no images; restore it from the dataset's archive.")

    files = sorted(labels, key=lambda file: (labels[file], _normalised(file)))
    return Dataset(
        layout=f"the {'files' if is_csv else 'classes'} in {listing}",
        class_sizes=dict(collections.Counter(labels[file] for file in files)),
        read=lambda image: _read(folder / files[image]),
        locate=lambda image: str(folder / files[image]),
    )


def _find_list(folder: epath.Path, split: str, entries: _Entries) -> str | None:
    places = [name for name in entries("").values() if name.lower() in ("split", "splits")]
    places += [name for place in places for name in entries(place).values()]
    lists = [name for name in entries("").values() if name.lower().endswith(".csv")]
    lists += [name for place in places for name in entries(place).values() if name.lower().endswith((".csv", ".txt"))]

    def of(split: str) -> list[str]:
        return [name for name in lists if posixpath.basename(name)[:-4].lower() in SPLIT_NAMES[split]]

    found, others = of(split), [name for other in SPLIT_NAMES for name in of(other)]
    if others and not found:
        raise InputError(f"{folder} has {others[0]} but no list for the {split} split; add one, or use another split.")
    if len(found) > 1 and len({_read(folder / name) for name in found}) > 1:
        raise InputError(f"{folder} has different lists for the {split} split ({', '.join(found)}); keep one.")
    return found[0] if found else None


def _listed_files(folder: epath.Path, listing: str, images: str, entries: _Entries) -> Iterator[tuple[str, str, str]]:
    """Yields where each image is listed, its file and its label."""
    for place, name, label in _rows(folder / listing):
        name = _inside(folder, name, place)
        candidates = (posixpath.split(path) for path in (f"{images}/{name}", f"{images}/{label}/{name}", name))
        file = next(filter(None, (entries(parent).get(base) for parent, base in candidates)), None)
        if file is None:
            raise InputError(f"{place} lists {name}, which is not in {folder / images}; add it, or remove the row.")
        yield place, file, label


def _listed_classes(folder: epath.Path, listing: str, images: str, entries: _Entries) -> Iterator[tuple[str, str, str]]:
    """Yields the same for the images in each listed class folder."""
    for number, line in enumerate(_text(folder / listing).splitlines(), start=1):
        if line.strip():
            place = f"Line {number} of {folder / listing}"
            label = _inside(folder, line.strip(), place)
            files = [file for file in entries(f"{images}/{label}").values() if _is_image(file)]
            if not files:
                raise InputError(
                    f"{place} lists {label}, which is not a folder of images in {folder / images}; "
                    "add it, or remove the line."
                )
            yield from ((place, file, label) for file in files)


def _rows(path: epath.Path) -> Iterator[tuple[str, str, str]]:
    """Yields the place, file name and label of each row of a CSV."""
    text = _text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        columns, width = None, 2
        try:
            for row in reader:
                cells, place = [cell.strip() for cell in row], f"Line {reader.line_num} of {path}"
                if header := _header(cells):
                    columns, width = header, len(cells)
                    continue
                if columns is None and any(map(_is_image, cells)):
                    if len(cells) != 2:
                        break
                    columns = (0, 1) if _is_image(cells[0]) else (1, 0)
                if columns and any(cells):
                    name, label = (cells[column] if column < len(cells) else "" for column in columns)
                    if not (name and label):
                        raise InputError(f"{place} has no {'label' if name else 'file name'}; complete or remove it.")
                    if any(cells[width:]):
                        raise InputError(f"{place} has more cells than expected; quote a name that has {delimiter!r}.")
                    yield place, name, label
        except csv.Error as error:
            raise InputError(f"Cannot read {path} as CSV ({first_line(error)}); save it again as CSV.") from error
        if columns:
            return
    raise InputError(f"Cannot find the files and labels in {path}; start it with the header filename,label.")


def _header(cells: list[str]) -> tuple[int, int] | None:
    """Returns the columns of the file and the label, if this row names both."""
    names = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
    file, label = ([names.index(name) for name in known if name in names] for known in (_FILE_COLUMNS, _LABEL_COLUMNS))
    return (file[0], label[0]) if file and label else None


def _inside(folder: epath.Path, name: str, place: str) -> str:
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
        found = entries(parent).get(_normalised(name)) if subfolder else ""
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
        return {_normalised(name): posixpath.join(found, name) for name in names if not name.startswith(".")}

    return entries


def _text(path: epath.Path) -> str:
    data = _read(path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _normalised(data.decode("utf-16", errors="replace"))
    try:
        return _normalised(data.decode("utf-8-sig"))
    except UnicodeDecodeError:  # As Excel saves it on Windows. A name that this misreads is reported as missing.
        return data.decode("cp1252", errors="replace")


def _read(path: epath.Path) -> bytes:
    try:
        return storage.read(path)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({storage.cause(error)}); replace it.") from error


def _normalised(name: str) -> str:
    """Composes accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def _is_image(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in EXTENSIONS
