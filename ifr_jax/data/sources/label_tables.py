"""From the text of a CSV or JSON Lines file to its headings and cells, as people and spreadsheets save them."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ifr_jax.data.sources.headings import (
    FILE_HEADINGS,
    ID_HEADINGS,
    KIND_HEADINGS,
    LABEL_HEADINGS,
    columns_named,
    normalise_heading,
)
from ifr_jax.data.sources.image_files import has_image_extension, mentions_image
from ifr_jax.data.sources.source_options import SourceOptions, option_hint
from ifr_jax.data.sources.text_files import compose_accents
from ifr_jax.errors import InputError, first_line

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 20
_MAX_TITLE_LINES = 1000
_CELLS_WITHOUT_HEADER = 2
_HEADINGS = frozenset((*FILE_HEADINGS, *ID_HEADINGS, *LABEL_HEADINGS, *KIND_HEADINGS))
_ADD_HEADER = f"start it with the header path,label, or name its columns, as with {option_hint('path_column', 'NAME')}"


class Table(NamedTuple):
    """Headings, and the rows under them by line number, each with a cell for every heading."""

    headings: list[str]
    rows: dict[int, list[str]]


def read_tables(text: str, path: str, options: SourceOptions) -> list[Table]:
    """Returns a file's table, or one for each header if several lists were joined. Titles and empty rows are left."""
    lines = io.StringIO(text, newline=None).readlines()
    if path.lower().endswith(".jsonl"):
        return [_json_table(lines, path)]
    try:
        return _csv_tables(lines, path, options)
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as CSV ({first_line(error)}); save it again as CSV.") from error


def _csv_tables(lines: Sequence[str], path: str, options: SourceOptions) -> list[Table]:
    first_image = next((index for index, line in enumerate(lines) if mentions_image(line)), None)
    if header := _find_header(lines, first_image, options):
        start, delimiter = header
        rows = _rows(lines, start, delimiter, path)
        tables = [_new_table(next(rows)[1])]
    else:
        start, delimiter, headings = _without_header(lines, first_image, path, options)
        rows = _rows(lines, start, delimiter, path)
        tables = [_new_table(headings)]

    for number, cells in rows:
        width = len(tables[-1].headings)
        if _is_later_header(cells, tables[-1].headings):
            tables.append(_new_table(cells))
        elif any(cells[width:]):
            raise InputError(
                f"Line {number} of {path} has more cells than expected; quote a name that has {delimiter!r}."
            )
        else:
            tables[-1].rows[number] = cells[:width] + [""] * (width - len(cells))
    return tables


def _find_header(lines: Sequence[str], first_image: int | None, options: SourceOptions) -> tuple[int, str] | None:
    """Returns the header's index and the delimiter.

    Above the first image, it is the last of the rows that are most like a header. Where images have no extensions,
    nothing shows where the rows begin, so it is the first that is at all like one.
    """
    best, header = 1, None
    for start in range(min(len(lines) if first_image is None else first_image, _MAX_TITLE_LINES)):
        scores = {delimiter: _header_score(_cells(lines, start, delimiter), options) for delimiter in _DELIMITERS}
        if max(scores.values()) >= best:
            best = max(scores.values())
            header = start, [delimiter for delimiter, score in scores.items() if score == best]
            if first_image is None:
                break
    return header and (header[0], _sniff_delimiter(lines, *header))


def _header_score(cells: Sequence[str], options: SourceOptions) -> int:
    """Counts whether a row has a heading for the images, and one for the labels."""
    if sum(map(bool, cells)) < _CELLS_WITHOUT_HEADER:
        return 0
    files = [normalise_heading(options.path_column)] if options.path_column else (*FILE_HEADINGS, *ID_HEADINGS)
    labels = [normalise_heading(options.label_column)] if options.label_column else (*LABEL_HEADINGS, *KIND_HEADINGS)
    num_named = bool(columns_named(cells, files)) + bool(columns_named(cells, labels))
    return num_named or int(len(_HEADINGS.intersection(map(normalise_heading, cells))) > 1)


