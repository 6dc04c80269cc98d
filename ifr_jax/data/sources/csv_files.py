"""What the headings of a list of labels may be called, the likeliest first.

From the text of a CSV or JSON Lines file to its headings and cells, as people and spreadsheets save them.

From the tables of a list to each image's name, label and split.
"""

import collections
import csv
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ifr_jax.data.dataset import is_continuous, may_be_missing
from ifr_jax.data.images import has_image_extension, mentions_image
from ifr_jax.data.sources.options import (
    SourceOptions,
    choose_split,
    compose_accents,
    option_hint,
    read_text,
    splits_among,
)
from ifr_jax.errors import InputError, first_few, first_line
from ifr_jax.text import from_text

FILE_HEADINGS = ("path", "filepath", "imagepath", "paths", "filename", "file", "files", "imagename", "image", "images")
ID_HEADINGS = (
    *("filepaths", "filenames", "imagefile", "imgpath", "imgname", "fname", "img", "photo", "picture"),
    *("imageid", "imgid", "idcode", "id", "name"),
)
"""These may head the images too, but give way to a column that is seen to hold them."""

LABEL_HEADINGS = ("label", "class", "classname", "wnid", "category", "labels")
KIND_HEADINGS = ("labelname", "classlabel", "classid", "categoryid", "target", "species", "breed", "diagnosis")
"""These head the labels if there is none of the above, and only one of these."""

SPLIT_HEADINGS = ("set", "subset", "dataset", "usage", "partition", "phase", "stage", "mode", "fold")
"""These head the splits if any cell under them names one. `split` always does."""

SPLIT_FLAGS = {
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), ("train", "valid")),
    "istest": ("train", "test"),
}
"""For a column of 0 and 1, the split that each stands for."""

_SPACING = re.compile(r"[\s_\ufeff-]")


def normalise_heading(cell: str) -> str:
    """Drops case, spacing, and the byte-order mark that starts a list which was joined to another."""
    return _SPACING.sub("", cell.lower())


