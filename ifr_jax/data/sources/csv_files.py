"""Reads a CSV or JSON Lines file of images and labels, as people and spreadsheets save them.

The steps are `read_text`, `read_tables` and `parse_table`. `label_lists` has the rules that users rely on, and finds
the image files that the rows name.
"""

import collections
import csv
import io
import json
import locale
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ifr_jax.data.dataset import compose_accents, is_continuous, may_be_missing
from ifr_jax.data.images import IMAGE_EXTENSIONS, has_image_extension
from ifr_jax.data.sources.options import SourceOptions, choose_split, option_hint, splits_among
from ifr_jax.errors import InputError, first_few, first_line
from ifr_jax.storage import files
from ifr_jax.text import from_text

# Headings are normalised, and in order of preference.
_FILE_HEADINGS = ("path", "filepath", "imagepath", "paths", "filename", "file", "files", "imagename", "image", "images")
_VAGUE_FILE_HEADINGS = (
    *("filepaths", "filenames", "imagefile", "imgpath", "imgname", "fname", "img", "photo", "picture"),
    *("imageid", "imgid", "idcode", "id", "name"),
)
"""Vaguer headings for the images. A column whose first cell has an image's extension is preferred to these."""
_ANY_FILE_HEADINGS = (*_FILE_HEADINGS, *_VAGUE_FILE_HEADINGS)

_LABEL_HEADINGS = ("label", "class", "classname", "wnid", "category", "labels")
_VAGUE_LABEL_HEADINGS = ("labelname", "classlabel", "classid", "categoryid", "target", "species", "breed", "diagnosis")
"""Vaguer headings for the labels. One is used if it is the only heading for labels."""
_ANY_LABEL_HEADINGS = (*_LABEL_HEADINGS, *_VAGUE_LABEL_HEADINGS)
_HEADINGS = frozenset(_ANY_FILE_HEADINGS + _ANY_LABEL_HEADINGS)

_SPLIT_HEADINGS = ("set", "subset", "dataset", "usage", "partition", "phase", "stage", "mode", "fold")
"""Headings that mark the column of splits if one of its cells names a split. `split` always marks it."""
_SPLIT_FLAGS = {
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), ("train", "valid")),
    "istest": ("train", "test"),
}
"""For a column of 0 and 1, the split that each stands for."""

_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xff\xfe"
_SPACING = re.compile(r"[\s_\ufeff-]")
_IMAGE_CELL = re.compile(rf"""[^\s,;|"]({"|".join(map(re.escape, IMAGE_EXTENSIONS))})\s*([,;\t|"]|$)""", re.IGNORECASE)

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 20
_MAX_TITLE_LINES = 1000
_CELLS_WITHOUT_HEADER = 2
_ADD_HEADER = f"start it with the header path,label, or name its columns, as with {option_hint('path_column', 'NAME')}"

_ONE_HOT_LIST = "_classes.csv"  # Roboflow's, in which a class may be called anything, `label` too.
_MAX_SPLIT_NAMES = 10
_ONES, _ZEROS = frozenset({"1", "1.0", "true"}), frozenset({"0", "0.0", "false", ""})
_SPREADSHEET_ERROR = re.compile(r"#N/[ABD]|#NV|#[¡¿]?[^\W\d_]{3,}(/0)?[!?]|#{3,}|Err:[0-9]{3}")
_STRAY_END = re.compile(r"[,;|\x00-\x1f]$")  # As when a list is saved again with another delimiter.
_LABEL_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")  # Between several labels of one image.
_DECIMAL = re.compile(r"-?[0-9]+([.,][0-9]+)?")

_log = logging.getLogger(__name__)


class Table(NamedTuple):
    """Headings, and the rows under them by line number, each with a cell for every heading."""

    headings: list[str]
    rows: dict[int, list[str]]

    @property
    def has_label_heading(self) -> bool:
        return bool(_columns_named(self.headings, _ANY_LABEL_HEADINGS))


class LabelRow(NamedTuple):
    """One image of a list, as written there. Without a column of splits, `split` is None."""

    line: int
    file: str
    label: str
    split: str | None


class LabelList(NamedTuple):
    """The rows of a list that are to be used.

    Attributes:
        split: The split of these rows, if the file has a column of splits.
        note: Any unusual choice of columns, in words to append to `Dataset.layout`.
    """

    path: str
    rows: list[LabelRow]
    split: str | None
    note: str

    def place(self, row: LabelRow) -> str:
        return f"Line {row.line} of {self.path}"


