"""The rows of a CSV of files and their labels, as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ifr_jax.data.sources.image_files import has_image_extension
from ifr_jax.data.sources.text_files import read_text
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage.paths import Location

_FILE_COLUMNS = ("path", "filepath", "imagepath", "paths", "filename", "file", "files", "imagename", "image", "images")
_LABEL_COLUMNS = ("label", "class", "classname", "wnid", "category", "labels")
_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 20
_CELLS_WITHOUT_HEADER = 2


class LabelRow(NamedTuple):
    """An image's file and label. `place` says where it is listed, to start a message with."""

    place: str
    file: str
    label: str


class _Columns(NamedTuple):
    """Which cells hold the file and the label, and how many cells a row may fill."""

    file: int
    label: int
    width: int


def read_label_rows(path: Location, encoding: str | None = None) -> Iterator[LabelRow]:
    """Yields the rows that list an image, leaving out titles, the header and empty rows."""
    lines = io.StringIO(read_text(path, encoding), newline=None).readlines()
    try:
        yield from _read_table(lines, path)
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as CSV ({first_line(error)}); save it again as CSV.") from error


def _read_table(lines: Sequence[str], path: Location) -> Iterator[LabelRow]:
    start, delimiter = _find_table(lines, path)
    rows = _split_rows(lines[start:], delimiter)
    _, first_cells = next(rows)
    columns = _header_columns(first_cells)
    if columns is None:
        _check_titles(lines[:start], delimiter, path)
        file, label = (0, 1) if has_image_extension(first_cells[0]) else (1, 0)
        columns = _Columns(file, label, _CELLS_WITHOUT_HEADER)
        rows = _split_rows(lines[start:], delimiter)

    for last_line, cells in rows:
        if new_columns := _later_header(cells, columns):
            columns = new_columns
        elif any(cells):
            yield _parse_row(cells, columns, f"Line {start + last_line} of {path}", delimiter)


def _find_table(lines: Sequence[str], path: Location) -> tuple[int, str]:
    """Returns the index of the first line that is a header or names an image, and the delimiter from there on."""
    for start in range(len(lines)):
        sample = lines[start : start + _SAMPLE_LINES]
        first_rows = {delimiter: next(_split_rows(sample, delimiter))[1] for delimiter in _DELIMITERS}
        if delimiters := "".join(delimiter for delimiter, cells in first_rows.items() if _can_start_table(cells)):
            return start, _sniff_delimiter(sample, delimiters)
        if any(map(_names_image, first_rows.values())):
            break
    raise InputError(f"Cannot find the files and labels in {path}; start it with the header path,label.")


def _sniff_delimiter(sample: Sequence[str], delimiters: str) -> str:
    """Chooses among those that fit the first row. Given all, the sniffer would split `a.jpg;bolt, M6` at its comma."""
    try:
        return csv.Sniffer().sniff("".join(sample), delimiters).delimiter
    except csv.Error:  # The rows differ in length.
        return delimiters[0]


def _split_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of each row's last line, counted from 1, and its cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        yield reader.line_num, [cell.strip() for cell in row]


def _can_start_table(cells: Sequence[str]) -> bool:
    if _names_image(cells):
        return len(cells) == _CELLS_WITHOUT_HEADER
    return _header_columns(cells) is not None


def _names_image(cells: Sequence[str]) -> bool:
    return any(map(has_image_extension, cells))


def _header_columns(cells: Sequence[str]) -> _Columns | None:
    """Returns the columns that a row names, if it names both and lists no image."""
    headings = [_normalise_heading(cell) for cell in cells]
    file_columns = [headings.index(name) for name in _FILE_COLUMNS if name in headings]
    label_columns = [headings.index(name) for name in _LABEL_COLUMNS if name in headings]
    if not file_columns or not label_columns or _names_image(cells):
        return None
    width = max(number for number, cell in enumerate(cells, start=1) if cell)
    return _Columns(file_columns[0], label_columns[0], width)


def _later_header(cells: Sequence[str], columns: _Columns) -> _Columns | None:
    """Recognises the header of a second list that was joined on, or one under a title such as `Images, labels`.

    A row that can be read as an image is never a header.
    """
    file = _normalise_heading(_cell(cells, columns.file))
    has_file = file not in ("", *_FILE_COLUMNS, *_LABEL_COLUMNS)
    is_too_wide = any(cells[columns.width :])
    return None if has_file and not is_too_wide else _header_columns(cells)


def _normalise_heading(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell.lower())


def _check_titles(lines: Sequence[str], delimiter: str, path: Location) -> None:
    """Refuses a line above a table without a header, if it could be an image whose name has no extension."""
    for number, cells in _split_rows(lines, delimiter):
        if len(cells) == _CELLS_WITHOUT_HEADER and all(cells):
            raise InputError(
                f"Line {number} of {path} may be a title or an image; start the file with the header path,label."
            )


def _parse_row(cells: Sequence[str], columns: _Columns, place: str, delimiter: str) -> LabelRow:
    file, label = _cell(cells, columns.file), _cell(cells, columns.label)
    if not file:
        raise InputError(f"{place} has no file name; complete or remove it.")
    if not label:
        raise InputError(f"{place} has no label; complete or remove it.")
    if "\n" in file + label:
        raise InputError(f"{place} ends a cell of several lines; look above it for an unclosed quote.")
    if any(cells[columns.width :]):
        raise InputError(f"{place} has more cells than expected; quote a name that has {delimiter!r}.")
    return LabelRow(place, file, label)


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""