def _is_later_header(cells: Sequence[str], headings: Sequence[str]) -> bool:
    """Recognises the header of a list that was joined on. A row that can be read as an image is never one."""
    spelled = [normalise_heading(cell) for cell in cells]
    if _HEADINGS.isdisjoint(spelled) or any(map(has_image_extension, cells)):
        return False
    if not any(spelled[len(headings) :]) and spelled[: len(headings)] == list(map(normalise_heading, headings)):
        return True
    if not (columns_named(cells, FILE_HEADINGS) and columns_named(cells, LABEL_HEADINGS)):
        return False
    file_columns = columns_named(headings, (*FILE_HEADINGS, *ID_HEADINGS))
    return bool(file_columns) and "".join(spelled[file_columns[0] : file_columns[0] + 1]) in ("", *_HEADINGS)


def _without_header(
    lines: Sequence[str], start: int | None, path: str, options: SourceOptions
) -> tuple[int, str, list[str]]:
    """Returns the index of the first row, the delimiter and the headings of a table that has just two columns."""
    if named := options.path_column or options.label_column:
        raise InputError(f"{path} has no header with the column {named!r}; check that name.")
    fitting = [] if start is None else [d for d in _DELIMITERS if _is_pair(_cells(lines, start, d))]
    if start is None or not fitting:
        raise InputError(f"Cannot find the files and labels in {path}; {_ADD_HEADER}.")
    delimiter = _sniff_delimiter(lines, start, fitting)
    for number, cells in _rows(lines[:start], 0, delimiter, path):
        if all(cells[:_CELLS_WITHOUT_HEADER]) and sum(map(bool, cells)) == _CELLS_WITHOUT_HEADER:
            raise InputError(f"Line {number} of {path} may be a title or an image; {_ADD_HEADER}.")
    is_file_first = has_image_extension(_cells(lines, start, delimiter)[0])
    return start, delimiter, ["path", "label"] if is_file_first else ["label", "path"]


def _is_pair(cells: Sequence[str]) -> bool:
    pair, rest = cells[:_CELLS_WITHOUT_HEADER], cells[_CELLS_WITHOUT_HEADER:]
    return len(pair) == _CELLS_WITHOUT_HEADER and not any(rest) and any(map(has_image_extension, pair))


def _sniff_delimiter(lines: Sequence[str], start: int, delimiters: Sequence[str]) -> str:
    """Chooses among those that fit the first row. Given all, the sniffer would split `a.jpg;bolt, M6` at its comma."""
    if len(delimiters) == 1:
        return delimiters[0]
    try:
        return csv.Sniffer().sniff("".join(lines[start : start + _SAMPLE_LINES]), "".join(delimiters)).delimiter
    except csv.Error:  # The rows differ in length.
        return delimiters[0]


def _cells(lines: Sequence[str], start: int, delimiter: str) -> list[str]:
    reader = csv.reader(lines[start : start + _SAMPLE_LINES], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _rows(lines: Sequence[str], start: int, delimiter: str, path: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not empty, and refuses one that swallows others."""
    reader = csv.reader([*lines[start:], "\n"], delimiter=delimiter, skipinitialspace=True)
    number = start + 1
    for row in reader:
        last = start + reader.line_num
        if last > number and (last > len(lines) or any(mentions_image(cell.partition("\n")[2]) for cell in row)):
            raise InputError(
                f"Line {number} of {path} starts a cell that takes in other rows; mend its unclosed quote."
            )
        if any(cells := [cell.strip() for cell in row]):
            yield number, cells
        number = last + 1


def _new_table(cells: list[str]) -> Table:
    width = max(number for number, cell in enumerate(cells, start=1) if cell)
    return Table(cells[:width], {})


def _json_table(lines: Sequence[str], path: str) -> Table:
    records = {number: _json_record(line, number, path) for number, line in enumerate(lines, start=1) if line.strip()}
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    return Table(keys, {number: [_json_cell(record.get(key)) for key in keys] for number, record in records.items()})


def _json_record(line: str, number: int, path: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError(
            f'Line {number} of {path} is not a JSON object; write each as {{"file_name": "a.jpg", "label": "cat"}}.'
        )
    return record


def _json_cell(value: Any) -> str:
    """Spells a value as a CSV would. A list or an object takes several lines, so that it is refused as a label."""
    if value is None or value in ([], {}):
        return ""
    return compose_accents(value.strip()) if isinstance(value, str) else json.dumps(value, indent=0)