def read_label_list(path: str, split: str, options: SourceOptions) -> LabelList:
    """Reads a CSV or JSON Lines file. If a column gives splits, it keeps the rows of one."""
    tables = [table for table in read_tables(read_text(path, options.encoding), path, options) if table.rows]
    if not tables:
        raise InputError(f"{path} lists no images; add a row for each.")
    parsed = [parse_table(table, path, options) for table in tables]
    rows, chosen = _rows_of_split([row for own, _ in parsed for row in own], split, path)
    _check_cells(rows, path)
    _warn_of_odd_labels(rows, path)
    return LabelList(path, rows, chosen, parsed[0][1] + (f", in its {chosen} rows" if chosen else ""))


def read_text(path: str, encoding: str | None = None) -> str:
    """Returns a file's text, decoded as its byte-order mark says, or else by the first encoding that fits."""
    from bs4.dammit import UnicodeDammit

    data = files.read_or_refuse(path)
    if data.startswith(_WORKBOOK_STARTS):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV.")
    if not data.strip(_BYTE_ORDER_MARKS):
        return ""
    encodings = [encoding] if encoding else ["utf-8", locale.getencoding(), "windows-1252"]
    # Any bytes are valid Latin-1, so with that last, Beautiful Soup never goes on to a statistical guess.
    decoded = UnicodeDammit(data, user_encodings=[*encodings, "latin-1"])
    mark = decoded.detector.sniffed_encoding
    expected = dict.fromkeys(map(decoded.find_codec, [mark] if mark else encodings))
    if decoded.unicode_markup is None or decoded.original_encoding not in expected:
        raise InputError(
            f"Cannot read {path} as {' or '.join(map(str, expected))}; save it as CSV UTF-8, or name its encoding, "
            f"as with {option_hint('encoding', 'shift_jis')}."
        )
    return compose_accents(decoded.unicode_markup)


def read_tables(text: str, path: str, options: SourceOptions) -> list[Table]:
    """Splits a file's text into headings and rows, skipping titles and empty rows.

    There is one table, or one for each header if several CSV files were concatenated.
    """
    lines = io.StringIO(text, newline=None).readlines()
    if path.lower().endswith(".jsonl"):
        return [_json_table(lines, path)]
    try:
        return _csv_tables(lines, path, options)
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as CSV ({first_line(error)}); save it again as CSV.") from error


def parse_table(table: Table, path: str, options: SourceOptions) -> tuple[list[LabelRow], str]:
    """Finds the columns of images, labels and splits, and returns the table's rows and the `LabelList.note`."""
    columns = list(zip(*table.rows.values(), strict=True))
    file = _file_column(table, path, options.path_column)
    named = _named_column(table, options.label_column, path) if options.label_column else None
    others = [column for column, heading in enumerate(table.headings) if heading and column not in (file, named)]
    found = {column: own for column in others if (own := _as_splits(table.headings[column], columns[column]))}
    has_labels = named is not None or len(others) > 1  # Otherwise a column such as `is_valid` is the labels.
    split = next((column for column in found if has_labels or not _is_binary(columns[column])), None)
    others = [column for column in others if column != split]

    is_binary = len(others) > 1 and all(_is_binary(columns[column]) for column in others)
    is_roboflows = os.path.basename(path) == _ONE_HOT_LIST
    if named is None and not (is_roboflows and is_binary):
        named = _usual_label_column(table, others)
    if named is None and (is_roboflows or is_binary):
        labels, heading = _one_hot_labels(table, others, path), "the column that holds 1"
    else:
        label = _only_label_column(table, others, path) if named is None else named
        _check_choice_of_columns(table, file, label, path)
        labels, heading = columns[label], table.headings[label]
    splits = [None] * len(labels) if split is None else found[split]
    cells = zip(table.rows, map(from_text, columns[file]), map(from_text, labels), splits, strict=True)
    is_usual = _normalise(table.headings[file]) in _ANY_FILE_HEADINGS
    file_note = "" if is_usual else f", under {table.headings[file]}"
    label_note = "" if _normalise(heading) == _LABEL_HEADINGS[0] else f", labelled by {heading}"
    return [LabelRow(*row) for row in cells], file_note + label_note


