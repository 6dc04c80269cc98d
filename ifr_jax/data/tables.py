"""Lists of files and their labels, as people and spreadsheets save them."""

import codecs
import csv
import io
import logging
import re
import unicodedata
from collections.abc import Iterator

from etils import epath

from ifr_jax.core.errors import InputError, first_line
from ifr_jax.data.images import has_image_extension
from ifr_jax.storage import files as storage

_FILE_COLUMNS = ("path", "filepath", "imagepath", "paths", "filename", "file", "files", "imagename", "image", "images")
_LABEL_COLUMNS = ("label", "class", "classname", "wnid", "category", "labels")

_log = logging.getLogger(__name__)


def labelled_rows(path: epath.Path) -> Iterator[tuple[str, str, str]]:
    """Yields the place, file name and label of each row of a CSV."""
    text = read_text(path)
    if text.startswith("PK\x03\x04"):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV.")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        columns, width, skipped = None, 2, None
        try:
            for row in reader:
                cells, place = [cell.strip() for cell in row], f"Line {reader.line_num} of {path}"
                if header := _header(cells):
                    columns, width = header, max(index for index, cell in enumerate(cells, start=1) if cell)
                    continue
                if columns is None and any(map(has_image_extension, cells)):
                    if len(cells) != 2:
                        break
                    if skipped:
                        raise InputError(
                            f"{skipped} may be a title or an image; start the file with the header path,label."
                        )
                    columns = (0, 1) if has_image_extension(cells[0]) else (1, 0)
                if columns is None and len(cells) == 2 and all(cells):
                    skipped = place
                if columns and any(cells):
                    name, label = (cells[column] if column < len(cells) else "" for column in columns)
                    if not (name and label):
                        raise InputError(f"{place} has no {'label' if name else 'file name'}; complete or remove it.")
                    if "\n" in name + label:
                        raise InputError(f"{place} ends a cell of several lines; look above it for an unclosed quote.")
                    if any(cells[width:]):
                        raise InputError(f"{place} has more cells than expected; quote a name that has {delimiter!r}.")
                    yield place, name, label
        except csv.Error as error:
            raise InputError(f"Cannot read {path} as CSV ({first_line(error)}); save it again as CSV.") from error
        if columns:
            return
    raise InputError(f"Cannot find the files and labels in {path}; start it with the header path,label.")


def _header(cells: list[str]) -> tuple[int, int] | None:
    """Returns the columns of the file and the label, if this row names both."""
    names = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
    file, label = ([names.index(name) for name in known if name in names] for known in (_FILE_COLUMNS, _LABEL_COLUMNS))
    return (file[0], label[0]) if file and label else None


def read_text(path: epath.Path) -> str:
    data = storage.read_or_refuse(path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return composed(data.decode("utf-16", errors="replace"))
    try:
        return composed(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    # That is how Excel saves on Windows in the West. Other alphabets come out as runs of accents and signs.
    if garbled := re.search(r"\w*([^\x00-\x7f]{3}|[\ufffd\u0192\u00b3\u00b9\u00be])\w*", text):
        raise InputError(f"{path} is in an unknown encoding ({garbled[0]!r}); save it as CSV UTF-8.")
    _log.warning("%s is not UTF-8, so it is read as Windows-1252. If a name looks wrong, save it as CSV UTF-8.", path)
    return text


def composed(name: str) -> str:
    """Composes accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)
