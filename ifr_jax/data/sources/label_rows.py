"""From the tables of a list to each image's name, label and split."""

import collections
import logging
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ifr_jax.data.labels import first_few
from ifr_jax.data.sources.headings import (
    FILE_HEADINGS,
    ID_HEADINGS,
    KIND_HEADINGS,
    LABEL_HEADINGS,
    columns_named,
    normalise_heading,
)
from ifr_jax.data.sources.image_files import has_image_extension
from ifr_jax.data.sources.label_tables import Table, read_tables
from ifr_jax.data.sources.source_options import SourceOptions, option_hint
from ifr_jax.data.sources.split_names import choose_split, splits_among
from ifr_jax.data.sources.text_files import read_text
from ifr_jax.errors import InputError
from ifr_jax.text import from_text

_ONE_HOT_LIST = "_classes.csv"  # Roboflow's, in which a class may be called anything, `label` too.
_MAX_SPLIT_NAMES = 10
_ONES, _ZEROS = frozenset({"1", "1.0", "true"}), frozenset({"0", "0.0", "false", ""})
_SPREADSHEET_ERROR = re.compile(r"#N/[ABD]|#NV|#[¡¿]?[^\W\d_]{3,}(/0)?[!?]|#{3,}|Err:[0-9]{3}")
_MISSING_MARKS = frozenset({"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", "?", "-"})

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
    heading = parsed[0][1]
    note = "" if normalise_heading(heading) == LABEL_HEADINGS[0] else f", labelled by {heading}"
    return LabelList(path, rows, chosen, note + (f", in its {chosen} rows" if chosen else ""))


def parse_table(table: Table, path: str, options: SourceOptions) -> tuple[list[LabelRow], str]:
    """Returns the rows of a table that has some, and says in a word or two where their labels are."""
    columns = list(zip(*table.rows.values(), strict=True))
    file = _file_column(table, path, options.path_column)
    named = _named_column(table, options.label_column, path) if options.label_column else None
    others = [column for column, heading in enumerate(table.headings) if heading and column not in (file, named)]
    split = next((column for column in others if _gives_splits(table.headings[column], columns[column])), None)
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
    splits = [None] * len(labels) if split is None else columns[split]
    cells = zip(table.rows, map(from_text, columns[file]), map(from_text, labels), splits, strict=True)
    return [LabelRow(*row) for row in cells], heading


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


def _gives_splits(heading: str, cells: Sequence[str]) -> bool:
    """Tells whether a column is called `split`, or is mostly the names of several splits and is not the labels."""
    if normalise_heading(heading) == "split":
        return True
    if normalise_heading(heading) in (*LABEL_HEADINGS, *KIND_HEADINGS):
        return False
    counts = collections.Counter(cells)
    splits = splits_among(counts) if len(counts) <= _MAX_SPLIT_NAMES else {}
    return len(set(splits.values())) > 1 and 2 * sum(counts[name] for name in splits) > len(cells)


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
    if marked := [row for row in rows if row.label in _MISSING_MARKS]:
        _log.warning(
            "%s has what may be a missing label on %s, which counts as a class. If it is none, remove those rows.",
            path,
            _lines(marked, "label"),
        )
    if failed := [row for row in rows if _SPREADSHEET_ERROR.fullmatch(row.label)]:
        raise InputError(
            f"{path} has a spreadsheet's error in place of a label on {_lines(failed, 'label')}; "
            "complete or remove those rows."
        )


def _lines(rows: Sequence[LabelRow], field: str) -> str:
    return first_few([f"line {row.line} ({getattr(row, field) or ''!r})" for row in rows])