def _csv_tables(lines: Sequence[str], path: str, options: SourceOptions) -> list[Table]:
    first_image = next((index for index, line in enumerate(lines) if _mentions_image(line)), None)
    if header := _find_header(lines, first_image, options):
        rows = _rows(lines, *header, path)
        delimiter, headings = header[1], next(rows)[1]
    else:
        start, delimiter, headings = _without_header(lines, first_image, path, options)
        rows = _rows(lines, start, delimiter, path)

    tables = [_new_table(headings)]
    for number, cells in rows:
        width = len(tables[-1].headings)
        if _is_repeated_header(cells, tables[-1].headings):
            tables.append(_new_table(cells))
        elif any(cells[width:]):
            raise InputError(
                f"Line {number} of {path} has more cells than expected; quote a name that has {delimiter!r}."
            )
        else:
            tables[-1].rows[number] = cells[:width] + [""] * (width - len(cells))
    return tables


def _find_header(lines: Sequence[str], first_image: int | None, options: SourceOptions) -> tuple[int, str] | None:
    """Returns the index of the header's line and the delimiter, or None if there is no header.

    The header is the last of the best-scoring lines before the first that names an image. If no line does, because the
    names lack extensions, it is the first line with any score.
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
    """Scores a row as a header, from 0 to 2: a point each for a heading of the images and one of the labels."""
    if sum(map(bool, cells)) < _CELLS_WITHOUT_HEADER:
        return 0
    files = [_normalise(options.path_column)] if options.path_column else _ANY_FILE_HEADINGS
    labels = [_normalise(options.label_column)] if options.label_column else _ANY_LABEL_HEADINGS
    num_named = bool(_columns_named(cells, files)) + bool(_columns_named(cells, labels))
    return num_named or int(len(_HEADINGS.intersection(map(_normalise, cells))) > 1)


def _is_repeated_header(cells: Sequence[str], headings: Sequence[str]) -> bool:
    """Tells whether a row is the header of another file that was concatenated to this one."""
    spelled = [_normalise(cell) for cell in cells]
    if _HEADINGS.isdisjoint(spelled) or any(map(has_image_extension, cells)):
        return False
    if not any(spelled[len(headings) :]) and spelled[: len(headings)] == list(map(_normalise, headings)):
        return True
    if not (_columns_named(cells, _FILE_HEADINGS) and _columns_named(cells, _LABEL_HEADINGS)):
        return False
    file_columns = _columns_named(headings, _ANY_FILE_HEADINGS)
    return bool(file_columns) and "".join(spelled[file_columns[0] : file_columns[0] + 1]) in ("", *_HEADINGS)


def _without_header(
    lines: Sequence[str], start: int | None, path: str, options: SourceOptions
) -> tuple[int, str, list[str]]:
    """For a headerless table of paths and labels, returns its first row's index, its delimiter and its headings."""
    if named := options.path_column or options.label_column:
        raise InputError(f"{path} has no header with the column {named!r}; check that name.")
    fitting = [] if start is None else [d for d in _DELIMITERS if _is_path_and_label(_cells(lines, start, d))]
    if start is None or not fitting:
        raise InputError(f"Cannot find the files and labels in {path}; {_ADD_HEADER}.")
    delimiter = _sniff_delimiter(lines, start, fitting)
    for number, cells in _rows(lines[:start], 0, delimiter, path):
        if all(cells[:_CELLS_WITHOUT_HEADER]) and sum(map(bool, cells)) == _CELLS_WITHOUT_HEADER:
            raise InputError(f"Line {number} of {path} may be a title or an image; {_ADD_HEADER}.")
    is_file_first = has_image_extension(_cells(lines, start, delimiter)[0])
    return start, delimiter, ["path", "label"] if is_file_first else ["label", "path"]


def _is_path_and_label(cells: Sequence[str]) -> bool:
    pair, rest = cells[:_CELLS_WITHOUT_HEADER], cells[_CELLS_WITHOUT_HEADER:]
    return len(pair) == _CELLS_WITHOUT_HEADER and not any(rest) and any(map(has_image_extension, pair))


