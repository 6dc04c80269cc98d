"""From the tables of a list to each image's name, label and split."""

import collections
import logging
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ifr_jax.data.labels import is_continuous, may_be_missing
from ifr_jax.data.sources.headings import (
    FILE_HEADINGS,
    ID_HEADINGS,
    KIND_HEADINGS,
    LABEL_HEADINGS,
    SPLIT_FLAGS,
    SPLIT_HEADINGS,
    columns_named,
    normalise_heading,
)
from ifr_jax.data.sources.image_files import has_image_extension
from ifr_jax.data.sources.label_tables import Table, read_tables
from ifr_jax.data.sources.source_options import SourceOptions, option_hint
from ifr_jax.data.sources.split_names import choose_split, splits_among
from ifr_jax.data.sources.text_files import read_text
from ifr_jax.errors import InputError, first_few
from ifr_jax.text import from_text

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