def columns_named(cells: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the columns that have one of these normalised headings, in the order of the names."""
    headings = [normalise_heading(cell) for cell in cells]
    return [headings.index(name) for name in names if name in headings]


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


_ONE_HOT_LIST = "_classes.csv"  # Roboflow's, in which a class may be called anything, `label` too.
_MAX_SPLIT_NAMES = 10
_ONES, _ZEROS = frozenset({"1", "1.0", "true"}), frozenset({"0", "0.0", "false", ""})
_SPREADSHEET_ERROR = re.compile(r"#N/[ABD]|#NV|#[¡¿]?[^\W\d_]{3,}(/0)?[!?]|#{3,}|Err:[0-9]{3}")
_STRAY_END = re.compile(r"[,;|\x00-\x1f]$")  # As when a list is saved again with another delimiter.
_JOINT = re.compile(r"\s*[,;|]\s*|\s+")  # Between several labels of one image.
_DECIMAL = re.compile(r"-?[0-9]+([.,][0-9]+)?")

_log = logging.getLogger(__name__)


class LabelRow(NamedTuple):
    """One image of a list, as written there. Without a column of splits, `split` is None."""

    line: int
    file: str
    label: str
    split: str | None


class LabelList(NamedTuple):
    """The rows of a list that are to be used.

    Attributes:
        split: The split that its own column gives these rows, if it has such a column.
        note: What the layout should say of the columns.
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
    rows, chosen = _of_split([row for own, _ in parsed for row in own], split, path)
    _check_cells(rows, path)
    _warn_of_odd_labels(rows, path)
    return LabelList(path, rows, chosen, parsed[0][1] + (f", in its {chosen} rows" if chosen else ""))


def parse_table(table: Table, path: str, options: SourceOptions) -> tuple[list[LabelRow], str]:
    """Returns the rows of a table that has some, and a note on any column whose heading is unusual."""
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
    is_usual = normalise_heading(table.headings[file]) in (*FILE_HEADINGS, *ID_HEADINGS)
    file_note = "" if is_usual else f", under {table.headings[file]}"
    label_note = "" if normalise_heading(heading) == LABEL_HEADINGS[0] else f", labelled by {heading}"
    return [LabelRow(*row) for row in cells], file_note + label_note


def _named_column(table: Table, name: str, path: str) -> int:
    if name in table.headings:
        return table.headings.index(name)
    if alike := columns_named(table.headings, [normalise_heading(name)]):
        return alike[0]
    raise InputError(f"{path} has no column {name!r}; choose from: {', '.join(map(repr, table.headings))}.")


def _file_column(table: Table, path: str, name: str | None) -> int:
    if name:
        return _named_column(table, name, path)
    first_row = next(iter(table.rows.values()))
    seen = [column for column, cell in enumerate(first_row) if has_image_extension(cell) and "://" not in cell]
    found = columns_named(table.headings, FILE_HEADINGS)[:1] or seen or columns_named(table.headings, ID_HEADINGS)[:1]
    if len(found) != 1:
        raise _unclear(table, path, "images", "path_column")
    return found[0]


def _usual_label_column(table: Table, others: Sequence[int]) -> int | None:
    usual = columns_named(table.headings, LABEL_HEADINGS)[:1] or columns_named(table.headings, KIND_HEADINGS)
    return usual[0] if len(usual) == 1 and usual[0] in others else None


def _only_label_column(table: Table, others: Sequence[int], path: str) -> int:
    """Returns the one column that is left, unless it has another value for each image, as captions or sizes do."""
    if len(others) != 1 or len({cells[others[0]] for cells in table.rows.values()}) == len(table.rows):
        raise _unclear(table, path, "labels", "label_column")
    return others[0]


def _check_choice_of_columns(table: Table, file: int, label: int, path: str) -> None:
    if file == label:
        raise _unclear(table, path, "labels", "label_column")
    for column in (file, label):
        twins = [other for other, heading in enumerate(table.headings) if heading == table.headings[column]]
        if any(cells[twin] != cells[column] for twin in twins for cells in table.rows.values()):
            raise InputError(f"{path} has different columns named {table.headings[column]!r}; rename one.")


def _unclear(table: Table, path: str, what: str, option: str) -> InputError:
    return InputError(
        f"Cannot tell which column of {path} has the {what}, among {first_few(list(map(repr, table.headings)))}; "
        f"name it with {option_hint(option, 'NAME')}."
    )


def _is_binary(cells: Sequence[str]) -> bool:
    return set(map(str.lower, cells)) <= _ONES | _ZEROS


def _one_hot_labels(table: Table, classes: Sequence[int], path: str) -> Sequence[str]:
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
    """Returns each row's split, if the column is headed as splits are, or is mostly the names of several."""
    heading = normalise_heading(heading)
    if heading in SPLIT_FLAGS and _is_binary(cells):
        return [SPLIT_FLAGS[heading][cell.lower() in _ONES] for cell in cells]
    if heading in (*LABEL_HEADINGS, *KIND_HEADINGS):
        return None
    counts = collections.Counter(cells)
    splits = splits_among(counts) if len(counts) <= _MAX_SPLIT_NAMES else {}
    is_headed = heading == "split" or (heading in SPLIT_HEADINGS and splits and len(counts) > 1)
    is_mostly_splits = len(set(splits.values())) > 1 and 2 * sum(counts[name] for name in splits) > len(cells)
    return cells if is_headed or is_mostly_splits else None


def _of_split(rows: list[LabelRow], wanted: str, path: str) -> tuple[list[LabelRow], str | None]:
    if not any(row.split for row in rows):
        return rows, None
    splits = splits_among({row.split for row in rows if row.split})
    if unknown := [row for row in rows if row.split not in splits]:
        raise InputError(
            f"{path} has no known split on {_lines(unknown, 'split')}; "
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
            f"{path} has a spreadsheet's error in place of a label on {_lines(failed, 'label')}; "
            "complete or remove those rows."
        )


def _warn_of_odd_labels(rows: Sequence[LabelRow], path: str) -> None:
    if marked := [row for row in rows if may_be_missing(row.label)]:
        _log.warning(
            "%s has what may be a missing label on %s, which counts as a class. If it is none, remove those rows.",
            path,
            _lines(marked, "label"),
        )
    if stray := [row for row in rows if _STRAY_END.search(row.label)]:
        _log.warning("%s has a stray character after the label on %s, which is kept.", path, _lines(stray, "label"))
    labels = {row.label for row in rows}
    joined = {label for label in labels if _JOINT.search(label) and labels.issuperset(_JOINT.split(label))}
    if several := [row for row in rows if row.label in joined]:
        _log.warning("%s may give several labels on %s, which count as one class.", path, _lines(several, "label"))
    is_numeric = all(_DECIMAL.fullmatch(row.label) for row in rows)
    if is_numeric and is_continuous(collections.Counter(float(row.label.replace(",", ".")) for row in rows)):
        _log.warning("The labels in %s look like measurements, and each value counts as a class.", path)


def _lines(rows: Sequence[LabelRow], field: str) -> str:
    return first_few([f"line {row.line} ({getattr(row, field) or ''!r})" for row in rows])