def _sniff_delimiter(lines: Sequence[str], start: int, delimiters: Sequence[str]) -> str:
    """Chooses only among delimiters that fit the first row, or `a.jpg;bolt, M6` could be split at its comma."""
    if len(delimiters) == 1:
        return delimiters[0]
    try:
        return csv.Sniffer().sniff("".join(lines[start : start + _SAMPLE_LINES]), "".join(delimiters)).delimiter
    except csv.Error:  # The rows differ in length.
        return delimiters[0]


def _cells(lines: Sequence[str], start: int, delimiter: str) -> list[str]:
    """Returns the cells of the row that begins at line `start`."""
    reader = csv.reader(lines[start : start + _SAMPLE_LINES], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _rows(lines: Sequence[str], start: int, delimiter: str, path: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not empty. Refuses an unclosed quote."""
    reader = csv.reader([*lines[start:], "\n"], delimiter=delimiter, skipinitialspace=True)
    number = start + 1
    for row in reader:
        last = start + reader.line_num
        if last > number and (last > len(lines) or any(_mentions_image(cell.partition("\n")[2]) for cell in row)):
            raise InputError(
                f"Line {number} of {path} starts a cell that takes in other rows; mend its unclosed quote."
            )
        if any(cells := [cell.strip() for cell in row]):
            yield number, cells
        number = last + 1


def _new_table(cells: list[str]) -> Table:
    """Returns a table without rows. Empty headings at the end are dropped."""
    width = max(number for number, cell in enumerate(cells, start=1) if cell)
    return Table(cells[:width], {})


def _mentions_image(text: str) -> bool:
    """Tells whether any cell in these lines of a table ends with an image's extension, whatever the delimiter."""
    return any(map(_IMAGE_CELL.search, text.split("\n")))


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


def _normalise(cell: str) -> str:
    """Drops a heading's case and spacing, and the byte-order mark that a concatenated file leaves before it."""
    return _SPACING.sub("", cell.lower())


def _columns_named(cells: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the columns that have one of these normalised headings, in the order of the names."""
    headings = [_normalise(cell) for cell in cells]
    return [headings.index(name) for name in names if name in headings]


def _named_column(table: Table, name: str, path: str) -> int:
    if name in table.headings:
        return table.headings.index(name)
    if alike := _columns_named(table.headings, [_normalise(name)]):
        return alike[0]
    raise InputError(f"{path} has no column {name!r}; choose from: {', '.join(map(repr, table.headings))}.")


def _file_column(table: Table, path: str, name: str | None) -> int:
    if name:
        return _named_column(table, name, path)
    first_row = next(iter(table.rows.values()))
    seen = [column for column, cell in enumerate(first_row) if has_image_extension(cell) and "://" not in cell]
    found = (
        _columns_named(table.headings, _FILE_HEADINGS)[:1]
        or seen
        or _columns_named(table.headings, _VAGUE_FILE_HEADINGS)[:1]
    )
    if len(found) != 1:
        raise _unclear_column(table, path, "images", "path_column")
    return found[0]


def _usual_label_column(table: Table, others: Sequence[int]) -> int | None:
    usual = _columns_named(table.headings, _LABEL_HEADINGS)[:1] or _columns_named(table.headings, _VAGUE_LABEL_HEADINGS)
    return usual[0] if len(usual) == 1 and usual[0] in others else None


def _only_label_column(table: Table, others: Sequence[int], path: str) -> int:
    """Returns the one remaining column, unless all its values differ, as captions or sizes would."""
    if len(others) != 1 or len({cells[others[0]] for cells in table.rows.values()}) == len(table.rows):
        raise _unclear_column(table, path, "labels", "label_column")
    return others[0]


def _check_choice_of_columns(table: Table, file: int, label: int, path: str) -> None:
    if file == label:
        raise _unclear_column(table, path, "labels", "label_column")
    for column in (file, label):
        twins = [other for other, heading in enumerate(table.headings) if heading == table.headings[column]]
        if any(cells[twin] != cells[column] for twin in twins for cells in table.rows.values()):
            raise InputError(f"{path} has different columns named {table.headings[column]!r}; rename one.")


def _unclear_column(table: Table, path: str, what: str, option: str) -> InputError:
    return InputError(
        f"Cannot tell which column of {path} has the {what}, among {first_few(list(map(repr, table.headings)))}; "
        f"name it with {option_hint(option, 'NAME')}."
    )


def _is_binary(cells: Sequence[str]) -> bool:
    return set(map(str.lower, cells)) <= _ONES | _ZEROS


def _one_hot_labels(table: Table, classes: Sequence[int], path: str) -> Sequence[str]:
    """Returns for each row the heading of the one column that holds 1."""
    labels = []
    for line, cells in table.rows.items():
        if not _is_binary([cells[column] for column in classes]):
            raise InputError(f"Line {line} of {path} has more than 0 and 1 under the classes; correct or remove it.")
        marked = [table.headings[column] for column in classes if cells[column].lower() in _ONES]
        if len(marked) > 1:
            raise InputError(
                f"Line {line} of {path} has several labels, {first_few(list(map(repr, marked)))}; "
                "give each image one, or remove the row."
            )
        labels.append("".join(marked))
    return labels


def _as_splits(heading: str, cells: Sequence[str]) -> Sequence[str] | None:
    """Returns each row's split if this is a column of splits, by its heading or its cells; otherwise None."""
    heading = _normalise(heading)
    if heading in _SPLIT_FLAGS and _is_binary(cells):
        return [_SPLIT_FLAGS[heading][cell.lower() in _ONES] for cell in cells]
    if heading in _ANY_LABEL_HEADINGS:
        return None
    counts = collections.Counter(cells)
    splits = splits_among(counts) if len(counts) <= _MAX_SPLIT_NAMES else {}
    is_headed = heading == "split" or (heading in _SPLIT_HEADINGS and splits and len(counts) > 1)
    is_mostly_splits = len(set(splits.values())) > 1 and 2 * sum(counts[name] for name in splits) > len(cells)
    return cells if is_headed or is_mostly_splits else None


def _rows_of_split(rows: list[LabelRow], wanted: str, path: str) -> tuple[list[LabelRow], str | None]:
    """Returns the rows of the split to read, and its name; or all rows and None if they have no splits."""
    if not any(row.split for row in rows):
        return rows, None
    splits = splits_among({row.split for row in rows if row.split})
    if unknown := [row for row in rows if row.split not in splits]:
        raise InputError(
            f"{path} has no known split on {_quote_lines(unknown, 'split')}; "
            "write train, val or test, or remove the column of splits."
        )
    chosen = choose_split(set(splits.values()), wanted, path, "add such rows, or remove the column of splits")
    return [row for row in rows if splits[row.split or ""] == chosen], chosen


def _check_cells(rows: Sequence[LabelRow], path: str) -> None:
    for row in rows:
        if not row.file or not row.label:
            lacking = "label" if row.file else "file name"
            raise InputError(f"Line {row.line} of {path} has no {lacking}; complete or remove it.")
        if "\n" in row.file + row.label:
            raise InputError(
                f"Line {row.line} of {path} has several lines or values for one name or label; "
                "give one, or look for an unclosed quote."
            )
    if failed := [row for row in rows if _SPREADSHEET_ERROR.fullmatch(row.label)]:
        raise InputError(
            f"{path} has a spreadsheet's error in place of a label on {_quote_lines(failed, 'label')}; "
            "complete or remove those rows."
        )


def _warn_of_odd_labels(rows: Sequence[LabelRow], path: str) -> None:
    if marked := [row for row in rows if may_be_missing(row.label)]:
        _log.warning(
            "%s has what may be a missing label on %s, which counts as a class. If it is none, remove those rows.",
            path,
            _quote_lines(marked, "label"),
        )
    if stray := [row for row in rows if _STRAY_END.search(row.label)]:
        _log.warning(
            "%s has a stray character after the label on %s, which is kept.", path, _quote_lines(stray, "label")
        )
    labels = {row.label for row in rows}
    joined = {
        label for label in labels if _LABEL_SEPARATOR.search(label) and labels.issuperset(_LABEL_SEPARATOR.split(label))
    }
    if several := [row for row in rows if row.label in joined]:
        _log.warning(
            "%s may give several labels on %s, which count as one class.", path, _quote_lines(several, "label")
        )
    is_numeric = all(_DECIMAL.fullmatch(row.label) for row in rows)
    if is_numeric and is_continuous(collections.Counter(float(row.label.replace(",", ".")) for row in rows)):
        _log.warning("The labels in %s look like measurements, and each value counts as a class.", path)


def _quote_lines(rows: Sequence[LabelRow], field: str) -> str:
    return first_few([f"line {row.line} ({getattr(row, field) or ''!r})" for row in rows])
